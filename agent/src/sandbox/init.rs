//! Process 1 of the sandbox: it builds the view, starts the command, and stays to reap and relay.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::{PipeWriter, Write};
use std::os::fd::AsFd;
use std::os::unix::fs::FileExt;
use std::time::Duration;

use anyhow::{Context, Result};
use nix::sched::{CloneFlags, unshare};
use nix::sys::prctl;
use nix::sys::signal::Signal;
use nix::sys::signalfd::SignalFd;
use nix::unistd::{Pid, getpgid};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::Mode;
use rustix::io::retry_on_intr;
use rustix::process::{WaitOptions, wait};

use super::channel::{Channel, Order, Report};
use super::command::{CallerSignals, Confinement};
use super::descriptors::{self, Inherited, Reopened};
use super::launch::take_signals;
use super::mounts::Built;
use super::plan::Plan;
use super::watch::Watch;
use super::{SETUP_FAILED, doors, mounts, sys};

/// `run` may be about to stop just as the alarm rings, so it rings until `run` answers.
const ALARM_INTERVAL: Duration = Duration::from_millis(20);

/// Returns the command's exit status.
pub fn main(
    plan: &Plan,
    inherited: &Inherited,
    caller: &CallerSignals,
    channel: &Channel,
    alarm: &PipeWriter,
) -> Result<u8> {
    prctl::set_pdeathsig(Signal::SIGKILL)?;
    let signals = take_signals()?;
    let umask = rustix::process::umask(Mode::from_raw_mode(0o022));
    // The engine is at work meanwhile. It has to find this process alive, so a failure waits.
    // But where its programs guard Unix sockets, a listener has to be made inside the cgroup.
    let may_begin = plan.view.sockets.is_empty() || !super::needs_unix_guard();
    let prepared = may_begin.then(|| prepare(plan, inherited));
    let Some((Order::Start(guarded), _)) = channel.receive()? else {
        return Ok(SETUP_FAILED);
    };
    let (mut built, reopened) = prepared.unwrap_or_else(|| prepare(plan, inherited))?.unzip();
    let mut watch = None;
    if let Some(built) = &mut built {
        // Only now, so that the namespace's root is the cgroup that the engine moved us to.
        unshare(CloneFlags::CLONE_NEWCGROUP).with_context(remedy)?;
        let table = built.finish(&plan.view, &guarded.directory)?;
        watch = Some(Watch::new(&plan.view, table, std::mem::take(&mut built.mirrors)));
    }
    rustix::process::umask(umask);
    let (confinement, broker) = Confinement::prepare(plan, &guarded, inherited)?;
    for (index, listener) in
        built.iter_mut().flat_map(|built| built.listeners.drain(..)).enumerate()
    {
        channel.send(&Report::Listener(index), Some(listener.as_fd()))?;
    }
    channel.send(&Report::Started, built.as_ref().map(|built| built.drafts.as_fd()))?;

    // The command has missed these, so `run`'s copies of them must not count as repeats.
    while signals.read_signal()?.is_some() {}
    let Some(command) = crate::sys::fork().context("cannot start the command")? else {
        confinement.exec(plan, &guarded, caller);
    };
    drop(confinement);
    descriptors::let_go(&[])?;
    if let Some(broker) = broker {
        broker.start(channel.try_clone()?).context("cannot serve the command's Unix sockets")?;
    }
    let mut init = Init {
        channel,
        signals,
        command,
        state: State::Running,
        signalled: BTreeSet::new(),
        unanswered_stops: 0,
    };
    let status = init.serve(alarm, watch);
    reopened.iter().for_each(Reopened::pass_offsets_back);
    status
}

/// Does all that can be done before the engine has answered. An inner sandbox has no view to build.
fn prepare(plan: &Plan, inherited: &Inherited) -> Result<Option<(Built, Reopened)>> {
    prctl::set_dumpable(true)?;
    if plan.is_nested {
        // There is no new PID namespace. The engine ends what outlives the command.
        prctl::set_child_subreaper(true)?;
    } else {
        map_identity(plan).with_context(remedy)?;
    }
    // Where the kernel forbids this write the only loss is the name.
    let _ = rename();
    // Keeps the command, which has the same user id, out of this process's memory and descriptors.
    prctl::set_dumpable(false)?;
    if plan.is_nested {
        return Ok(None);
    }
    let sources = mounts::freeze(&plan.view)?;
    let reopened = inherited.reopen_read_only()?;
    Ok(Some((sources.build(&plan.view)?, reopened)))
}

fn remedy() -> String {
    format!("cannot set up the sandbox's namespaces; {}", doors::NAMESPACE_REMEDY)
}

