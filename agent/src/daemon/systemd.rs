//! Readiness, the watchdog, and the sockets that systemd holds open across a restart.

use std::collections::{HashMap, HashSet};
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::{UnixDatagram, UnixListener};
use std::path::Path;
use std::sync::Arc;

use agent_common::maps::SandboxId;
use anyhow::Result;
use parking_lot::Mutex;
use rustix::net::{RecvFlags, SendFlags};
use sd_notify::NotifyState;

use crate::control::{self, passing};
use crate::engine::{Engine, Vault};

const CONTROL: &str = "control";
/// How many sandboxes' listeners are kept, at ten descriptors each. The kernel adds up all that
/// root has in messages, and lets no root process without CAP_SYS_RESOURCE or CAP_SYS_ADMIN pass
/// another once that is over its own limit on files, which is usually 1,024.
const MOST_KEPT: usize = 50;

pub fn notify(state: NotifyState<'_>) {
    warn_of(sd_notify::notify(&[state]));
}

fn warn_of(outcome: io::Result<()>) {
    if let Err(error) = outcome {
        tracing::warn!("cannot talk to systemd: {error}");
    }
}

/// Tells systemd that all is well, for as long as the engine's tasks run and its reports are read.
pub fn keep_watchdog_fed(engine: &Arc<Engine>) {
    let Some(limit) = sd_notify::watchdog_enabled() else { return };
    let engine = engine.clone();
    tokio::spawn(async move {
        loop {
            tokio::task::block_in_place(|| engine.drain());
            notify(NotifyState::Watchdog);
            tokio::time::sleep(limit / 4).await;
        }
    });
}

/// systemd's store of descriptors.
#[derive(Clone)]
pub struct Store {
    /// What has been passed in and not yet claimed.
    passed: Arc<Mutex<HashMap<String, OwnedFd>>>,
    kept: Arc<Mutex<HashSet<SandboxId>>>,
}

impl Store {
    /// Call it before any file is opened.
    pub fn inherit() -> Self {
        let passed = crate::sys::passed_by_systemd();
        Self { passed: Arc::new(Mutex::new(passed.collect())), kept: Arc::default() }
    }

    fn make_room(&self, id: SandboxId) -> bool {
        let mut kept = self.kept.lock();
        kept.len() < MOST_KEPT && kept.insert(id)
    }

    pub fn is_in_use(&self) -> bool {
        std::env::var_os("NOTIFY_SOCKET").is_some()
    }

    /// The last daemon's control socket, with whoever waits on it, or else a new one.
    pub fn control_socket(&self, path: &Path) -> Result<tokio::net::UnixListener> {
        let is_at_path = |listener: &UnixListener| {
            path.exists() && listener.local_addr().is_ok_and(|at| at.as_pathname() == Some(path))
        };
        if let Some(listener) =
            self.passed.lock().remove(CONTROL).map(UnixListener::from).filter(is_at_path)
        {
            listener.set_nonblocking(true)?;
            return Ok(tokio::net::UnixListener::from_std(listener)?);
        }
        path.parent().map(std::fs::create_dir_all).transpose()?;
        let listener = control::listen(path, 0, 0o666)?;
        remove(CONTROL);
        warn_of(add(CONTROL, listener.as_fd()));
        Ok(listener)
    }

    pub fn discard_unclaimed(&self) {
        self.passed.lock().drain().for_each(|(name, _)| remove(&name));
    }
}

fn add(name: &str, fd: BorrowedFd<'_>) -> io::Result<()> {
    let state = [NotifyState::FdStore, NotifyState::FdName(name), NotifyState::Custom("FDPOLL=0")];
    sd_notify::notify_with_fds(&state, &[fd])
}

fn remove(name: &str) {
    warn_of(sd_notify::notify(&[NotifyState::FdStoreRemove, NotifyState::FdName(name)]));
}

fn name(id: SandboxId) -> String {
    format!("{:08x}", id.0)
}

/// systemd compares each new descriptor with all that it has, and passes their names in one
/// variable of limited length. So it gets one for a sandbox: a socket on which the listeners wait,
/// in a message that is only ever peeked at.
impl Vault for Store {
    fn keep(&self, id: SandboxId, listeners: &[BorrowedFd<'_>]) {
        let keep = || {
            let (sender, holder) = UnixDatagram::pair()?;
            passing::send(sender, &[0], listeners, SendFlags::empty())?;
            add(&name(id), holder.as_fd())
        };
        if self.is_in_use() && self.make_room(id) {
            warn_of(keep());
        }
    }

    fn take(&self, id: SandboxId) -> Option<Vec<OwnedFd>> {
        let holder = self.passed.lock().remove(&name(id))?;
        if !self.make_room(id) {
            remove(&name(id));
        }
        let peeked = passing::receive(holder, &mut [0], RecvFlags::PEEK | RecvFlags::DONTWAIT);
        peeked.ok().map(|(_, listeners)| listeners)
    }

    fn discard(&self, id: SandboxId) {
        if self.kept.lock().remove(&id) {
            remove(&name(id));
        }
    }
}
