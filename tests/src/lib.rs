//! The test lab: a client and an "internet", joined by a veth, with no route to anything else.
//!
//! ```no_run
//! let lab = lab::Lab::new();
//! let web = lab.web();
//! let wire = lab.wire();
//!
//! lab.run("--allow ok.example.com", "curl -sS https://ok.example.com").succeeds();
//! lab.run("--allow ok.example.com", "curl -sS https://other.example.com").fails();
//!
//! assert_eq!(web.hosts(), ["ok.example.com"]);
//! assert_eq!(wire.count_to(lab::OTHER), 0);
//! ```
//!
//! Anything that goes wrong panics, with the cause: a missing prerequisite fails the test.
//! Labs need root, share nothing, and vanish even when the test is killed.

mod address;
mod cgroup;
mod command;
mod daemon;
mod dns;
mod echo;
mod files;
mod foreign;
mod hello;
mod inspect;
mod lab;
mod machine;
mod network;
pub mod probe;
mod process;
mod sandbox;
mod ssh;
mod wait;
mod web;
mod wire;

pub use address::{FAMILIES, Family, Host, OK, OTHER, RESOLVER};
pub use command::Cmd;
pub use daemon::{AS_IN_A_CONTAINER, DAEMON_LOG, Daemon};
pub use dns::Query;
pub use echo::Echo;
pub use files::{BIN, CA, Caller};
pub use hello::Hello;
pub use inspect::kilobytes;
pub use lab::Lab;
pub use machine::Machine;
pub use probe::{Errno, Probe, Socket};
pub use process::{Output, Process};
pub use rustix::process::Signal;
pub use sandbox::{Sandbox, parse_events};
pub use ssh::Ssh;
pub use wait::{PATIENCE, wait_until};
pub use web::{Request, Site, WWW, Web};
pub use wire::{Packet, Wire};
