//! Who is at the other end of a connection, as the kernel tells it.

use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use nix::sys::socket::{getsockopt, sockopt};
use tokio::net::UnixStream;

use crate::engine::{Engine, Origin, Process, Sandbox};

pub struct Peer {
    pub uid: u32,
    pub pid: u32,
    /// The sandbox that it speaks from.
    pub inside: Option<Arc<Sandbox>>,
    /// Of a peer that was found outside, and may yet be attached.
    process: Option<Process>,
}

impl Peer {
    /// A peer whose place follows from the socket that it came to.
    pub(super) fn placed(stream: &UnixStream, inside: Option<Arc<Sandbox>>) -> Result<Self> {
        let credentials = stream.peer_cred()?;
        let pid = credentials.pid().filter(|&pid| pid > 0);
        let pid = pid.context("the caller is outside the engine's PID namespace")?;
        Ok(Self { uid: credentials.uid(), pid: pid.unsigned_abs(), inside, process: None })
    }

    /// A peer on a socket that anyone may have reached, placed by its cgroup.
    pub(super) fn find(stream: &UnixStream, engine: &Engine) -> Result<Self> {
        let peer = Self::placed(stream, None)?;
        let process = match getsockopt(stream, sockopt::PeerPidfd) {
            // Before Linux 6.5 only the number is known, which another process may have taken.
            Err(nix::Error::ENOPROTOOPT) => Process::open(peer.pid)?,
            handle => Process::of_handle(handle?)?,
        };
        // Root may have become someone else since it connected.
        ensure!(peer.uid == 0 || peer.uid == process.uids[1], "the caller has changed its user");
        let mut peer = Self { process: Some(process), ..peer };
        peer.place_again(engine).map(|()| peer)
    }

    /// A connection can be older than its sandbox.
    pub(super) fn place_again(&mut self, engine: &Engine) -> Result<()> {
        if let (None, Some(process)) = (&self.inside, &self.process) {
            self.inside = engine.sandbox_of(process)?;
        }
        Ok(())
    }

    /// Refuses a peer in a sandbox.
    pub fn check_outside(&self) -> Result<()> {
        match &self.inside {
            Some(sandbox) => bail!("this cannot be done from inside the sandbox {}", sandbox.name),
            None => Ok(()),
        }
    }

    /// Whether it is the `run` that started a sandbox.
    pub(super) fn is_run_of(&self, sandbox: &Sandbox) -> bool {
        matches!(sandbox.origin, Origin::Run { pid, .. } if pid == self.pid)
            && (self.uid == 0 || self.uid == sandbox.owner)
            && sandbox.outer.as_ref().map(|outer| outer.id())
                == self.inside.as_ref().map(|outer| outer.id())
    }

    /// Whether it may manage a sandbox.
    pub fn manages(&self, owner: u32) -> bool {
        self.inside.is_none() && (self.uid == 0 || self.uid == owner)
    }
}
