//! The commands that read events, on 20,000 hosts over eight hours.

use crate::compare::{Comparison, Target};
use crate::rig::{self, numbers, time};

/// The smaller is about as many as a sandbox's own log keeps, in its two files of 8 MiB.
const SIZES: [(&str, u64); 2] = [("1,000,000 events", 1_000_000), ("50,000 events", 50_000)];
const HOSTS: u64 = 20_000;

fn events(count: u64) -> String {
    let lines = (0..count).map(|number| {
        let second = number * 8 * 3600 / count;
        let time = format!("{:02}:{:02}:{:02}", second / 3600, second / 60 % 60, second % 60);
        let host = format!("h{}.example.com", number * 7919 % HOSTS);
        format!(
            r#"{{"v":1,"time":"2027-01-02T{time}.678Z","sandbox":"night","verdict":"would_deny","reason":"name_not_allowed","protocol":"dns","host":"{host}","pid":4242,"process":"node","count":1,"message":"{host} is not in this sandbox's allowlist.","fix":"egresswall request {host} --reason '…'"}}"#
        ) + "\n"
    });
    lines.collect()
}

pub fn row() {
    let lab = rig::lab();
    let probe = lab.probe();
    for (_, count) in SIZES {
        lab.write(format!("{count}.jsonl"), events(count));
    }
    let listed = "EGRESSWALL_EVENTS=50000.jsonl egresswall denials | grep -c allowlist";
    assert_eq!(numbers(&probe, listed), [HOSTS as f64]);

    for (title, command) in [
        ("`denials`", "env EGRESSWALL_EVENTS=FILE egresswall denials"),
        ("`report`", "egresswall report FILE"),
        ("`report --html`", "egresswall report --html page.html FILE"),
        ("`learn`", "egresswall learn FILE"),
    ] {
        Comparison::across(title, "ms", &SIZES, Target::None, |count| {
            time(&probe, 1, &command.replace("FILE", &format!("{count}.jsonl")))
        })
        .run(3);
    }
}
