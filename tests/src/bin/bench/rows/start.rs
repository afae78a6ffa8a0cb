//! Starting and ending a sandbox around `true`.

use crate::compare::{Comparison, Target};
use crate::peers::{self, NONO, SRT};
use crate::rig::{self, time};

const RUN: &str = "egresswall run --allow ok.example.com -- true";

pub fn row() {
    let (served, alone) = (rig::lab(), rig::lab());
    let _daemon = served.daemon("");
    let (served, unserved) = (served.probe(), alone.probe());
    peers::install(&alone);
    let private = || time(&unserved, 1, RUN);
    let nono = || time(&unserved, 3, &format!("{NONO} true"));
    let srt = || time(&unserved, 1, &format!("{SRT} true"));

    let title = "Start and end a sandbox, with the daemon";
    Comparison::new(title, "ms", "egresswall, daemon", || time(&served, 5, RUN))
        .beside("egresswall, no daemon", Target::None, private)
        .beside("nono", Target::AtMost(0.5), nono)
        .beside("srt", Target::AtMost(0.05), srt)
        .headline("Start and end a sandbox")
        .run(15);
    Comparison::new("Start and end a sandbox, with no daemon", "ms", "egresswall", private)
        .beside("nono", Target::None, nono)
        .beside("srt", Target::AtMost(0.5), srt)
        .run(11);
}
