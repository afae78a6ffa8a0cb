//! An engine's end of a connection. An idle one holds no buffer.

use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use rustix::net::RecvFlags;
use tokio::io::{AsyncWriteExt, Interest};
use tokio::net::UnixStream;
use tokio::sync::{Mutex, OwnedMutexGuard};
use tokio::time::{Instant, timeout, timeout_at};

use super::foreign::{Foreign, briskly};
use super::protocol::line;
use super::{Reply, Request, passing};

/// The longest message. The text of a policy is the only large one.
const MAX_MESSAGE: usize = 64 << 20;
const MAX_FROM_INSIDE: usize = 4 << 20;
/// A caller can be in the middle of only one message that is longer than this.
const LARGE_MESSAGE: usize = 64 << 10;
/// How long one message may take, in either direction.
const PATIENCE: Duration = Duration::from_secs(10);

pub struct Wire {
    stream: Foreign<UnixStream>,
    longest: usize,
    buffer: Vec<u8>,
    /// How much of the buffer is known to hold no line end.
    searched: usize,
    deadline: Instant,
    /// Shared by all of one caller's connections.
    turn: Arc<Mutex<()>>,
    has_turn: Option<OwnedMutexGuard<()>>,
    /// The last descriptor that came with a message.
    pub descriptor: Option<Foreign<OwnedFd>>,
}

impl Wire {
    pub fn new(stream: Foreign<UnixStream>, is_inside: bool, turn: Arc<Mutex<()>>) -> Self {
        let (buffer, deadline) = (Vec::new(), Instant::now());
        let longest = if is_inside { MAX_FROM_INSIDE } else { MAX_MESSAGE };
        Self {
            stream,
            longest,
            buffer,
            searched: 0,
            deadline,
            turn,
            has_turn: None,
            descriptor: None,
        }
    }

    /// The next request, or none once the caller has hung up. It is safe to cancel.
    pub async fn receive(&mut self) -> Result<Option<Request>> {
        loop {
            if let Some(end) = self.buffer[self.searched..].iter().position(|&byte| byte == b'\n') {
                let rest = self.buffer.split_off(self.searched + end + 1);
                let line = std::mem::replace(&mut self.buffer, rest);
                (self.searched, self.has_turn) = (0, None);
                return serde_json::from_slice(&line).map(Some).context("cannot read the request");
            }
            self.searched = self.buffer.len();
            ensure!(self.searched <= self.longest, "a request is over {} MiB", self.longest >> 20);
            let length = if self.buffer.is_empty() {
                let length = self.fill().await?;
                self.deadline = Instant::now() + PATIENCE;
                length
            } else {
                timeout_at(self.deadline, self.fill())
                    .await
                    .context("a request came too slowly")??
            };
            if length == 0 {
                return Ok(None);
            }
        }
    }

    async fn fill(&mut self) -> io::Result<usize> {
        if self.buffer.len() > LARGE_MESSAGE && self.has_turn.is_none() {
            self.has_turn = Some(self.turn.clone().lock_owned().await);
        }
        let mut read = || {
            let mut bytes = [0; 16 << 10];
            let (length, fds) = passing::receive(&self.stream, &mut bytes, RecvFlags::empty())?;
            if let Some(fd) = fds.into_iter().next() {
                self.descriptor = Some(fd.into());
            }
            self.buffer.extend_from_slice(&bytes[..length]);
            Ok(length)
        };
        self.stream.async_io(Interest::READABLE, || briskly(&mut read)).await
    }

    pub async fn send(&mut self, reply: &Reply) -> Result<()> {
        Ok(timeout(PATIENCE, self.stream.write_all(&line(reply)?)).await??)
    }

    /// Sends the outcome of a request.
    pub async fn answer(&mut self, outcome: Result<Reply>) -> Result<()> {
        self.send(&outcome.unwrap_or_else(|error| Reply::Failed(format!("{error:#}")))).await
    }
}
