//! Looks at what egresswall has put on the client.

use std::fs;
use std::net::SocketAddr;

use rustix::event::{PollFd, PollFlags, poll};
use rustix::process::{Pid, PidfdFlags, Signal, pidfd_open, pidfd_send_signal};
use serde_json::Value;

use crate::{Lab, Sandbox, wait_until};

const LIST: &str = "\
find /sys/fs/cgroup -mindepth 1 -type d
find /sys/fs/bpf -mindepth 1 ! -name '*.debug'
find /run -path '/run/egresswall*'
nft list tables | grep egresswall
true";

impl Lab {
    /// The client's cgroups, pins, run-time files, nftables tables and `egresswall` processes.
    pub fn traces(&self) -> Vec<String> {
        let listed = self.client.sh(LIST).succeeds().stdout;
        let processes = self.client.processes().into_iter().map(command_line);
        let processes = processes.filter(|line| line.contains("egresswall"));
        listed.lines().map(str::to_owned).chain(processes).collect()
    }

    /// Waits until there are no [traces](Self::traces).
    #[track_caller]
    pub fn wait_until_clean(&self) {
        let start = std::time::Instant::now();
        wait_until("nothing is left", || {
            let traces = self.traces();
            let is_late = !traces.is_empty() && start.elapsed() > crate::PATIENCE / 4;
            assert!(!is_late, "left behind: {traces:#?}");
            traces.is_empty()
        });
    }

    /// The processes of the private engines: each keeper, and then each engine.
    pub fn engines(&self) -> Vec<u32> {
        let mut found = self.client.processes();
        found.retain(|&pid| command_line(pid).ends_with("egresswall engine"));
        let all = found.clone();
        found.sort_by_key(|&pid| parent(pid).is_some_and(|parent| all.contains(&parent)));
        found
    }

    /// Kills one of the client's processes, and waits until it is gone.
    #[track_caller]
    pub fn kill(&self, pid: u32) {
        assert!(self.client.processes().contains(&pid), "{pid} is not ours");
        let target = Pid::from_raw(pid as i32).expect("a pid");
        let handle = pidfd_open(target, PidfdFlags::empty()).expect("open a pidfd");
        pidfd_send_signal(&handle, Signal::KILL).expect("kill a process");
        // It leaves its cgroup's list before it has closed its sockets.
        wait_until("the process is gone", || {
            poll(&mut [PollFd::new(&handle, PollFlags::IN)], Some(&Default::default())) == Ok(1)
                && !self.client.processes().contains(&pid)
        });
    }

    /// Where the client listens, by `tcp` or `udp`.
    pub fn listeners(&self, protocol: &str) -> Vec<SocketAddr> {
        let ss = self.client.command("ss").words("-Hln");
        let table = ss.arg(format!("--{protocol}")).succeeds().stdout;
        let local = |line: &str| line.split_whitespace().nth(3)?.parse().ok();
        table.lines().filter_map(local).collect()
    }
}

impl Sandbox<'_> {
    /// Ends every pin in the kernel, as time would. The engine is not told.
    pub fn lapse_pins(&self) {
        self.age_pins(u64::MAX);
    }

    /// Brings the end of every pin in the kernel this much nearer. The engine is not told.
    pub fn age_pins(&self, seconds: u64) {
        let bpftool = |arguments: String| -> Value {
            let command = self.lab.client.command("bpftool").arg("-j");
            let printed = command.words(arguments).succeeds().stdout;
            printed.parse().expect("JSON from bpftool")
        };
        let list = |value: &Value| value.as_array().expect("a list").clone();
        let bytes = |value: &Value| -> Vec<u8> {
            let byte = |hex: &Value| u8::from_str_radix(hex.as_str()?.get(2..)?, 16).ok();
            let bytes: Option<_> = list(value).iter().map(byte).collect();
            bytes.expect("bytes in hexadecimal")
        };
        let words = |bytes: &[u8]| String::from_iter(bytes.iter().map(|byte| format!("{byte} ")));

        let cgroup = self.cgroup().strip_prefix(self.lab.client.cgroup());
        let cgroup = cgroup.expect("a cgroup of the client").display();
        let programs = list(&bpftool(format!("cgroup show /sys/fs/cgroup/{cgroup}")));
        let egress = programs.iter().find(|program| program["name"] == "egress");
        let egress = &egress.expect("the egress program is attached")["id"];
        let mut aged = 0;
        for map in list(&bpftool(format!("prog show id {egress}"))["map_ids"]) {
            let name = &bpftool(format!("map show id {map}"))["name"];
            if name != "PINS" && name != "NAMES" {
                continue;
            }
            for pin in list(&bpftool(format!("map dump id {map}"))) {
                let (key, mut value) = (words(&bytes(&pin["key"])), bytes(&pin["value"]));
                let expiry = value.first_chunk_mut().expect("a pin starts with its expiry");
                let nanoseconds = seconds.saturating_mul(1_000_000_000);
                *expiry = u64::from_ne_bytes(*expiry).saturating_sub(nanoseconds).to_ne_bytes();
                bpftool(format!("map update id {map} key {key} value {}", words(&value)));
                aged += 1;
            }
        }
        assert!(aged > 0, "the sandbox has no pins");
    }
}

/// A field of a process's `smaps_rollup`, such as `Rss`.
pub fn kilobytes(pid: u32, field: &str) -> u64 {
    let rollup = fs::read_to_string(format!("/proc/{pid}/smaps_rollup")).expect("read its memory");
    let line = rollup.lines().find_map(|line| line.strip_prefix(field)?.strip_prefix(':'));
    line.expect("the field").trim().trim_end_matches(" kB").parse().expect("a number")
}

fn command_line(pid: u32) -> String {
    let line = fs::read_to_string(format!("/proc/{pid}/cmdline")).unwrap_or_default();
    line.trim_end_matches('\0').replace('\0', " ")
}

fn parent(pid: u32) -> Option<u32> {
    let status = fs::read_to_string(format!("/proc/{pid}/status")).ok()?;
    let line = status.lines().find_map(|line| line.strip_prefix("PPid:"))?;
    line.trim().parse().ok()
}
