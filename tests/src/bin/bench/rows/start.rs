//! Starting and ending a sandbox around `true`.

use std::thread::sleep;
use std::time::Duration;

use crate::compare::{Comparison, Target};
use crate::peers::{self, NONO, SRT};
use crate::rig::{self, time};

const RUN: &str = "egresswall run --allow ok.example.com -- true";
const MOVE: &str = "sh -c 'echo $PPID > /sys/fs/cgroup/moved/cgroup.procs'";

pub fn row() {
    let (served, alone) = (rig::lab(), rig::lab());
    let _daemon = served.daemon("");
    served.cgroup("moved");
    let (served, unserved) = (served.probe(), alone.probe());
    peers::install(&alone);
    // The kernel's wait for a move between cgroups is spared those that closely follow another.
    let by_itself = |probe, command: &str| {
        sleep(Duration::from_millis(100));
        time(probe, 1, command)
    };
    let private = || by_itself(&unserved, RUN);
    let nono = || by_itself(&unserved, &format!("{NONO} true"));
    let srt = || by_itself(&unserved, &format!("{SRT} true"));

    let title = "Start and end a sandbox, with the daemon";
    Comparison::new(title, "ms", "egresswall, daemon", || by_itself(&served, RUN))
        .beside("egresswall, no daemon", Target::None, private)
        .beside("nono", Target::AtMost(0.5), nono)
        .beside("srt", Target::AtMost(0.05), srt)
        .headline("Start and end a sandbox")
        .run(21);
    Comparison::new(&format!("{title}, five in a row"), "ms", "egresswall", || {
        time(&served, 5, RUN)
    })
    .beside("nono", Target::AtMost(0.5), || time(&unserved, 5, &format!("{NONO} true")))
    .beside("srt", Target::AtMost(0.05), || time(&unserved, 5, &format!("{SRT} true")))
    .run(11);
    Comparison::new(
        "A shell that only moves a process to another cgroup",
        "ms",
        "by itself",
        || by_itself(&served, MOVE),
    )
    .beside("five in a row", Target::None, || time(&served, 5, MOVE))
    .beside("srt", Target::None, srt)
    .run(21);
    Comparison::new("Start and end a sandbox, with no daemon", "ms", "egresswall", private)
        .beside("nono", Target::None, nono)
        .beside("srt", Target::AtMost(0.5), srt)
        .run(11);
}
