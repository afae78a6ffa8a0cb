//! A new TCP connection, a small request and its reply.

use crate::compare::{Comparison, Target};
use crate::peers::{self, SQUID};
use crate::rig::{self, ALLOW_PLAIN, PLAIN, client, connection};

pub fn row() {
    let lab = rig::lab();
    let (_web, _squid) = (lab.web(), peers::squid(&lab));
    let (sandbox, outside) = (lab.sandbox(ALLOW_PLAIN), lab.probe());
    let by_squid = || client(&outside, format!("fetch -4 {PLAIN} {SQUID}"));

    let title = "New TCP connection and a small reply";
    Comparison::new(title, "µs", "egresswall", || connection(&sandbox))
        .beside("no firewall", Target::AtMost(1.05), || connection(&outside))
        .beside("Squid", Target::AtMost(1.0 / 2.5), by_squid)
        .headline(title)
        .run(61);
}
