//! Measures egresswall beside no firewall and its peers, in one lab and one run.

mod chart;
mod clients;
mod compare;
mod peers;
mod rig;
mod rows;

use std::process::ExitCode;
use std::time::Instant;

use rustix::process::{Resource, getrlimit, setrlimit};

use crate::rows::ROWS;

fn main() -> ExitCode {
    let mut arguments: Vec<String> = std::env::args().skip(1).collect();
    if let [first, name, rest @ ..] = &arguments[..]
        && first == "client"
    {
        clients::run(name, rest);
        return ExitCode::SUCCESS;
    }
    let flag = arguments.windows(2).position(|pair| pair[0] == "--chart");
    let chart = flag.and_then(|at| arguments.drain(at..at + 2).next_back());
    let names: Vec<_> = ROWS.iter().map(|(name, _)| *name).collect();
    if !arguments.iter().all(|it| names.contains(&it.as_str())) {
        eprintln!("usage: cargo xtask bench [--chart FILE] [{}]...", names.join(" | "));
        return ExitCode::FAILURE;
    }

    // The servers and proxies inherit it, and hold a socket or two for each parallel client.
    let mut descriptors = getrlimit(Resource::Nofile);
    descriptors.current = descriptors.maximum;
    setrlimit(Resource::Nofile, descriptors).expect("raise the limit on descriptors");

    for (name, row) in ROWS {
        if arguments.is_empty() || arguments.iter().any(|argument| argument == name) {
            let start = Instant::now();
            row();
            println!("(`{name}` took {} s)\n", start.elapsed().as_secs());
        }
    }
    let outcomes = compare::outcomes();
    compare::print_misses(&outcomes);
    if let Some(path) = chart
        && let Err(error) = chart::write(&path, &outcomes)
    {
        eprintln!("cannot write {path}: {error}");
        return ExitCode::FAILURE;
    }
    ExitCode::SUCCESS
}
