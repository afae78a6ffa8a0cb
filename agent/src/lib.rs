//! An egress firewall for AI agents. A module imports only from the rows below its own.

pub mod cli;
#[cfg(any(test, feature = "fuzz"))]
pub mod fuzz;

pub mod hook;
#[cfg(feature = "kubernetes")]
pub mod kubernetes;
pub mod watch;

pub mod outside;
pub mod report;

pub mod daemon;
pub mod sandbox;

pub mod control;

pub mod engine;

pub mod datapath;
pub mod dns;
pub mod events;
pub mod relay;

pub mod pins;

pub mod policy;

mod accept;
mod sys;
