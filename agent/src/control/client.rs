//! A command's end of a connection to an engine.

use std::io::{self, BufRead, BufReader, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use rustix::net::SendFlags;
use rustix::process::{Pid, PidfdFlags, pidfd_open};

use super::protocol::line;
use super::{Reply, Request, Start, Started, passing};
use crate::engine::Footprint;

pub const EVENTS_VARIABLE: &str = "EGRESSWALL_EVENTS";
/// How long a daemon may take to start.
const START_WAIT: Duration = Duration::from_secs(30);

fn path_in(variable: &str) -> Option<PathBuf> {
    std::env::var_os(variable).filter(|path| !path.is_empty()).map(PathBuf::from)
}

pub fn daemon_socket() -> PathBuf {
    path_in("EGRESSWALL_SOCKET").unwrap_or_else(|| "/run/egresswall/control.sock".into())
}

/// The event file of the `run` sandbox that this process is in, if it is in one.
pub fn own_events() -> Option<PathBuf> {
    path_in(EVENTS_VARIABLE)
}

/// The socket through which this process's sandbox reaches its engine, if it is in one of `run`'s.
pub(super) fn agent_socket() -> Option<PathBuf> {
    Some(Footprint::agent_socket_beside(&own_events()?))
}

/// The nearest engine, told to expect a start.
pub fn engine_for_run() -> Result<Option<Client>> {
    let mut client = Client::nearest()?;
    // A failure shows at the start itself.
    client.as_mut().map(|client| client.send(&Request::Prepare, None));
    Ok(client)
}

pub struct Client {
    stream: BufReader<UnixStream>,
    /// Where to connect again. A private engine has no such place.
    pub(super) path: Option<PathBuf>,
}

impl Client {
    pub(super) fn new(stream: UnixStream) -> Self {
        Self { stream: BufReader::new(stream), path: None }
    }

    /// None if nobody listens there.
    pub fn connect(path: &Path) -> Result<Option<Self>> {
        use io::ErrorKind::{ConnectionRefused, NotFound};
        match UnixStream::connect(path) {
            Ok(stream) => Ok(Some(Self { path: Some(path.to_owned()), ..Self::new(stream) })),
            Err(error) if matches!(error.kind(), NotFound | ConnectionRefused) => Ok(None),
            Err(error) => Err(error).context(format!("cannot connect to {}", path.display())),
        }
    }

    pub fn of_daemon() -> Result<Option<Self>> {
        Self::connect(&daemon_socket())?.map(|client| client.greet(START_WAIT)).transpose()
    }

    /// systemd holds the socket open even for a daemon that never gets to serve it. A real request
    /// may take any time, so the limit is on one that takes none.
    fn greet(mut self, patience: Duration) -> Result<Self> {
        self.set_patience(patience)?;
        match self.ask(&Request::Sync) {
            Err(error)
                if error.downcast_ref().map(io::Error::kind) == Some(io::ErrorKind::WouldBlock) =>
            {
                bail!(
                    "the daemon has not answered in {} s. `journalctl --unit egresswall` says why",
                    patience.as_secs()
                )
            }
            answer => answer?,
        };
        self.stream.get_ref().set_read_timeout(None)?;
        Ok(self)
    }

    /// The daemon, for a command that can do nothing without it.
    pub fn of_running_daemon() -> Result<Self> {
        Self::nearest()?.ok_or_else(no_daemon)
    }

    /// The engine of the `run` sandbox that this process is in, or else the daemon.
    pub fn nearest() -> Result<Option<Self>> {
        Self::of_own_sandbox()?.map_or_else(Self::of_daemon, |own| Ok(Some(own)))
    }

    /// The engine of the `run` sandbox that this process is in, if it is in one.
    pub fn of_own_sandbox() -> Result<Option<Self>> {
        let gone = "this sandbox's engine is not running. The sandbox stays closed";
        agent_socket().map(|path| Self::connect(&path)?.context(gone)).transpose()
    }

    /// The daemon and each private engine that this user may talk to.
    pub fn of_every_engine() -> Result<Vec<Self>> {
        if let Some(own) = Self::of_own_sandbox()? {
            return Ok(vec![own]);
        }
        let private = Footprint::owner_sockets().into_iter();
        let private = private.filter_map(|path| Self::connect(&path).ok().flatten());
        Ok(Self::of_daemon()?.into_iter().chain(private).collect())
    }

    /// The same, for a command that can do nothing without one.
    pub fn of_running_engines() -> Result<Vec<Self>> {
        Some(Self::of_every_engine()?).filter(|engines| !engines.is_empty()).ok_or_else(no_daemon)
    }

    /// Has the engine guard a child of this process.
    pub fn start(&mut self, start: Start, child: u32) -> Result<Started> {
        let child = Pid::from_raw(child.try_into()?).context("the command has no process")?;
        let child = pidfd_open(child, PidfdFlags::empty()).context("cannot open a pidfd")?;
        let sent = self.send(&Request::Start(start.into()), Some(child.as_fd()));
        match self.answer(sent)? {
            Reply::Started(started) => Ok(started),
            _ => Err(out_of_turn()),
        }
    }

    /// The answer to a request. A refusal is an error.
    pub fn ask(&mut self, request: &Request) -> Result<Reply> {
        let sent = self.send(request, None);
        self.answer(sent)
    }

    /// The same, for a request that comes with a descriptor.
    pub fn ask_with(&mut self, request: &Request, fd: BorrowedFd<'_>) -> Result<Reply> {
        let sent = self.send(request, Some(fd));
        self.answer(sent)
    }

    /// Has the engine do something, and returns what it has to tell.
    pub fn order(&mut self, request: &Request) -> Result<Vec<String>> {
        match self.ask(request)? {
            Reply::Done(notes) => Ok(notes),
            _ => Err(out_of_turn()),
        }
    }

    fn answer(&mut self, sent: io::Result<()>) -> Result<Reply> {
        // An engine that refuses may hang up before it has read, and leave its reason behind.
        match self.receive() {
            Ok(Some(Reply::Failed(message))) => bail!("{message}"),
            Ok(Some(reply)) => Ok(reply),
            Ok(None) => bail!("the engine ended before it had answered"),
            Err(error) => Err(sent.err().unwrap_or(error)).context("cannot talk to the engine"),
        }
    }

    pub(super) fn send(&mut self, request: &Request, fd: Option<BorrowedFd<'_>>) -> io::Result<()> {
        let line = line(request)?;
        let sent = passing::send(&*self, &line, fd.as_slice(), SendFlags::empty())?;
        self.stream.get_mut().write_all(&line[sent..])
    }

    /// The next reply, or none once the engine has hung up.
    pub(super) fn receive(&mut self) -> io::Result<Option<Reply>> {
        let mut line = Vec::new();
        self.stream.read_until(b'\n', &mut line)?;
        Ok(line.ends_with(b"\n").then(|| serde_json::from_slice(&line)).transpose()?)
    }

    /// Whether replies have been read from the socket already, and wait to be received.
    pub(super) fn has_buffered(&self) -> bool {
        !self.stream.buffer().is_empty()
    }

    pub fn set_patience(&self, patience: Duration) -> io::Result<()> {
        self.stream.get_ref().set_read_timeout(Some(patience))
    }
}

impl AsFd for Client {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.stream.get_ref().as_fd()
    }
}

fn no_daemon() -> anyhow::Error {
    let path = daemon_socket();
    anyhow!("no daemon listens on {}. Start it with `systemctl start egresswall`", path.display())
}

pub fn out_of_turn() -> anyhow::Error {
    anyhow!("the engine answered out of turn. If egresswall was upgraded, restart the daemon")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_socket_that_nobody_serves_is_given_up() {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("control.sock");
        let _held = std::os::unix::net::UnixListener::bind(&path).unwrap();

        let client = Client::connect(&path).unwrap().unwrap();

        let error = client.greet(Duration::from_millis(10)).err().unwrap();
        assert!(error.to_string().contains("journalctl"), "{error:#}");
    }
}
