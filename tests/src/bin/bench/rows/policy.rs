//! Loading a large policy: for one verdict, and for a sandbox.

use crate::compare::{Comparison, Target};
use crate::rig::{self, time};

pub const SIZES: [(&str, u32); 3] =
    [("100,000 rules", 100_000), ("1,000 rules", 1000), ("10 rules", 10)];

/// A policy of `count` rules, in equal parts names, wildcards, ranges of each family and HTTP
/// rules, and then those in `more`.
pub fn text(count: u32, more: &[&str]) -> String {
    let rule = |n: u32| match n % 5 {
        0 => format!("'host{n}.example.com'"),
        1 => format!("'*.zone{n}.example.com:8443'"),
        2 => format!("'10.{}.{}.{}/29:{}'", n >> 13, n >> 5 & 255, (n & 31) * 8, 5000 + n % 97),
        3 => format!("'[2001:db8:f:{:x}:{:x}::/80]:5432'", n >> 8, n & 255),
        _ => format!("{{ to = 'git.example.com/org{n}', methods = ['GET'] }}"),
    };
    let rules = (0..count).map(rule).chain(more.iter().map(|rule| format!("'{rule}'")));
    format!("[network]\nallow = [\n{}\n]\n", rules.collect::<Vec<_>>().join(",\n"))
}

pub fn row() {
    let lab = rig::lab();
    let (_daemon, probe) = (lab.daemon(""), lab.probe());
    for (_, count) in SIZES {
        lab.write(format!("/srv/{count}.toml"), text(count, &[]));
    }
    for (title, verb, rest) in [
        ("`why`, from start to exit", "why", "https://git.example.com/org9"),
        ("`run -- true`, with the daemon", "run", "-- true"),
    ] {
        Comparison::across(title, "ms", &SIZES, Target::None, |count| {
            time(&probe, 1, &format!("egresswall {verb} --policy /srv/{count}.toml {rest}"))
        })
        .run(5);
    }
}
