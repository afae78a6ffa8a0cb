//! The connection and the download, over IPv6.

use crate::compare::{Comparison, Target};
use crate::rig::{self, ALLOW_PLAIN, Large, PLAIN, client};

pub fn row() {
    let lab = rig::lab();
    let (_web, large) = (lab.web(), Large::plain(&lab, 1 << 29));
    let (sandbox, outside) = (lab.sandbox(ALLOW_PLAIN), lab.probe());
    let connection = |probe| client(probe, format!("fetch -6 {PLAIN}"));

    Comparison::new("New TCP connection over IPv6", "µs", "egresswall", || connection(&sandbox))
        .beside("no firewall", Target::AtMost(1.05), || connection(&outside))
        .run(61);
    let title = "512 MiB download over IPv6";
    Comparison::new(title, "GB/s", "egresswall", || large.speed(&sandbox, "-6"))
        .beside("no firewall", Target::AtLeast(0.95), || large.speed(&outside, "-6"))
        .run(15);
}
