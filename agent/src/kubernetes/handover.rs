//! In a rolling update the new pod starts beside the old, which passes it each sandbox's listeners.
//! Lookups and new connections wait in those for a moment, and none is lost.
//!
//! The new one sends its generation. The old one retires, and sends each sandbox's id with its
//! listeners, and then a zero. Both keep the connection, so that the old one sees if the new one dies.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, Write};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::time::Duration;

use agent_common::maps::SandboxId;
use anyhow::{Context, Result, ensure};
use parking_lot::Mutex;
use rustix::net::{RecvFlags, SendFlags};
use tokio::io::AsyncReadExt;

use super::readiness::Readiness;
use crate::control::{self, passing};
use crate::daemon;
use crate::engine::Vault;

pub const SOCKET: &str = "/run/egresswall/handover.sock";
const PATIENCE: Duration = Duration::from_secs(30);

/// A second descriptor for each listener, which outlasts the task that serves it.
#[derive(Clone, Default)]
pub struct Listeners(Arc<Mutex<HashMap<SandboxId, Vec<OwnedFd>>>>);

pub struct Inheritance {
    pub listeners: Listeners,
    pub lock: File,
    pub predecessor: Option<UnixStream>,
}

/// Returns once this is the node's only engine, however long that takes. An engine that works does
/// not make way until `rehearse` has shown that this one can start.
pub fn take_over(
    generation: u64,
    rehearse: impl Fn() -> Result<()>,
    readiness: &Readiness,
) -> Inheritance {
    loop {
        let is_served = UnixStream::connect(SOCKET).is_ok();
        let inherited = is_served.then(|| rehearse().and_then(|()| ask(generation)));
        match (inherited.transpose(), daemon::lock()) {
            (Ok(inherited), Ok(lock)) => {
                let (listeners, predecessor) = inherited.unzip();
                return Inheritance { listeners: listeners.unwrap_or_default(), lock, predecessor };
            }
            (Err(error), _) | (_, Err(error)) => {
                readiness.set(Err(error.context("cannot take this node over")));
            }
        }
    }
}

fn ask(generation: u64) -> Result<(Listeners, UnixStream)> {
    let mut predecessor = UnixStream::connect(SOCKET)?;
    predecessor.set_read_timeout(Some(PATIENCE))?;
    predecessor.write_all(&generation.to_be_bytes())?;
    let listeners = Listeners::default();
    loop {
        let mut id = [0; 4];
        let (length, fds) = passing::receive(&predecessor, &mut id, RecvFlags::empty())
            .context("the engine that serves it does not answer")?;
        ensure!(length == id.len(), "an engine of a later generation serves it");
        match u32::from_be_bytes(id) {
            0 => return Ok((listeners, predecessor)),
            id => listeners.0.lock().insert(SandboxId(id), fds),
        };
    }
}

pub struct Successors(tokio::net::UnixListener);

impl Successors {
    pub fn listen() -> Result<Self> {
        control::listen(SOCKET.as_ref(), 0, 0o600).map(Self)
    }

    /// A connection to an engine of this generation or a later one. One that is cut off asks again.
    pub async fn next(&self, earliest: u64) -> tokio::net::UnixStream {
        loop {
            let (mut stream, _) = crate::accept::next(|| self.0.accept()).await;
            if stream.read_u64().await.is_ok_and(|generation| generation >= earliest) {
                return stream;
            }
        }
    }
}

impl Listeners {
    pub fn hand_to(&self, successor: tokio::net::UnixStream) -> Result<tokio::net::UnixStream> {
        let hand = || -> io::Result<_> {
            let successor = successor.into_std()?;
            successor.set_nonblocking(false)?;
            successor.set_write_timeout(Some(PATIENCE))?;
            let listeners = std::mem::take(&mut *self.0.lock());
            for (id, fds) in listeners.iter().chain([(&SandboxId(0), &Vec::new())]) {
                let fds: Vec<_> = fds.iter().map(AsFd::as_fd).collect();
                passing::send(&successor, &id.0.to_be_bytes(), &fds, SendFlags::empty())?;
            }
            successor.set_nonblocking(true)?;
            tokio::net::UnixStream::from_std(successor)
        };
        hand().context("cannot hand the listeners over")
    }
}

impl Vault for Listeners {
    fn keep(&self, id: SandboxId, listeners: &[BorrowedFd<'_>]) {
        match listeners.iter().map(BorrowedFd::try_clone_to_owned).collect() {
            Ok(copies) => drop(self.0.lock().insert(id, copies)),
            Err(error) => tracing::warn!("an upgrade will pause a pod's lookups: {error}"),
        }
    }

    fn take(&self, id: SandboxId) -> Option<Vec<OwnedFd>> {
        self.0.lock().get(&id)?.iter().map(|fd| fd.try_clone().ok()).collect()
    }

    fn discard(&self, id: SandboxId) {
        self.0.lock().remove(&id);
    }
}
