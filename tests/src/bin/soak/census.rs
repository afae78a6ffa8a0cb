//! Counts all that could pile up, and says whether it has.

use std::collections::BTreeSet;
use std::fs;
use std::ops::Range;
use std::time::{Duration, Instant};

use lab::{Daemon, Lab, PATIENCE, Probe, kilobytes};
use serde_json::Value;

use crate::journal::Journal;
use crate::operator::ONE_LIFE;

/// How many are taken in a soak, of which every third is printed.
pub const COUNT: usize = 40;

/// Each gauge, and how far it may rise without that being growth: a few idle connections and
/// threads come and go, as do the pins of the name that reloads allow and deny.
const GAUGES: [(&str, u64); 10] = [
    ("daemon KB", 512),
    ("run KB", 256),
    ("descriptors", 4),
    ("threads", 2),
    ("map entries", 8),
    ("programs", 0),
    ("bpffs", 0),
    ("cgroups", 0),
    ("state files", 0),
    ("processes", 0),
];

/// Hashes, tries and cgroup storage. The other maps have all their memory from the start, or keep
/// it with a socket.
const GROWING_MAPS: [&str; 3] = ["1", "11", "19"];

/// An event file gains one predecessor when it is full, and never more.
const LISTS: &str = "
bpftool cgroup tree /sys/fs/cgroup | grep -c '^ *[0-9]'
find /sys/fs/bpf | wc -l
find /sys/fs/cgroup -type d | wc -l
find /run/egresswall /srv/log ! -name '*.1.jsonl' | wc -l";

pub struct Census {
    progress: f64,
    elapsed: Duration,
    daemon: u32,
    values: Vec<u64>,
}

impl Census {
    /// To be called with no step under way, when only the two lasting sandboxes should exist.
    pub fn take(lab: &Lab, daemon: &Daemon<'_>, run: &Probe, journal: &Journal) -> Self {
        let start = Instant::now();
        let guarded = loop {
            let states: Vec<_> = daemon.sandboxes().iter().map(|it| it["state"].clone()).collect();
            let is_settled = states == ["guarded"; 2];
            if is_settled || start.elapsed() > PATIENCE / 4 {
                break is_settled.ok_or(format!("the sandboxes are {states:?}"));
            }
            std::thread::sleep(Duration::from_millis(50));
        };
        journal.record("only the two lasting sandboxes remain", None, guarded);

        let pid = daemon.process().pid();
        let entries =
            |name| fs::read_dir(format!("/proc/{pid}/{name}")).expect("list").count() as u64;
        // Not the resident set, which also grows as the program's own pages are first used.
        let mut values = [pid, run.pid()].map(|pid| kilobytes(pid, "Anonymous")).to_vec();
        values.extend([entries("fd"), entries("task"), map_entries(lab, pid)]);
        let lists = lab.client.sh(LISTS).succeeds().stdout;
        values.extend(lists.lines().map(|line| line.parse::<u64>().expect("a count")));
        values.push(lab.client.processes().len() as u64);
        assert!(!values.contains(&0), "a gauge sees nothing: {values:?}");
        Self { progress: journal.progress(), elapsed: journal.elapsed(), daemon: pid, values }
    }

    pub fn print(&self, number: usize) {
        if number == 0 {
            println!(
                "seconds  daemon's pid{}",
                String::from_iter(GAUGES.map(|(name, _)| format!("  {name}")))
            );
        }
        if number.is_multiple_of(3) {
            let cell = |((name, _), value): (&(&str, u64), _)| format!("  {value:>0$}", name.len());
            let cells: String = GAUGES.iter().zip(&self.values).map(cell).collect();
            println!("{:>7}  {:>12}{cells}", self.elapsed.as_secs(), self.daemon);
        }
    }
}

fn map_entries(lab: &Lab, pid: u32) -> u64 {
    let descriptors = fs::read_dir(format!("/proc/{pid}/fdinfo")).expect("list").flatten();
    let map_id = |info: String| {
        let field = |name| info.lines().find_map(|line| line.strip_prefix(name)).map(str::trim);
        GROWING_MAPS.contains(&field("map_type:")?).then_some(field("map_id:")?.to_owned())
    };
    let ids: BTreeSet<_> =
        descriptors.filter_map(|it| map_id(fs::read_to_string(it.path()).ok()?)).collect();
    assert!(!ids.is_empty(), "the daemon holds no maps");
    let batch: String = ids.iter().map(|id| format!("map dump id {id}\n")).collect();
    let dumps = lab.client.command("bpftool").words("-j batch file -").input(batch).succeeds();
    let dumps: Vec<Value> = serde_json::from_str(&dumps.stdout).expect("JSON from bpftool");
    dumps.iter().map(|dump| dump["output"].as_array().expect("entries").len() as u64).sum()
}

/// A gauge has grown if its lowest later value is above its highest earlier one. The earlier ones
/// are from the long-lived daemon, once that is warm. They are held against the end of its life,
/// and against the end of the soak, after more restarts.
pub fn judge(counts: &[Census]) -> Vec<String> {
    let within =
        |part: Range<f64>| Vec::from_iter(counts.iter().filter(|it| part.contains(&it.progress)));
    let earlier = within(ONE_LIFE.start + 0.1..ONE_LIFE.start + 0.2);
    let mut faults = Vec::new();
    for (when, part) in [
        ("in one daemon's life", ONE_LIFE.end - 0.1..ONE_LIFE.end),
        ("across restarts", 0.9..f64::INFINITY),
    ] {
        let later = within(part);
        for (index, (name, slack)) in GAUGES.into_iter().enumerate() {
            let high = earlier.iter().map(|census| census.values[index]).max();
            let Some((high, low)) = high.zip(later.iter().map(|census| census.values[index]).min())
            else {
                return vec![
                    "the machine was too slow for a census in each stretch; soak for longer".into(),
                ];
            };
            faults.extend(
                (low > high + slack).then(|| format!("{name} grew {when}: from {high} to {low}")),
            );
        }
    }
    faults
}
