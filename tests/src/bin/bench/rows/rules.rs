//! Connections and lookups, which should cost the same however many rules there are.

use lab::{Family, OTHER, Probe};

use super::dns::{self, DOMAIN, Names};
use super::{FLAT, policy};
use crate::compare::{Comparison, Target};
use crate::rig::{PLAIN, client, connection};

pub fn row() {
    let lab = dns::lab();
    let (_web, _daemon, outside) = (lab.web(), lab.daemon(""), lab.probe());
    let (wildcard, range) = (format!("*.{DOMAIN}"), format!("{}/32:8080", OTHER.v4()));
    let sandboxes = policy::SIZES.map(|(name, count)| {
        lab.write(format!("/srv/{count}.toml"), policy::text(count, &[PLAIN, &wildcard, &range]));
        (name, lab.sandbox(format!("--policy /srv/{count}.toml")))
    });
    let names = Names::new(&lab);
    let by_address =
        |probe: &Probe| client(probe, format!("fetch -4 {}", OTHER.at(Family::V4, 8080)));

    Comparison::across("A connection by a name rule", "µs", &sandboxes, FLAT, |it| connection(it))
        .beside("no firewall", Target::AtMost(1.05), || connection(&outside))
        .run(21);
    Comparison::across("A connection by an address rule", "µs", &sandboxes, FLAT, |it| {
        by_address(it)
    })
    .beside("no firewall", Target::AtMost(1.05), || by_address(&outside))
    .run(21);

    let flat = Target::AtLeast(0.9);
    Comparison::across("Uncached lookups by a wildcard", "a second", &sandboxes, flat, |it| {
        names.renew(2000);
        dns::batched(it, &dns::upstream(), 1)
    })
    .run(21);
    Comparison::across("Cached lookups by a wildcard", "a second", &sandboxes, flat, |it| {
        dns::batched(it, &dns::upstream(), 5)
    })
    .run(11);
}
