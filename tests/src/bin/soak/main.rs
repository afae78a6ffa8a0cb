//! `soak MINUTES`: mixed traffic through one daemon, while all around it changes.
//!
//! It fails if anything denied reaches the far side, if anything allowed fails outside a restart,
//! or if anything that the daemon holds keeps growing.

mod census;
mod churn;
mod denied;
mod internet;
mod journal;
mod operator;
mod traffic;

use std::process::ExitCode;
use std::thread;
use std::time::Duration;

use lab::{Lab, Probe};

use crate::internet::Internet;
use crate::journal::Journal;
use crate::operator::Operator;

fn main() -> ExitCode {
    let minutes = std::env::args().nth(1).and_then(|word| word.parse::<f64>().ok());
    let Some(minutes) = minutes.filter(|minutes| (1.0..=1440.0).contains(minutes)) else {
        eprintln!("usage: cargo xtask soak [--minutes N], with N from 1 to 1440");
        return ExitCode::FAILURE;
    };
    let lab = Lab::new();
    let (internet, daemon) = (Internet::new(&lab), lab.daemon(""));

    daemon.attach("service", &[]);
    operator::write_policy(&lab, false);
    daemon.root("reload").succeeds();
    let events = daemon.sandboxes()[0]["events"].as_str().expect("a path").to_owned();
    let bundle = events.replace("events.jsonl", "ca-bundle.pem");
    let service = Probe::start(lab.workload("service", "probe").env("CURL_CA_BUNDLE", bundle));
    let night = lab.sandbox(format!("--name night --policy {}", operator::POLICY));
    let residents = [("run", &*night), ("attach", &service)];

    let journal = Journal::new(Duration::from_secs_f64(minutes * 60.0));
    let (lab, journal, internet) = (&lab, &journal, &internet);
    let mut operator = Operator { lab, daemon, residents, journal };
    let counts = thread::scope(|scope| {
        for (name, probe) in residents {
            scope.spawn(move || traffic::drive(journal, name, probe));
        }
        scope.spawn(|| churn::drive(journal, lab));
        scope.spawn(|| internet.drive(journal));
        operator.drive()
    });

    let mut faults = journal.judge();
    faults.extend(internet.judge());
    faults.extend(census::judge(&counts));
    if faults.is_empty() {
        println!("Passed: nothing leaked, nothing allowed failed outside a restart, nothing grew.");
        return ExitCode::SUCCESS;
    }
    println!("FAILED:");
    faults.iter().for_each(|fault| println!("  {fault}"));
    let log = lab.read(lab::DAEMON_LOG);
    let complaints = log.lines().filter(|line| !line.starts_with(" INFO"));
    complaints.take(20).for_each(|line| println!("  the daemon said: {line}"));
    ExitCode::FAILURE
}
