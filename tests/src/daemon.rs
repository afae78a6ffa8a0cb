//! `egresswall daemon` on the client, with no systemd.

use std::fs;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;

use serde_json::Value;

use crate::{Cmd, Lab, Output, Probe, Process, Signal};

pub const DAEMON_LOG: &str = "/tmp/daemon.log";
/// Runs a command with `NET_ADMIN`, and those of Docker's default capabilities that touch files.
pub const AS_IN_A_CONTAINER: &str =
    "setpriv --bounding-set -all,+net_admin,+chown,+dac_override,+fowner";
const CONFIG: &str = "/etc/egresswall/daemon.toml";

pub struct Daemon<'a> {
    lab: &'a Lab,
    process: Option<Process>,
    environment: Vec<(String, String)>,
    /// What its command line starts with.
    wrapper: &'static str,
}

impl Lab {
    /// Starts the daemon with this configuration. Its event logs go to `/srv/log`.
    #[track_caller]
    pub fn daemon(&self, config: &str) -> Daemon<'_> {
        self.daemon_under("", config)
    }

    /// Starts it with no more capabilities than a dev container has.
    #[track_caller]
    pub fn daemon_without_bpf(&self) -> Daemon<'_> {
        self.daemon_under(AS_IN_A_CONTAINER, "")
    }

    #[track_caller]
    fn daemon_under(&self, wrapper: &'static str, config: &str) -> Daemon<'_> {
        let mut daemon = Daemon { lab: self, process: None, environment: Vec::new(), wrapper };
        daemon.configure(config);
        daemon.start();
        daemon
    }

    /// Makes a cgroup that is `/sys/fs/cgroup/NAME` on the client.
    pub fn cgroup(&self, name: &str) -> PathBuf {
        let path = self.client.cgroup().join(name);
        fs::create_dir_all(&path).expect("make a cgroup");
        path
    }

    /// A command in such a cgroup, as a user who can gain no privilege.
    pub fn workload(&self, cgroup: &str, program: &str) -> Cmd {
        let command = self.client.command("setpriv").cgroup(&self.cgroup(cgroup));
        command.words("--reuid 1000 --regid 1000 --clear-groups --no-new-privs").arg(program)
    }

    pub fn workload_probe(&self, cgroup: &str) -> Probe {
        Probe::start(self.workload(cgroup, "probe"))
    }
}

impl Daemon<'_> {
    pub fn configure(&self, config: &str) {
        self.lab.write(CONFIG, format!("log_directory = \"/srv/log\"\n{config}"));
    }

    /// Sets a variable from its next start on.
    pub fn env(&mut self, name: &str, value: &str) {
        self.environment.push((name.to_owned(), value.to_owned()));
    }

    /// Starts it, and waits until it answers.
    #[track_caller]
    pub fn start(&mut self) {
        let mut command =
            self.lab.client.sh(format!("exec {} egresswall daemon 2>> {DAEMON_LOG}", self.wrapper));
        for (name, value) in &self.environment {
            command = command.env(name, value);
        }
        let mut process = command.spawn();
        crate::wait_until("the daemon listens", || {
            assert!(process.is_running(), "the daemon ended: {}", self.lab.read(DAEMON_LOG));
            // One that is dying may still take a connection, so only an answer will do.
            self.lab.client.enter(|| UnixStream::connect("/run/egresswall/control.sock")).is_ok()
                && !self.root("status --json").output().stdout.is_empty()
        });
        self.process = Some(process);
    }

    /// Sends a signal that ends it, and waits.
    pub fn stop(&mut self, signal: Signal) -> Output {
        let process = self.process.take().expect("a running daemon");
        process.signal(signal);
        process.wait()
    }

    pub fn process(&self) -> &Process {
        self.process.as_ref().expect("a running daemon")
    }

    /// `egresswall`, as root.
    pub fn root(&self, arguments: impl AsRef<str>) -> Cmd {
        self.lab.client.command("egresswall").words(arguments)
    }

    /// Writes `/etc/egresswall/NAME.toml`, which allows these rules, and attaches the cgroup of that name.
    #[track_caller]
    pub fn attach(&self, name: &str, allow: &[&str]) {
        self.lab.cgroup(name);
        self.allow(name, allow);
        self.root(format!(
            "attach --policy /etc/egresswall/{name}.toml --cgroup /sys/fs/cgroup/{name}"
        ))
        .succeeds();
    }

    /// The same for the client's whole network namespace, with `namespace` as the name.
    #[track_caller]
    pub fn attach_namespace(&self, allow: &[&str]) {
        self.allow("namespace", allow);
        self.root("attach --policy /etc/egresswall/namespace.toml --this-namespace").succeeds();
    }

    pub fn allow(&self, name: &str, allow: &[&str]) {
        self.lab.write(
            format!("/etc/egresswall/{name}.toml"),
            format!("[network]\nallow = {allow:?}\n"),
        );
    }

    /// What `status --json` tells root of each sandbox.
    #[track_caller]
    pub fn sandboxes(&self) -> Vec<Value> {
        let output = self.root("status --json").output();
        let status: Value =
            serde_json::from_str(&output.stdout).unwrap_or_else(|_| panic!("{output}"));
        status["sandboxes"].as_array().expect("a list").clone()
    }

    /// Its resident memory, in bytes.
    pub fn memory(&self) -> u64 {
        crate::kilobytes(self.process().pid(), "Rss") * 1024
    }
}
