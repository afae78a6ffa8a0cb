//! Forks the sandbox's first process, and lets it go on once it is guarded.

use std::io::{self, PipeReader};
use std::os::fd::{AsFd, AsRawFd};
use std::panic::{self, AssertUnwindSafe};
use std::path::PathBuf;

use anyhow::{Context, Result, bail};
use nix::sys::signal::{SigSet, Signal};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use nix::sys::wait::{WaitStatus, waitpid};
use nix::unistd::Pid;
use serde::{Deserialize, Serialize};

use super::channel::{Channel, Order, Report};
use super::command::CallerSignals;
use super::descriptors::Inherited;
use super::plan::Plan;
use super::supervise::{Running, Terminal};
use super::{SETUP_FAILED, descriptors, doors, forward, init, sys};

/// What the engine has set up for the sandbox.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Guarded {
    pub name: String,
    /// Shown read-only inside. The sockets in it may be reached.
    pub directory: PathBuf,
    pub events: PathBuf,
    /// The engine keeps Unix sockets from reaching outside ones; see [`super::needs_unix_guard`].
    pub unix_guarded: bool,
    /// Set for the command, over the policy's own.
    pub environment: Vec<(String, String)>,
}

/// The sandbox's first process, which has run nothing yet. Dropping this ends it.
pub struct Held {
    init: Init,
    channel: Channel,
    alarm: PipeReader,
    inherited: Inherited,
    plan: Plan,
}

/// Forks the process that the engine is to guard. Call it while this process has one thread.
pub fn fork(plan: Plan) -> Result<Held> {
    let inherited = Inherited::survey()?;
    let signals = CallerSignals::take()?;
    let (channel, theirs) = Channel::pair()?;
    let (alarm, ring) = io::pipe()?;
    let forked = if plan.is_nested { crate::sys::fork() } else { sys::fork_into_namespaces() }
        .with_context(|| {
            format!("cannot make the sandbox's namespaces; {}", doors::NAMESPACE_REMEDY)
        })?;
    let Some(pid) = forked else {
        // A panic must not unwind into the parent's half of the program.
        let status = panic::catch_unwind(AssertUnwindSafe(|| {
            let own = [theirs.as_fd().as_raw_fd(), ring.as_raw_fd()];
            inherited
                .hand_to_child(&own)
                .and_then(|()| init::main(&plan, &inherited, &signals, &theirs, &ring))
                .unwrap_or_else(|error| {
                    let _ = theirs.send(&Report::Failed(format!("{error:#}")), None);
                    SETUP_FAILED
                })
        }));
        sys::exit(status.unwrap_or(SETUP_FAILED));
    };
    Ok(Held { init: Init(Some(pid)), channel, alarm, inherited, plan })
}

impl Held {
    pub fn pid(&self) -> u32 {
        self.init.0.map_or(0, |pid| pid.as_raw().unsigned_abs())
    }

    /// Builds the sandbox and starts the command. From here on, signals to this process go to the
    /// command, and its standard input and output belong to the command alone.
    pub fn release(self, guarded: Guarded) -> Result<Running> {
        let Self { init, channel, alarm, inherited, plan } = self;
        let signals = take_signals()?;
        let terminal = Terminal::find();
        sys::continue_on_input(&alarm)?;
        channel.send(&Order::Start(guarded), None)?;
        let drafts = loop {
            match channel.receive()? {
                Some((Report::Listener(index), Some(listener))) => {
                    forward::serve(listener.into(), &plan.view.sockets[index])?;
                }
                Some((Report::Started, drafts)) => break drafts,
                Some((Report::Failed(message), _)) => bail!(message),
                _ => bail!("the sandbox's first process ended before it started the command"),
            }
        };
        let outputs = inherited.relay_streams()?;
        descriptors::let_go(&[libc::STDERR_FILENO])?;
        Ok(Running { init, channel, alarm, signals, terminal, outputs, drafts, plan })
    }
}

/// Blocks every signal, to be read from the returned descriptor instead.
pub(super) fn take_signals() -> nix::Result<SignalFd> {
    SigSet::all().thread_block()?;
    SignalFd::with_flags(&SigSet::all(), SfdFlags::SFD_CLOEXEC | SfdFlags::SFD_NONBLOCK)
}

/// Process 1 of the sandbox. When it ends, the kernel ends all the others.
pub(super) struct Init(Option<Pid>);

impl Init {
    /// Waits until the sandbox is empty, and gives the command's exit status.
    pub fn wait(&mut self) -> Result<u8> {
        let pid = self.0.take().context("the sandbox has already ended")?;
        match waitpid(pid, None).context("cannot wait for the sandbox")? {
            WaitStatus::Exited(_, status) => Ok(status as u8),
            WaitStatus::Signaled(_, signal, _) => Ok(128 + signal as u8),
            other => bail!("the sandbox ended in an unexpected way: {other:?}"),
        }
    }
}

impl Drop for Init {
    fn drop(&mut self) {
        if let Some(pid) = self.0 {
            sys::kill(pid, Signal::SIGKILL as i32);
            let _ = self.wait();
        }
    }
}
