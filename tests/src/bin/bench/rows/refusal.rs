//! A connection that the policy refuses.

use lab::{Family, OTHER};

use crate::compare::{Comparison, Target};
use crate::peers::{self, SQUID};
use crate::rig::{self, ALLOW_PLAIN, client, connection};

pub fn row() {
    let lab = rig::lab();
    let (_web, _squid) = (lab.web(), peers::squid(&lab));
    let (sandbox, outside) = (lab.sandbox(ALLOW_PLAIN), lab.probe());
    let refused = format!("refused -4 {}", OTHER.at(Family::V4, 8080));

    Comparison::new("Refused connection", "µs", "egresswall", || client(&sandbox, &refused))
        .beside("an allowed one", Target::AtMost(0.5), || connection(&sandbox))
        .beside("Squid", Target::None, || client(&outside, format!("{refused} {SQUID}")))
        .run(21);
}
