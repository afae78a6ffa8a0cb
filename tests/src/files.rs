//! The lab's private view of the filesystem, and its accounts.

use std::env;
use std::ffi::CStr;
use std::fs::{self, File, Permissions};
use std::io;
use std::os::unix::fs::{PermissionsExt, chown};
use std::path::{Path, PathBuf};

use rustix::fs::CWD;
use rustix::mount::{
    MountFlags, MountPropagationFlags, MoveMountFlags, OpenTreeFlags, UnmountFlags, mount,
    mount_change, mount_remount, move_mount, open_tree, unmount,
};

use crate::{Machine, RESOLVER};

/// First on `PATH`. It holds `egresswall` and `probe`.
pub const BIN: &str = "/srv/bin";
/// The system's trust store, which holds only the lab's CA once a web server runs.
pub const CA: &str = "/etc/ssl/certs/ca-certificates.crt";
pub(crate) const PATH: &str =
    "/srv/bin:/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

/// Who types the commands.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Caller {
    Root,
    /// `dev`, an ordinary user with passwordless sudo.
    User,
}

impl Caller {
    pub const BOTH: [Self; 2] = [Self::Root, Self::User];

    pub fn name(self) -> &'static str {
        match self {
            Self::Root => "root",
            Self::User => "dev",
        }
    }

    /// Both the user id and the group id.
    pub fn id(self) -> u32 {
        match self {
            Self::Root => 0,
            Self::User => 1000,
        }
    }

    pub fn home(self) -> &'static Path {
        Path::new(match self {
            Self::Root => "/root",
            Self::User => "/home/dev",
        })
    }

    pub fn project(self) -> PathBuf {
        self.home().join("project")
    }
}

const SCRATCH: [(&str, &CStr); 7] = [
    ("/srv", c"mode=755"),
    ("/run", c"mode=755"),
    ("/home", c"mode=755"),
    ("/root", c"mode=700"),
    ("/tmp", c"mode=1777"),
    ("/var/tmp", c"mode=1777"),
    ("/dev/shm", c"mode=1777"),
];

const PASSWD: &str = "\
root:x:0:0::/root:/bin/bash
sshd:x:100:65534::/run/sshd:/usr/sbin/nologin
dev:x:1000:1000::/home/dev:/bin/bash
git:x:1001:1001::/srv/git:/bin/sh
nobody:x:65534:65534::/nonexistent:/usr/sbin/nologin
";
const GROUP: &str = "root:x:0:\ntty:x:5:\ndev:x:1000:\ngit:x:1001:\nnogroup:x:65534:\n";
const SHADOW: &str = "root:*:1::::::\ndev:*:1::::::\ngit:*:1::::::\n";
const NSSWITCH: &str = "passwd: files\ngroup: files\nshadow: files\nhosts: files dns\n";
const HOSTS: &str = "127.0.0.1 localhost\n::1 localhost\n127.0.1.1 client\n";

/// Replaces everything that a test could write to, or learn the real machine's settings from.
pub(crate) fn furnish(client: &Machine) {
    client.enter(|| mount_all().and_then(|()| write_all())).expect("set up the lab's files");
    for program in ["egresswall", "probe"] {
        share(client, &built(program), &Path::new(BIN).join(program));
    }
}

fn mount_all() -> io::Result<()> {
    let none = MountFlags::empty();
    mount_change("/", MountPropagationFlags::PRIVATE | MountPropagationFlags::REC)?;
    for (path, options) in SCRATCH {
        mount("tmpfs", path, "tmpfs", none, options)?;
    }
    fs::create_dir_all("/srv/.etc/upper")?;
    fs::create_dir_all("/srv/.etc/work")?;
    let layers = c"lowerdir=/etc,upperdir=/srv/.etc/upper,workdir=/srv/.etc/work";
    mount("overlay", "/etc", "overlay", none, layers)?;

    // Mounted from inside the cgroup namespace, the tree shows only cgroups that the test made.
    for (path, kind) in [("/sys/fs/cgroup", "cgroup2"), ("/sys/fs/bpf", "bpf")] {
        while unmount(path, UnmountFlags::DETACH).is_ok() {}
        mount(kind, path, kind, none, None)?;
    }
    Ok(())
}

fn write_all() -> io::Result<()> {
    rustix::process::umask(0o022.into());
    fs::write("/proc/sys/kernel/hostname", "client")?;
    let resolv = format!("nameserver {}\n", RESOLVER.v4());
    let sudoers = format!(
        "Defaults env_reset, !fqdn, !syslog, !pam_session, secure_path=\"{PATH}\"\n\
         root ALL=(ALL:ALL) ALL\ndev ALL=(ALL:ALL) NOPASSWD: ALL\n"
    );
    for (name, mode, text) in [
        ("passwd", 0o644, PASSWD),
        ("group", 0o644, GROUP),
        ("shadow", 0o600, SHADOW),
        ("sudoers", 0o440, &sudoers),
        ("nsswitch.conf", 0o644, NSSWITCH),
        ("hosts", 0o644, HOSTS),
        ("resolv.conf", 0o644, &resolv),
        ("gitconfig", 0o644, ""),
    ] {
        // Removed first, since it may be a link to somewhere else.
        let path = Path::new("/etc").join(name);
        let _ = fs::remove_file(&path);
        fs::write(&path, text)?;
        fs::set_permissions(&path, Permissions::from_mode(mode))?;
    }
    fs::create_dir(BIN)?;
    for caller in Caller::BOTH {
        create_dirs(&caller.project(), caller)?;
    }
    Ok(())
}

/// Makes a directory and its missing parents, all owned by `owner`.
pub(crate) fn create_dirs(path: &Path, owner: Caller) -> io::Result<()> {
    let missing: Vec<_> = path.ancestors().take_while(|path| !path.exists()).collect();
    for directory in missing.into_iter().rev() {
        fs::create_dir(directory)?;
        chown(directory, Some(owner.id()), Some(owner.id()))?;
    }
    Ok(())
}

/// Shows a file or directory of the real machine inside the lab, read-only.
pub(crate) fn share(client: &Machine, outside: &Path, inside: &Path) {
    let attach = || -> io::Result<()> {
        let flags = OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::OPEN_TREE_CLOEXEC;
        let tree = open_tree(CWD, outside, flags)?;
        let is_directory = outside.is_dir();
        client.enter(|| {
            if is_directory {
                fs::create_dir_all(inside)?;
            } else {
                File::create(inside)?;
            }
            move_mount(&tree, "", CWD, inside, MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH)?;
            mount_change(inside, MountPropagationFlags::PRIVATE)?;
            Ok(mount_remount(inside, MountFlags::BIND | MountFlags::RDONLY, "")?)
        })
    };
    attach().unwrap_or_else(|error| panic!("share {}: {error}", outside.display()));
}

/// Finds a program that cargo built beside the running one. A test's is in `build/lab/HASH/out`.
fn built(program: &str) -> PathBuf {
    let running = env::current_exe().expect("find the running program");
    let mut candidates = running.ancestors().skip(1).take(5).map(|path| path.join(program));
    let found = candidates.find(|path| path.is_file());
    found.unwrap_or_else(|| panic!("{program} is not built; run `cargo build` first"))
}
