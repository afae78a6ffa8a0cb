//! Reads the programs' reports, and the repeats that they have counted since.

use std::collections::HashMap;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;

use agent_common::maps::{Process, SandboxId};
use agent_common::pod;
use agent_common::report::{Finding, Kind, Report};
use aya::Ebpf;
use aya::maps::{MapData, RingBuf};

use super::c_text;
use super::maps::{self, Maps};
use crate::datapath::Error;

pub struct Reports {
    ring: RingBuf<MapData>,
    maps: Arc<Maps>,
    /// Denials that the programs are counting, each with the count that has been logged.
    counting: HashMap<Kind, (Box<Report>, u64)>,
}

impl Reports {
    pub(super) fn take(ebpf: &mut Ebpf, maps: Arc<Maps>) -> Result<Self, Error> {
        // What the last engine was counting goes on.
        let kinds: Vec<_> = maps.repeats.lock().keys().flatten().filter(is_counted).collect();
        let logged = |kind: &Kind| maps.logged.lock().get(kind, 0).unwrap_or(0);
        let counting =
            kinds.iter().map(|kind| (*kind, (Report::of_kind(*kind).into(), logged(kind))));
        Ok(Self {
            ring: maps::take(ebpf, "REPORTS")?.into_inner(),
            counting: counting.collect(),
            maps,
        })
    }

    /// A descriptor that is readable while there are reports.
    pub fn ready(&self) -> io::Result<OwnedFd> {
        self.ring.as_fd().try_clone_to_owned()
    }

    /// Hands over each waiting report.
    pub fn drain(&mut self, mut each: impl FnMut(&Report)) {
        // No more than a full ring holds, or a flood could keep this going for ever.
        for _ in 0..4096 {
            let Some(entry) = self.ring.next() else { return };
            let Some(report) = pod::from_bytes::<Report>(&entry) else { continue };
            each(&report);
            if report.again == 0 && is_counted(&report.kind) {
                let old = self.counting.insert(report.kind, (Box::new(report), 0));
                if old.is_some_and(|(_, logged)| logged != 0) {
                    self.maps.logged.lock().remove(&report.kind).ok();
                }
            }
        }
    }

    /// Hands over each denial of the chosen sandboxes that has been repeated, with the new count.
    ///
    /// With `forget_idle`, the next denial of a kind that has no new repeats is reported afresh.
    pub fn repeats(
        &mut self,
        only: impl Fn(SandboxId) -> bool,
        forget_idle: bool,
        mut each: impl FnMut(&Report, u64),
    ) {
        self.counting.retain(|kind, (report, logged)| {
            if !only(kind.sandbox) {
                return true;
            }
            let count = self.maps.repeats.lock().get(kind, 0);
            match count {
                Ok(count) if count > *logged => {
                    each(report, count - std::mem::replace(logged, count));
                    self.maps.logged.lock().insert(kind, &count, 0).ok();
                    true
                }
                Ok(_) if !forget_idle => true,
                _ => {
                    self.maps.repeats.lock().remove(kind).ok();
                    self.maps.logged.lock().remove(kind).ok();
                    false
                }
            }
        });
    }

    /// The name of the process behind a report.
    pub fn process_name(report: &Report) -> String {
        process_name(&report.process)
    }
}

fn is_counted(kind: &Kind) -> bool {
    !matches!(kind.finding, Finding::ALLOWED | Finding::WRONG_NAME)
}

/// The programs see the thread's name, which in a runtime's worker says little.
pub(super) fn process_name(process: &Process) -> String {
    let of_leader = (process.pid != process.thread)
        .then(|| std::fs::read(format!("/proc/{}/comm", process.pid)).ok());
    let of_thread = process.name.map(u32::to_ne_bytes);
    let name = match &of_leader {
        Some(Some(name)) => name.trim_ascii_end(),
        _ => c_text(of_thread.as_flattened()),
    };
    String::from_utf8_lossy(name).into_owned()
}
