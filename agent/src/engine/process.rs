//! A process, held by a pidfd so that what is read of it cannot be another's.

use std::fs;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::OFlags;
use rustix::process::{Pid, PidfdFlags, pidfd_open};

use super::{host, surroundings};

pub struct Process {
    handle: OwnedFd,
    status: String,
    pub pid: u32,
    pub parent: u32,
    /// Real, effective and saved.
    pub uids: [u32; 3],
}

impl Process {
    pub fn open(pid: u32) -> Result<Self> {
        let handle = Pid::from_raw(pid.try_into()?).map(|pid| pidfd_open(pid, PidfdFlags::empty()));
        Self::of_handle(
            handle.and_then(Result::ok).with_context(|| format!("there is no process {pid}"))?,
        )
    }

    pub fn of_handle(handle: OwnedFd) -> Result<Self> {
        let info = fs::read_to_string(format!("/proc/self/fdinfo/{}", handle.as_raw_fd()))?;
        let pid = numbers(&info, "Pid:").next().context("the process has ended")?;
        let status = fs::read(format!("/proc/{pid}/status")).context("the process has ended")?;
        let status = String::from_utf8_lossy_owned(status);
        let ids = numbers(&status, "PPid:").chain(numbers(&status, "Uid:")).collect::<Vec<_>>();
        let [parent, real, effective, saved, _] = ids[..] else {
            anyhow::bail!("cannot read the status of process {pid}");
        };
        let process = Self { handle, status, pid, parent, uids: [real, effective, saved] };
        process.check_alive().map(|()| process)
    }

    /// Something under its directory in /proc.
    pub fn path(&self, name: &str) -> PathBuf {
        format!("/proc/{}/{name}", self.pid).into()
    }

    /// A field of its status file.
    pub fn field(&self, key: &str) -> &str {
        field(&self.status, key)
    }

    pub fn groups(&self) -> Vec<u32> {
        numbers(&self.status, "Gid:").chain(numbers(&self.status, "Groups:")).collect()
    }

    /// The directory of its cgroup, unless that is outside the tree that is mounted here.
    pub fn cgroup(&self) -> Result<Option<PathBuf>> {
        let cgroups = fs::read(self.path("cgroup"))?;
        self.check_alive()?;
        let unified =
            cgroups.split(|&byte| byte == b'\n').find_map(|line| line.strip_prefix(b"0::"));
        Ok(host::cgroups()?.directory(unified.context("the process is in no cgroup v2")?))
    }

    /// The inode that names one of its namespaces.
    pub fn namespace(&self, kind: &str) -> Result<u64> {
        let namespace = fs::metadata(self.path("ns").join(kind));
        let remedy = || {
            format!("cannot see the namespaces of process {}. That takes CAP_SYS_PTRACE", self.pid)
        };
        Ok(namespace.with_context(remedy)?.ino())
    }

    pub fn is_in_our_user_namespace(&self) -> bool {
        let ours = fs::metadata("/proc/self/ns/user");
        self.namespace("user").is_ok_and(|its| ours.is_ok_and(|ours| ours.ino() == its))
    }

    /// What it finds at a path, opened only to be looked at.
    pub fn find(&self, path: &str) -> Option<fs::File> {
        surroundings::open_under(&fs::File::open(self.path("root")).ok()?, path, OFlags::PATH).ok()
    }

    pub(super) fn move_into(&self, cgroup: &Path) -> Result<()> {
        self.check_alive()?;
        fs::write(cgroup.join("cgroup.procs"), self.pid.to_string()).with_context(|| {
            format!("cannot move the command into the cgroup {}", cgroup.display())
        })
    }

    /// While it lives, its id is its own.
    pub fn check_alive(&self) -> Result<()> {
        let ended =
            poll(&mut [PollFd::new(&self.handle, PollFlags::IN)], Some(&Timespec::default()))?;
        ensure!(ended == 0, "process {} has ended", self.pid);
        Ok(())
    }
}

impl AsFd for Process {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.handle.as_fd()
    }
}

fn field<'a>(text: &'a str, key: &str) -> &'a str {
    text.lines().find_map(|line| line.strip_prefix(key)).unwrap_or_default().trim()
}

fn numbers<'a>(text: &'a str, key: &str) -> impl Iterator<Item = u32> + use<'a> {
    field(text, key).split_whitespace().filter_map(|number| number.parse().ok())
}
