//! Memory at rest. What the kernel holds for any of them is not counted.

use lab::{Lab, Probe, kilobytes};

use crate::compare::{Comparison, Target};
use crate::peers::{self, SRT};
use crate::rig;

const SANDBOXES: usize = 200;

fn resident(pid: u32) -> f64 {
    kilobytes(pid, "Rss") as f64 / 1024.0
}

fn sandbox(lab: &Lab) -> Probe {
    let sandbox = Probe::start(lab.egresswall("run --allow ok.example.com -- probe"));
    assert!(!sandbox.resolve("ok.example.com").is_empty());
    sandbox
}

pub fn row() {
    let lab = rig::lab();
    let squid = peers::squid(&lab);
    let srt = peers::probe(&lab, SRT);
    let alone = sandbox(&lab);
    let engine = *lab.engines().last().expect("a private engine");
    let daemon = lab.daemon("");
    let daemon = daemon.process().pid();

    Comparison::new("Resident memory, idle", "MB", "egresswall daemon", || resident(daemon))
        .beside("the budget", Target::AtMost(1.0), || 13.0)
        .beside("a private engine", Target::None, || resident(engine))
        .beside("Squid", Target::None, || resident(squid.pid()))
        .beside("srt's main process", Target::None, || resident(srt.pid()))
        .run(3);
    drop(alone);

    let _first = sandbox(&lab);
    let before = resident(daemon);
    let sandboxes: Vec<_> = (0..SANDBOXES).map(|_| sandbox(&lab)).collect();
    let each = || (resident(daemon) - before) * 1024.0 / SANDBOXES as f64;
    let launcher = || kilobytes(sandboxes[0].pid(), "Pss") as f64;
    Comparison::new("Memory for each further sandbox", "KB", "in the daemon", each)
        .beside("the budget", Target::AtMost(1.0), || 100.0)
        .beside("its own `run` process", Target::None, launcher)
        .run(3);
}
