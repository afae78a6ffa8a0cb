//! The messages.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use crate::engine::Status;
use crate::events::Event;
use crate::policy::Sources;
use crate::relay::CallerTrust;

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Request {
    /// Says that a `Start` will follow. It has no answer.
    Prepare,
    /// Guards a child of the caller, whose pidfd comes with the message. The sandbox lasts until
    /// `Finish` or a hang-up.
    Start(Box<Start>),
    /// Takes up a sandbox of the caller's again, after the daemon has restarted.
    Resume {
        id: u32,
    },
    /// Answers [`Reply::Reload`] with the policy as it now reads, if it comes from a file.
    Update(Result<Option<Box<Sources>>, String>),
    Finish,

    /// Brings the event files that the caller may read up to date.
    Sync,
    /// The events of the caller's sandbox that this connection has not yet been given.
    OwnEvents,

    Plea(super::Plea),
    Order(super::Order),
    /// Asks what there is to see, as an approver. The connection then takes nothing else.
    Watch {
        only: Option<String>,
    },
    /// From a sandbox's `run`, with the socket on which it takes jobs.
    Employ {
        id: u32,
        program: PathBuf,
    },

    Status,
    Reload,
    Attach(Attachment),
    Detach {
        name: String,
    },
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Reply {
    Started(Started),
    /// Asks a `run` to read its policy again.
    Reload,
    /// Nothing, for a caller outside every sandbox.
    OwnEvents(Option<(String, Vec<Event>)>),
    Status(Vec<Status>),
    Seen(Vec<super::Seen>),
    Ruling(super::Ruling),
    /// With what there is to tell.
    Done(Vec<String>),
    Failed(String),
}

#[derive(Serialize, Deserialize)]
pub struct Start {
    pub name: Option<String>,
    pub sources: Sources,
    /// Whether to keep the sandbox's Unix sockets to each other, if the kernel lets the engine.
    pub unix_guard: bool,
    #[serde(default)]
    pub trust: CallerTrust,
}

#[derive(Serialize, Deserialize)]
pub struct Started {
    pub id: u32,
    pub name: String,
    pub directory: PathBuf,
    pub events: PathBuf,
    pub unix_guarded: bool,
    /// Points the command's clients at the sandbox's certificate authority, if it has one.
    #[serde(default)]
    pub environment: Vec<(String, String)>,
}

/// Something to guard that `run` did not start.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Attachment {
    pub name: String,
    pub policy: PathBuf,
    pub target: Target,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Target {
    Cgroup(PathBuf),
    Unit(String),
    Container(String),
    /// The cgroup of a container that has been made and has not started. The attachment goes
    /// with the container.
    Created {
        id: String,
        pid: u32,
    },
    /// The caller's whole network namespace, which has to be the daemon's.
    Namespace {
        inode: u64,
        even_on_host: bool,
    },
}

pub(super) fn line(message: &impl Serialize) -> std::io::Result<Vec<u8>> {
    let mut line = serde_json::to_vec(message)?;
    line.push(b'\n');
    Ok(line)
}
