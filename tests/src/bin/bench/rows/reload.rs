//! `reload`, from its start to its exit, of one sandbox with many rules or many pins.

use std::cell::Cell;

use lab::{Lab, Probe};

use super::dns::{self, DOMAIN, Names};
use super::policy;
use crate::compare::{Comparison, Target};
use crate::rig;

pub const FILE: &str = "/srv/reloaded.toml";

/// Changes [`FILE`] back and forth between two policies.
pub struct Reloader<'a> {
    lab: &'a Lab,
    pub outside: Probe,
    policies: [String; 2],
    turn: Cell<usize>,
}

impl<'a> Reloader<'a> {
    pub fn new(lab: &'a Lab, policies: [String; 2]) -> Self {
        lab.write(FILE, &policies[0]);
        Self { lab, outside: lab.probe(), policies, turn: Cell::new(0) }
    }

    /// The milliseconds that it takes to put the other policy in force in these many sandboxes.
    pub fn change(&self, sandboxes: usize) -> f64 {
        self.turn.set(1 - self.turn.get());
        self.lab.write(FILE, &self.policies[self.turn.get()]);
        self.lab.write("/srv/reload", "exec egresswall reload > /srv/reloaded");
        let time = rig::time(&self.outside, 1, "sh /srv/reload");
        assert_eq!(self.lab.read("/srv/reloaded").matches("policy changed").count(), sandboxes);
        time
    }
}

pub fn row() {
    let wildcard = format!("*.{DOMAIN}");
    let rules = policy::SIZES.map(|(name, rules)| (name, rules, 0));
    compare("`reload` of one more rule", rules, [&[], &["new.example.com"]]);

    let pins = [("16,000 pins", 10, 16_000), ("1,600 pins", 10, 1600), ("16 pins", 10, 16)];
    let title = "`reload` that leaves the pins as they are";
    compare(title, pins, [&[&wildcard], &[&wildcard, "new.example.com"]]);
    let title = "`reload` that changes the ports of every pin";
    compare(title, pins, [&[&wildcard], &[&format!("{wildcard}:8443")]]);
}

/// Each case is a name, and how many rules and pins it has. A reload reaches a whole lab.
fn compare(title: &str, cases: [(&str, u32, u32); 3], versions: [&[&str]; 2]) {
    let labs = cases.map(|_| dns::lab());
    let ready = labs.iter().zip(cases).map(|(lab, (name, rules, pins))| {
        let reloader = Reloader::new(lab, versions.map(|more| policy::text(rules, more)));
        let (daemon, sandbox) = (lab.daemon(""), lab.sandbox(format!("--policy {FILE}")));
        if pins > 0 {
            Names::new(lab).renew(pins);
            dns::batched(&sandbox, &dns::upstream(), 1);
        }
        assert_eq!(daemon.sandboxes()[0]["pins"], pins);
        (name, (reloader, sandbox, daemon))
    });
    let ready: Vec<_> = ready.collect();
    Comparison::across(title, "ms", &ready, Target::None, |(reloader, ..)| reloader.change(1))
        .run(5);
}
