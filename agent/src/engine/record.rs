//! What a daemon writes down about a sandbox, so that the next one can take it over.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use crate::policy::Sources;

#[derive(Clone, Serialize, Deserialize)]
pub struct Record {
    pub name: String,
    pub owner: u32,
    pub origin: Origin,
    pub sources: Sources,
    pub unix_guarded: bool,
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Origin {
    Run {
        /// Of the `run` process.
        pid: u32,
        /// The sandbox that it was called from.
        outer: Option<u32>,
    },
    Attached(Place),
    /// The engine's whole network namespace.
    Namespace,
}

/// Where an attached workload is.
#[derive(Clone, Serialize, Deserialize)]
pub struct Place {
    pub cgroup: PathBuf,
    pub cgroup_id: u64,
    /// The inode of its network namespace.
    pub network: u64,
    /// A file that holds that namespace, for a workload that may have no process yet.
    #[serde(default)]
    pub network_file: Option<PathBuf>,
    /// Its own `resolv.conf` and `hosts`, as they were when it was attached: it may be able to
    /// change them. None if it has the host's.
    pub files: Option<[String; 2]>,
    /// It is one of many that come and go, and so gets no log file of its own.
    pub is_brief: bool,
}
