//! The messages between `run` and init.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::io::Errno;
use rustix::net::{self, AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::launch::Guarded;
use crate::control::passing;

/// Room for several paths of the greatest length.
const LONGEST_MESSAGE: usize = 32 * 1024;

/// From `run` to init.
#[derive(Serialize, Deserialize)]
pub enum Order {
    Start(Guarded),
    /// `run` got this signal.
    Signal(i32),
    /// The answer to [`Report::Signalled`], sent after `run`'s own copy of that signal, if any.
    Forget(i32),
    /// The answer to [`Report::Stopped`]: `run` is running again.
    Awake,
}

/// From init to `run`.
#[derive(Serialize, Deserialize)]
pub enum Report {
    Failed(String),
    /// Carries the listener that stands in for the view's socket with this index.
    Listener(usize),
    /// Carries the directory of drafts.
    Started,
    /// A process outside signalled init, as happens when it aims at the whole process group.
    Signalled(i32),
    /// The command was stopped by this signal.
    Stopped(i32),
    /// SIGINT killed the command, as against its exiting with that status.
    Interrupted,
    /// The view's cover with this index fell off and was put back.
    Uncovered(usize),
    /// The command tried to listen on a Unix socket, which the broker cannot give it.
    CannotListen,
}

pub struct Channel(OwnedFd);

impl Channel {
    pub fn pair() -> io::Result<(Self, Self)> {
        let (one, other) = net::socketpair(
            AddressFamily::UNIX,
            SocketType::SEQPACKET,
            SocketFlags::CLOEXEC,
            None,
        )?;
        Ok((Self(one), Self(other)))
    }

    pub fn try_clone(&self) -> io::Result<Self> {
        self.0.try_clone().map(Self)
    }

    /// Sends to a peer that may be gone, which the next [`Self::receive`] reports.
    pub fn send(&self, message: &impl Serialize, fd: Option<BorrowedFd<'_>>) -> io::Result<()> {
        let text = serde_json::to_vec(message)?;
        match passing::send(self, &text, fd.as_slice(), SendFlags::empty()) {
            Ok(_) | Err(Errno::PIPE | Errno::CONNRESET) => Ok(()),
            Err(error) => Err(error.into()),
        }
    }

    /// `None` once the peer is gone.
    pub fn receive<T: DeserializeOwned>(&self) -> io::Result<Option<(T, Option<OwnedFd>)>> {
        let mut text = vec![0; LONGEST_MESSAGE];
        let (length, mut fds) = loop {
            match passing::receive(self, &mut text, RecvFlags::empty()) {
                // A reset is reported once, ahead of the messages that are still queued.
                Err(Errno::CONNRESET) => {}
                received => break received?,
            }
        };
        if length == 0 {
            return Ok(None);
        }
        Ok(Some((serde_json::from_slice(&text[..length])?, fds.pop())))
    }
}

impl AsFd for Channel {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
