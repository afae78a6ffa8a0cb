//! The sockets that count as a sandbox's own though it did not make them while guarded.

use std::collections::{HashMap, HashSet};
use std::fs;
use std::os::fd::{AsFd, BorrowedFd, RawFd};
use std::path::PathBuf;

use agent_common::Protocol;
use anyhow::{Context, Result};
use rustix::process::{PidfdGetfdFlags, pidfd_getfd};

use super::{Cgroup, Process, Sandbox};
use crate::datapath::Flow;

impl Sandbox {
    /// Counts those from before it was guarded as its own, so that they can go on talking to each other.
    pub(super) fn claim_sockets(&self) -> Result<()> {
        self.each_held(|process, fd, _| {
            // It may have been closed meanwhile.
            if let Ok(socket) = pidfd_getfd(process, fd, PidfdGetfdFlags::empty()) {
                self.guard.claim(socket.as_fd()).ok();
            }
        })
    }

    /// Where our programs keep its Unix sockets to each other, counts one of the engine's among them.
    pub fn let_reach(&self, listener: BorrowedFd<'_>) -> Result<()> {
        if self.unix_guarded {
            self.guard.claim(listener).context("cannot open the engine's socket to the sandbox")?;
        }
        Ok(())
    }

    /// Tells of one that was made outside the cgroup, and so cannot be filtered at all.
    pub fn foreign_socket(&self) -> Result<Option<String>> {
        let subtree = Cgroup(self.cgroup()).subtree();
        let ours: HashSet<_> = subtree.iter().filter_map(|path| Cgroup(path).id()).collect();
        let mut found = None;
        self.each_held(|process, _, flow| {
            if !ours.contains(&flow.cgroup_id) {
                found = Some(format!(
                    "process {} holds a socket (port {}) that was made outside the cgroup, and that \
                     no filter on the cgroup sees. Start it inside, without socket activation",
                    process.pid, flow.id.source.port
                ));
            }
        })?;
        Ok(found)
    }

    fn each_held(&self, mut each: impl FnMut(&Process, RawFd, &Flow)) -> Result<()> {
        let mut links = HashMap::new();
        for protocol in [Protocol::Tcp, Protocol::Udp] {
            let flows = self.network.refuser.diag.flows(protocol, true, &self.guard);
            let flows = flows.context("cannot list sockets")?.into_iter();
            links.extend(
                flows.map(|flow| (PathBuf::from(format!("socket:[{}]", flow.inode)), flow)),
            );
        }
        for process in Cgroup(self.cgroup()).processes() {
            for entry in fs::read_dir(process.path("fd")).into_iter().flatten().flatten() {
                if let Some(flow) =
                    fs::read_link(entry.path()).ok().and_then(|link| links.get(&link))
                    && let Some(fd) =
                        entry.file_name().to_str().and_then(|number| number.parse().ok())
                {
                    each(&process, fd, flow);
                }
            }
        }
        Ok(())
    }
}
