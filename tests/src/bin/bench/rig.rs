//! What the rows share: their lab, and the measurements that several of them take.

use std::env;

use lab::{BIN, Lab, Probe, Process, WWW};

/// The flag for a sandbox that may reach [`PLAIN`], whose port no relay stands in front of.
pub const ALLOW_PLAIN: &str = "--allow ok.example.com:8080";
pub const PLAIN: &str = "ok.example.com:8080";

/// A lab whose commands include this program.
pub fn lab() -> Lab {
    let lab = Lab::new();
    let this = env::current_exe().expect("find this program");
    lab.share(this, format!("{BIN}/bench"));
    // Without these, a run would soon measure the search for a free port.
    for machine in [&lab.client, &lab.internet] {
        machine.sysctl("ipv4/tcp_max_tw_buckets", "0");
    }
    lab
}

/// Runs a script that must succeed, and gives the numbers that it printed.
#[track_caller]
pub fn numbers(probe: &Probe, script: impl Into<String>) -> Vec<f64> {
    let (status, output) = probe.sh(script);
    assert_eq!(status, 0, "{output}");
    let number = |word: &str| word.parse().unwrap_or_else(|_| panic!("{output}"));
    output.split_whitespace().map(number).collect()
}

/// What one of the [clients](crate::clients) measures, given its name and arguments.
#[track_caller]
pub fn client(probe: &Probe, words: impl AsRef<str>) -> f64 {
    numbers(probe, format!("bench client {}", words.as_ref()))[0]
}

/// The microseconds for a new connection to [`PLAIN`] over IPv4, and a small reply.
pub fn connection(probe: &Probe) -> f64 {
    client(probe, format!("fetch -4 {PLAIN}"))
}

/// The median milliseconds of a command, which must succeed.
#[track_caller]
pub fn time(probe: &Probe, times: u32, command: &str) -> f64 {
    client(probe, format!("time {times} {command}"))
}

/// A file of zeros on the web server.
pub struct Large {
    url: String,
    size: u64,
}

impl Large {
    pub fn new(lab: &Lab, origin: &str, size: u64) -> Self {
        let create = format!("mkdir -p {WWW}/org && head -c {size} /dev/zero > {WWW}/org/large");
        lab.sh(create).succeeds();
        Self { url: format!("{origin}/org/large"), size }
    }

    /// Served from [`PLAIN`], since a cipher would hide every other cost.
    pub fn plain(lab: &Lab, size: u64) -> Self {
        Self::new(lab, &format!("http://{PLAIN}"), size)
    }

    /// Downloads it with curl, and gives the GB a second.
    pub fn speed(&self, probe: &Probe, options: &str) -> f64 {
        // Through a proxy it goes in a tunnel, encrypted or not.
        let curl = format!(
            "curl -fsS {options} --proxytunnel -o /dev/null \
             -w '%{{size_download}} %{{time_total}}' {}",
            self.url
        );
        let numbers = numbers(probe, curl);
        assert_eq!(numbers[0], self.size as f64);
        numbers[0] / numbers[1] / 1e9
    }
}

/// Starts sandboxes that each look `ok.example.com` up, and then wait. They end with their
/// standard input, and the process with them.
pub fn crowd(lab: &Lab, flags: &str, count: usize) -> Process {
    // One shell starts them all, since each entry into the lab waits for the kernel.
    let script = format!(
        "exec 3<&0; mkfifo /tmp/up; exec 4<>/tmp/up; rm /tmp/up
         for n in $(seq {count}); do
             egresswall run {flags} -- sh -c 'getent hosts ok.example.com; exec cat' <&3 >&4 3<&- 4<&- &
             [ $n -lt 8 ] || read -r _ <&4
         done
         for n in $(seq {}); do read -r _ <&4; done
         echo; wait",
        count.min(7)
    );
    let mut shell = lab.sh(script).spawn();
    shell.read_line();
    shell
}