/// Maps the caller's own ids and no others: a wider map would hand out root.
fn map_identity(plan: &Plan) -> std::io::Result<()> {
    fs::write("/proc/self/setgroups", "deny")?;
    fs::write("/proc/self/uid_map", format!("{0} {0} 1", plan.identity.uid))?;
    fs::write("/proc/self/gid_map", format!("{0} {0} 1", plan.identity.gid))
}

/// Drops `run`'s name and arguments. A signal sent by name would otherwise reach both processes,
/// which looks like one that the whole group got, and would never reach the command.
fn rename() -> Result<()> {
    const ARG_START_FIELD: usize = 48;
    let name = c"sandbox-init";
    prctl::set_name(name)?;
    let stat = fs::read_to_string("/proc/self/stat")?;
    let mut fields = stat.split(' ').skip(ARG_START_FIELD - 1);
    let mut address = || anyhow::Ok(fields.next().context("short stat line")?.parse::<u64>()?);
    let (start, end) = (address()?, address()?);
    let mut arguments = name.to_bytes().to_vec();
    arguments.resize(end.saturating_sub(start) as usize, 0);
    let memory = File::options().write(true).open("/proc/self/mem")?;
    Ok(memory.write_all_at(&arguments, start)?)
}

#[derive(Clone, Copy, PartialEq)]
enum State {
    Running,
    Stopped,
    Exited(u8),
}

struct Init<'a> {
    channel: &'a Channel,
    signals: SignalFd,
    command: Pid,
    state: State,
    /// Signals that the command got as a member of the group, and so must not get again from `run`.
    signalled: BTreeSet<i32>,
    unanswered_stops: u32,
}

impl Init<'_> {
    fn serve(&mut self, mut alarm: &PipeWriter, mut watch: Option<Watch<'_>>) -> Result<u8> {
        loop {
            let run_oversleeps = self.unanswered_stops > 0 && self.state != State::Stopped;
            if run_oversleeps {
                alarm.write_all(&[0])?;
            } else if let State::Exited(status) = self.state {
                return Ok(status);
            }
            let mut fds = vec![
                PollFd::new(self.channel, PollFlags::IN),
                PollFd::new(&self.signals, PollFlags::IN),
            ];
            fds.extend(watch.as_ref().map(|watch| PollFd::new(&watch.table, PollFlags::PRI)));
            let timeout =
                run_oversleeps.then_some(ALARM_INTERVAL).or(watch.as_ref().map(Watch::left));
            let timeout = timeout.map(Timespec::try_from).transpose()?;
            retry_on_intr(|| poll(&mut fds, timeout.as_ref()))?;
            let [order, mounts_changed] =
                [0, 2].map(|at| fds.get(at).is_some_and(|fd| !fd.revents().is_empty()));
            if let Some(watch) = &mut watch {
                watch.look(mounts_changed, self.channel)?;
            }
            self.read_signals()?;
            self.reap()?;
            if order {
                let (order, _) = self.channel.receive()?.context("`run` is gone")?;
                self.obey(order);
            }
        }
    }

    fn read_signals(&mut self) -> Result<()> {
        while let Some(info) = self.signals.read_signal()? {
            let signal = info.ssi_signo as i32;
            let shares_our_group = getpgid(Some(self.command)) == getpgid(None);
            if signal != libc::SIGCHLD && shares_our_group && self.signalled.insert(signal) {
                self.channel.send(&Report::Signalled(signal), None)?;
            }
        }
        Ok(())
    }

    fn reap(&mut self) -> Result<()> {
        let options = WaitOptions::NOHANG | WaitOptions::UNTRACED | WaitOptions::CONTINUED;
        while let Ok(Some((pid, status))) = wait(options) {
            if pid.as_raw_pid() != self.command.as_raw() {
                continue;
            }
            if status.terminating_signal() == Some(libc::SIGINT) {
                self.channel.send(&Report::Interrupted, None)?;
            }
            let killed = status.terminating_signal().map(|signal| 128 + signal);
            self.state = if let Some(status) = status.exit_status().or(killed) {
                State::Exited(status as u8)
            } else if let Some(signal) = status.stopping_signal() {
                if self.unanswered_stops == 0 || self.state != State::Stopped {
                    self.unanswered_stops += 1;
                    self.channel.send(&Report::Stopped(signal), None)?;
                }
                State::Stopped
            } else {
                State::Running
            };
        }
        Ok(())
    }

    fn obey(&mut self, order: Order) {
        match order {
            Order::Signal(signal) if !self.signalled.contains(&signal) => {
                sys::kill(self.command, signal)
            }
            Order::Forget(signal) => drop(self.signalled.remove(&signal)),
            Order::Awake => self.unanswered_stops -= 1,
            Order::Signal(_) | Order::Start(_) => {}
        }
    }
}
