//! One side of the lab: a set of namespaces and a cgroup, and the ways into them.
#![allow(unsafe_code)]

use std::ffi::{CString, OsStr};
use std::fs::{self, File};
use std::io;
use std::os::fd::AsFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::CommandExt;
use std::panic::resume_unwind;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::Arc;
use std::thread;

use rustix::process::{Gid, Uid};
use rustix::thread::{LinkNameSpaceType, UnshareFlags, move_into_link_name_space, unshare_unsafe};

use crate::{Caller, Cmd};

/// The client or the internet. The two share their files and nothing else.
pub struct Machine {
    holder: Child,
    cgroup: PathBuf,
    entrance: Entrance,
}

#[derive(Clone)]
pub(crate) struct Entrance {
    namespaces: Arc<[File]>,
    procs: Arc<File>,
}

impl Machine {
    /// Makes the namespaces, with the mounts of `files` if given.
    pub(crate) fn new(cgroup: PathBuf, files: Option<&Machine>) -> Self {
        let mut flags = UnshareFlags::NEWNET | UnshareFlags::NEWCGROUP;
        flags |= UnshareFlags::NEWUTS | UnshareFlags::NEWIPC;
        flags.set(UnshareFlags::NEWNS, files.is_none());
        Self::unshared(cgroup, flags, files)
    }

    /// The machine that the test runs on. Its commands start in `cgroup`.
    pub(crate) fn this(cgroup: PathBuf) -> Self {
        let mut machine = Self::unshared(cgroup, UnshareFlags::empty(), None);
        machine.cgroup = "/sys/fs/cgroup".into();
        machine
    }

    fn unshared(cgroup: PathBuf, flags: UnshareFlags, files: Option<&Machine>) -> Self {
        let procs = open_procs(&cgroup);
        let mut holder = Command::new("cat");
        holder.stdin(Stdio::piped()).stdout(Stdio::null());
        holder.stderr(Stdio::null()).process_group(0);
        let own_procs = procs.clone();
        // SAFETY: the closure only makes system calls, and does not unshare the descriptor table.
        unsafe {
            holder.pre_exec(move || {
                rustix::io::write(&own_procs, b"0")?;
                Ok(unshare_unsafe(flags)?)
            });
        }
        let holder = holder.spawn().expect("make the lab's namespaces");

        let open = |pid: u32, kind: &str| {
            File::open(format!("/proc/{pid}/ns/{kind}")).expect("open a namespace")
        };
        let own = ["net", "cgroup", "uts", "ipc"].map(|kind| open(holder.id(), kind));
        let mounts = open(files.map_or(holder.id(), Machine::pid), "mnt");
        let namespaces = own.into_iter().chain([mounts]).collect();
        Self { holder, cgroup, entrance: Entrance { namespaces, procs } }
    }

    /// Runs `work` as root, on a thread that has this machine's network and files.
    ///
    /// Sockets that it opens stay on this machine, and threads that it starts do too.
    pub fn enter<T: Send>(&self, work: impl FnOnce() -> T + Send) -> T {
        thread::scope(|scope| {
            let thread = scope.spawn(|| {
                // SAFETY: only the root and working directory are unshared, not the descriptors.
                unsafe { unshare_unsafe(UnshareFlags::FS) }.expect("unshare the root directory");
                self.entrance.join().expect("enter the lab");
                work()
            });
            thread.join().unwrap_or_else(|panic| resume_unwind(panic))
        })
    }

    /// A command that runs here, as root.
    pub fn command(&self, program: impl AsRef<OsStr>) -> Cmd {
        Cmd::new(self.entrance.clone(), program.as_ref())
    }

    pub fn sh(&self, script: impl AsRef<str>) -> Cmd {
        self.command("sh").args(["-c", script.as_ref()])
    }

    /// Loads nftables rules.
    #[track_caller]
    pub fn nft(&self, rules: &str) {
        self.command("nft").args(["-f", "-"]).input(rules).succeeds();
    }

    /// Sets a network sysctl, such as `ipv4/tcp_fastopen`.
    pub fn sysctl(&self, name: &str, value: &str) {
        self.enter(|| fs::write(format!("/proc/sys/net/{name}"), value))
            .unwrap_or_else(|error| panic!("set {name}: {error}"));
    }

    /// The machine's root cgroup, as the test sees it. On the client it is `/sys/fs/cgroup`.
    pub fn cgroup(&self) -> &Path {
        &self.cgroup
    }

    /// Every process on the machine, sandboxes included, but for the one that holds it open.
    pub fn processes(&self) -> Vec<u32> {
        let mut found = Vec::new();
        let mut cgroups = vec![self.cgroup.clone()];
        while let Some(cgroup) = cgroups.pop() {
            // A sandbox's cgroup may go at any moment.
            let procs = fs::read_to_string(cgroup.join("cgroup.procs")).unwrap_or_default();
            found.extend(procs.lines().map(|pid| pid.parse::<u32>().expect("a pid")));
            let entries = fs::read_dir(cgroup).into_iter().flatten().flatten();
            cgroups.extend(entries.map(|entry| entry.path()).filter(|path| path.is_dir()));
        }
        found.retain(|&pid| pid != self.pid());
        found
    }

    pub(crate) fn pid(&self) -> u32 {
        self.holder.id()
    }
}

impl Drop for Machine {
    fn drop(&mut self) {
        let _ = self.holder.kill();
        let _ = self.holder.wait();
    }
}

impl Entrance {
    fn join(&self) -> io::Result<()> {
        for namespace in self.namespaces.iter() {
            move_into_link_name_space(namespace.as_fd(), None)?;
        }
        Ok(())
    }

    pub fn use_cgroup(&mut self, cgroup: &Path) {
        self.procs = open_procs(cgroup);
    }

    /// Has `command` start inside, in a session of its own so that it has no terminal.
    pub fn admit(self, command: &mut Command, caller: Caller, directory: &Path) {
        let directory = CString::new(directory.as_os_str().as_bytes()).expect("a path has no NUL");
        let (uid, gid) = (Uid::from_raw(caller.id()), Gid::from_raw(caller.id()));
        // SAFETY: the closure only makes system calls.
        unsafe {
            command.pre_exec(move || {
                // The network first: a daemon follows an attached cgroup to that of its processes.
                let network = Some(LinkNameSpaceType::Network);
                (self.namespaces.iter())
                    .find(|namespace| move_into_link_name_space(namespace.as_fd(), network).is_ok())
                    .ok_or(io::ErrorKind::NotFound)?;
                rustix::io::write(&self.procs, b"0")?;
                self.join()?;
                rustix::process::setsid()?;
                rustix::process::umask(0o022.into());
                rustix::thread::set_thread_groups(&[gid])?;
                rustix::thread::set_thread_res_gid(gid, gid, gid)?;
                rustix::thread::set_thread_res_uid(uid, uid, uid)?;
                Ok(rustix::process::chdir(directory.as_c_str())?)
            });
        }
    }
}

fn open_procs(cgroup: &Path) -> Arc<File> {
    let procs = File::options().write(true).open(cgroup.join("cgroup.procs"));
    Arc::new(procs.expect("open cgroup.procs"))
}
