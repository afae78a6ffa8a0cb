//! How commands talk to an engine: one JSON message a line, over a Unix socket.

mod client;
mod companion;
mod desk;
mod feed;
mod foreign;
#[cfg(any(test, feature = "fuzz"))]
pub(crate) mod fuzz;
pub mod passing;
mod peer;
mod private;
mod protocol;
mod run;
mod server;
mod wire;

pub use client::{Client, EVENTS_VARIABLE, daemon_socket, engine_for_run, out_of_turn, own_events};
pub use companion::Companion;
pub use desk::{Job, Order, Plea, Question, Ruling, Seen, Term, Topic, approve};
pub use feed::{Feed, own_feed, sync_events};
pub use passing::{receive_message, send_message};
pub use peer::Peer;
pub use private::{serve_private, start_private};
pub use protocol::{Attachment, Reply, Request, Start, Started, Target};
pub use server::{Administrator, Server, gather, listen};
