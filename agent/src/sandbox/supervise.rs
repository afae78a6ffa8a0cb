//! `run`'s part while the command runs: it passes signals on and stops when the command stops.

use std::collections::BTreeSet;
use std::fs::File;
use std::io::{PipeReader, Read};
use std::os::fd::{AsFd, OwnedFd};
use std::process::ExitCode;
use std::thread::JoinHandle;

use anyhow::{Result, bail};
use nix::sys::signal::{self, SigSet, Signal};
use nix::sys::signalfd::SignalFd;
use nix::unistd::{self, Pid};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::retry_on_intr;

use super::channel::{Channel, Order, Report};
use super::doors::{UNIX_CAUSE, UNIX_REMEDY};
use super::launch::Init;
use super::plan::Plan;

/// A sandbox whose command has started. Dropping this ends it.
pub struct Running {
    pub(super) init: Init,
    pub(super) channel: Channel,
    /// Init writes here to wake this process when the command was continued without it.
    pub(super) alarm: PipeReader,
    pub(super) signals: SignalFd,
    pub(super) terminal: Option<Terminal>,
    pub(super) outputs: Vec<JoinHandle<()>>,
    pub(super) drafts: Option<OwnedFd>,
    pub(super) plan: Plan,
}

#[derive(Debug)]
pub struct Finished {
    /// The command's exit status, or 128 plus the signal that ended it.
    pub status: u8,
    /// What the person should know, one line each, safe to print.
    pub notes: Vec<String>,
    by_ctrl_c: bool,
}

impl Finished {
    /// The status for `run` to exit with, when all else is done. If Ctrl-C killed the command, this
    /// dies the same way: only then does a shell leave its loop or script. It reports 130 either way.
    pub fn exit_code(&self) -> ExitCode {
        if self.by_ctrl_c {
            let _ = signal::raise(Signal::SIGINT)
                .and_then(|()| SigSet::from(Signal::SIGINT).thread_unblock());
        }
        self.status.into()
    }
}

impl Running {
    /// Waits until the command and all that it started are gone.
    pub fn wait(mut self) -> Result<Finished> {
        let mut stop_came_from_outside = false;
        let (mut typed_ctrl_c, mut by_ctrl_c) = (false, false);
        let mut could_not_listen = false;
        let mut uncovered = BTreeSet::new();
        loop {
            let mut fds = [self.channel.as_fd(), self.signals.as_fd()]
                .map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN));
            retry_on_intr(|| poll(&mut fds, None))?;
            let report = !fds[0].revents().is_empty();
            for (signal, from_terminal) in self.forward_signals()? {
                stop_came_from_outside |= signal == libc::SIGTSTP;
                typed_ctrl_c |= signal == libc::SIGINT && from_terminal;
            }
            if !report {
                continue;
            }
            match self.channel.receive()?.map(|(report, _)| report) {
                Some(Report::Signalled(signal)) => {
                    self.channel.send(&Order::Forget(signal), None)?
                }
                Some(Report::Stopped(signal)) => {
                    self.stop(signal.try_into()?, stop_came_from_outside)?;
                    stop_came_from_outside = false;
                }
                Some(Report::Interrupted) => by_ctrl_c = typed_ctrl_c,
                Some(Report::Uncovered(index)) => drop(uncovered.insert(index)),
                Some(Report::CannotListen) => could_not_listen = true,
                Some(Report::Failed(message)) => bail!("the sandbox was ended: {message}"),
                Some(Report::Listener(_) | Report::Started) => {}
                None => break,
            }
        }
        let status = self.init.wait()?;
        if let Some(terminal) = &self.terminal {
            terminal.take_back();
        }
        for output in self.outputs {
            let _ = output.join();
        }
        let mut notes = self.plan.review(status, self.drafts.as_ref().map(AsFd::as_fd), &uncovered);
        notes.extend(could_not_listen.then(|| {
            format!("the command could not listen on a Unix socket, since {UNIX_CAUSE}. To allow it, {UNIX_REMEDY}.")
        }));
        Ok(Finished { status, notes, by_ctrl_c })
    }

    /// Gives each of them, and whether it came from the terminal.
    fn forward_signals(&self) -> Result<Vec<(i32, bool)>> {
        let mut forwarded = Vec::new();
        while let Some(info) = self.signals.read_signal()? {
            // The kernel's notices about this process's own children, pipes and alarm stay here.
            let from_terminal = info.ssi_code == libc::SI_KERNEL;
            let from_another = info.ssi_code <= 0 && info.ssi_pid != std::process::id();
            if from_terminal || from_another {
                let signal = info.ssi_signo as i32;
                forwarded.push((signal, from_terminal));
                self.channel.send(&Order::Signal(signal), None)?;
            }
        }
        Ok(forwarded)
    }

    /// Stops as the command did, so that the caller's shell sees a stopped job.
    fn stop(&self, signal: Signal, came_from_outside: bool) -> Result<()> {
        // An editor handles Ctrl-Z by signalling its process group, which Landlock cuts off at the
        // sandbox's edge. A script around `run` has to stop too, or the shell never takes over.
        if signal == Signal::SIGTSTP
            && !came_from_outside
            && self.terminal.as_ref().is_some_and(Terminal::is_ours)
        {
            signal::killpg(unistd::getpgrp(), signal)?;
        } else {
            signal::raise(signal)?;
        }
        let only = SigSet::from(signal);
        only.thread_unblock()?;
        only.thread_block()?;
        while (&self.alarm).read(&mut [0; 64]).is_ok_and(|length| length > 0) {}
        Ok(self.channel.send(&Order::Awake, None)?)
    }
}

/// The controlling terminal.
pub(super) struct Terminal(File);

impl Terminal {
    pub fn find() -> Option<Self> {
        File::open("/dev/tty").ok().map(Self)
    }

    fn is_ours(&self) -> bool {
        unistd::tcgetpgrp(&self.0) == Ok(unistd::getpgrp())
    }

    /// A shell inside cannot name the caller's process group, so it cannot hand the terminal back.
    fn take_back(&self) {
        let is_gone = |group: Pid| signal::killpg(group, None) == Err(nix::Error::ESRCH);
        if unistd::tcgetpgrp(&self.0).is_ok_and(is_gone) {
            let _ = unistd::tcsetpgrp(&self.0, unistd::getpgrp());
        }
    }
}
