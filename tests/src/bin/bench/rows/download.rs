//! One large download.

use crate::compare::{Comparison, Target};
use crate::peers::{self, NONO, SQUID, SRT};
use crate::rig::{self, ALLOW_PLAIN, Large};

pub fn row() {
    let lab = rig::lab();
    let (_web, _squid, large) = (lab.web(), peers::squid(&lab), Large::plain(&lab, 1 << 30));
    let (sandbox, outside) = (lab.sandbox(ALLOW_PLAIN), lab.probe());
    let [nono, srt] = [NONO, SRT].map(|peer| peers::probe(&lab, peer));
    let proxy = format!("--proxy {SQUID}");

    Comparison::new("1 GiB download", "GB/s", "egresswall", || large.speed(&sandbox, "-4"))
        .beside("no firewall", Target::AtLeast(0.95), || large.speed(&outside, "-4"))
        .beside("Squid", Target::None, || large.speed(&outside, &proxy))
        .beside("nono", Target::AtLeast(3.0), || large.speed(&nono, ""))
        .beside("srt", Target::AtLeast(5.0), || large.speed(&srt, ""))
        .headline("1 GiB download, not encrypted")
        .run(9);
}
