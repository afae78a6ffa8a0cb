//! The tests that need a kernel. They are one program, because each one costs a link.

mod approval;
mod clients;
mod controls;
mod daemon;
mod datapath;
mod deadlines;
mod dns;
mod events;
mod http;
mod nftables;
mod outside;
mod plain_http;
mod prerequisites;
mod sandbox;
mod verdicts;
mod views;
