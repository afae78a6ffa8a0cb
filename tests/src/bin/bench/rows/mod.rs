//! Each row sets up its labs, measures, and prints the result.

mod connection;
mod datagrams;
mod dns;
mod download;
mod git;
mod hellos;
mod hook;
mod ipv6;
mod memory;
mod nftables;
mod npm;
mod outside;
mod parallel;
mod policy;
mod refusal;
mod reload;
mod report;
mod requests;
mod rules;
mod sandboxes;
mod start;
mod tls;
mod tree;
mod ways;

use crate::compare::Target;

/// For a time that should not depend on the size of the input.
const FLAT: Target = Target::AtMost(1.1);

pub const ROWS: &[(&str, fn())] = &[
    ("connection", connection::row),
    ("tls", tls::row),
    ("download", download::row),
    ("refusal", refusal::row),
    ("requests", requests::row),
    ("dns", dns::row),
    ("nftables", nftables::row),
    ("start", start::row),
    ("memory", memory::row),
    ("tree", tree::row),
    ("hook", hook::row),
    ("report", report::row),
    ("policy", policy::row),
    ("rules", rules::row),
    ("reload", reload::row),
    ("datagrams", datagrams::row),
    ("ipv6", ipv6::row),
    ("hellos", hellos::row),
    ("parallel", parallel::row),
    ("npm", npm::row),
    ("git", git::row),
    ("outside", outside::row),
    // Last, since the kernel goes on clearing up after it for a while.
    ("sandboxes", sandboxes::row),
];
