//! What the engine needs to find on this host.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;
use std::{fs, io};

use anyhow::{Context, Result, ensure};
use nix::mount::{MsFlags, mount};
use nix::sys::statfs::{BPF_FS_MAGIC, CGROUP2_SUPER_MAGIC, FsType, statfs};

use super::HostMount;

pub const BPFFS: &str = "/sys/fs/bpf";

fn is_a(path: &Path, filesystem: FsType) -> bool {
    statfs(path).is_ok_and(|found| found.filesystem_type() == filesystem)
}

/// Where cgroup v2 is mounted. A hybrid host has it beside the old hierarchies.
pub struct Cgroups {
    pub root: PathBuf,
    /// What /proc calls the cgroup that is mounted there.
    top: PathBuf,
}

impl Cgroups {
    /// The directory of a cgroup as /proc or systemd names it, if it is in the mounted tree.
    pub fn directory(&self, cgroup: &[u8]) -> Option<PathBuf> {
        let inside = Path::new(OsStr::from_bytes(cgroup)).strip_prefix(&self.top).ok()?;
        (!inside.starts_with("..")).then(|| self.root.join(inside).components().collect())
    }
}

pub fn cgroups() -> Result<&'static Cgroups> {
    static FOUND: OnceLock<Cgroups> = OnceLock::new();
    if let Some(found) = FOUND.get() {
        return Ok(found);
    }
    let found = (HostMount::all()?.into_iter())
        .filter(|mount| mount.kind == "cgroup2")
        .map(|mount| Cgroups { root: mount.at, top: mount.root })
        // Of two mounts in one place, the later hides the earlier.
        .filter(|found| is_a(&found.root, CGROUP2_SUPER_MAGIC))
        .reduce(|first, later| if later.root == first.root { later } else { first })
        .context("cgroup v2 is not mounted. Mount it with `mount -t cgroup2 none /sys/fs/cgroup`, or anywhere else")?;
    let root = found.root.display();
    ensure!(
        !found.top.starts_with("/.."),
        "{root} shows cgroups outside this cgroup namespace. Use the host's namespace"
    );
    // Whoever owns an ancestor can move a process out of the sandbox.
    ensure!(
        fs::metadata(&found.root)?.uid() == 0,
        "the cgroup {root} does not belong to root. Mount the host's own tree"
    );
    Ok(FOUND.get_or_init(|| found))
}

/// Mounts bpffs at its usual place, unless it is there.
pub fn mount_bpffs() -> Result<()> {
    // Two engines may start at once, and a second mount would hide the first one's pins.
    let parent = fs::File::open("/sys/fs").context("/sys is not mounted")?;
    if is_a(Path::new(BPFFS), BPF_FS_MAGIC) {
        return Ok(());
    }
    parent.lock()?;
    if !is_a(Path::new(BPFFS), BPF_FS_MAGIC) {
        let flags = MsFlags::MS_NOSUID | MsFlags::MS_NODEV | MsFlags::MS_NOEXEC;
        mount(Some("bpf"), BPFFS, Some("bpf"), flags, Some("mode=0700")).with_context(|| {
            format!("bpffs is not mounted. Mount it with `mount -t bpf bpf {BPFFS}`")
        })?;
    }
    Ok(())
}

/// Whether the BPF security module is on. Without it, its programs attach and never run.
pub fn has_bpf_lsm() -> bool {
    use rustix::mount::{
        FsMountFlags, FsOpenFlags, MountAttrFlags, fsconfig_create, fsmount, fsopen,
    };
    // A mount of our own, since securityfs need not be mounted anywhere.
    let list = || -> io::Result<String> {
        let context = fsopen("securityfs", FsOpenFlags::FSOPEN_CLOEXEC)?;
        fsconfig_create(&context)?;
        let root = fsmount(&context, FsMountFlags::FSMOUNT_CLOEXEC, MountAttrFlags::empty())?;
        let flags = rustix::fs::OFlags::RDONLY | rustix::fs::OFlags::CLOEXEC;
        io::read_to_string(fs::File::from(rustix::fs::openat(
            root,
            "lsm",
            flags,
            rustix::fs::Mode::empty(),
        )?))
    };
    // Only root can mount, and anyone can read the usual place.
    fs::read_to_string("/sys/kernel/security/lsm")
        .or_else(|_| list())
        .is_ok_and(|modules| modules.trim().split(',').any(|module| module == "bpf"))
}
