//! Turns the programs' reports into events and refusals, as they come.

use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use agent_common::maps::SandboxId;
use anyhow::Result;
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use super::explain::explain;
use super::{Engine, Sandbox, surroundings};
use crate::datapath::Reports;
use crate::events::Verdict;

/// How often counts of repeats are collected.
const TICK: Duration = Duration::from_secs(1);
const LONG_WORK: Duration = Duration::from_millis(2);

pub fn spawn(engine: &Arc<Engine>) -> Result<()> {
    let ready = engine.reports.lock().as_ref().map(Reports::ready).transpose()?;
    let engine = Arc::downgrade(engine);
    tokio::spawn(surroundings::watch(engine.clone()));
    std::thread::Builder::new()
        .name("reports".into())
        .spawn(move || watch(&engine, ready.as_ref()))?;
    Ok(())
}

fn watch(engine: &Weak<Engine>, ready: Option<&std::os::fd::OwnedFd>) {
    run_first();
    let mut ready = ready.map(|ready| PollFd::new(ready, PollFlags::IN));
    let mut tick = Instant::now() + TICK;
    loop {
        let wait =
            Timespec::try_from(tick.saturating_duration_since(Instant::now())).unwrap_or_default();
        // An interrupted wait is only a short one.
        poll(ready.as_mut_slice(), Some(&wait)).ok();
        let Some(engine) = engine.upgrade() else { return };
        let start = Instant::now();
        engine.drain();
        // Many sandboxes that flood must not take a whole processor at this priority.
        if start.elapsed() > LONG_WORK {
            std::thread::sleep(start.elapsed().min(TICK / 10));
        }
        if Instant::now() >= tick {
            tick = Instant::now() + TICK;
            engine.count_repeats(|_| true, true);
            for sandbox in engine.sandboxes() {
                flush(&sandbox, false);
                if engine.is_daemon() {
                    sandbox.save_uses();
                }
            }
        }
    }
}

/// Puts this thread ahead of ordinary ones, so that a denial is logged before the denied program
/// has exited. The budget of reports bounds what it can take from them.
fn run_first() {
    if crate::sys::run_in_real_time().is_err() {
        // A cgroup may have no real-time share.
        rustix::process::setpriority_process(Some(rustix::thread::gettid()), -20).ok();
    }
}

fn flush(sandbox: &Sandbox, all: bool) {
    sandbox.log.lose(Verdict::refused(sandbox.policy().mode), sandbox.guard.take_lost());
    sandbox.log.flush(all);
}

impl Engine {
    /// Logs everything that has happened to a sandbox so far.
    pub fn sync(&self, sandbox: &Sandbox) {
        self.drain();
        self.count_repeats(|id| id == sandbox.id(), false);
        flush(sandbox, true);
    }

    /// The same for all of them, in one pass.
    pub fn sync_all(&self, sandboxes: &[Arc<Sandbox>]) {
        self.drain();
        self.count_repeats(|_| true, false);
        sandboxes.iter().for_each(|sandbox| flush(sandbox, true));
    }

    /// Writes down what is pending, and lets nothing be started, changed or read any more.
    pub fn freeze(&self) {
        std::mem::forget(self.changing.lock());
        let sandboxes = self.sandboxes();
        self.sync_all(&sandboxes);
        sandboxes.iter().for_each(|sandbox| sandbox.names.save_aliases());
        std::mem::forget(self.reports.lock());
    }

    /// Logs and answers the reports that are waiting.
    pub fn drain(&self) {
        self.namespace_sandbox().map(|sandbox| sandbox.drain_packets());
        let Some(reports) = &mut *self.reports.lock() else { return };
        reports.drain(|report| {
            let Some(sandbox) = self.sandbox(report.kind.sandbox) else { return };
            // The event first, since the answer is what lets the program go on.
            if report.again == 0 {
                sandbox.log.record(explain(&sandbox, report));
            }
            if let Err(error) = sandbox.network.refuser.answer(report) {
                tracing::debug!("cannot tell a socket of its refusal: {error}");
            }
        });
    }

    fn count_repeats(&self, only: impl Fn(SandboxId) -> bool, forget_idle: bool) {
        let Some(reports) = &mut *self.reports.lock() else { return };
        reports.repeats(only, forget_idle, |report, count| {
            if let Some(sandbox) = self.sandbox(report.kind.sandbox) {
                sandbox.log.record(explain(&sandbox, report).count(count));
            }
        });
    }
}
