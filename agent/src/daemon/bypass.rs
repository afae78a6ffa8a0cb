//! Finds the means by which an attached workload could get round the filter.

use std::collections::BTreeSet;
use std::fs::{self, Metadata};
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use rustix::fs::{StatVfsMountFlags, fstatvfs};

use super::vetting::changeable_by;
use crate::engine::{Cgroup, HostMount, IPVS_REMEDY, Process, cgroups, has_ipvs_services};
use crate::policy::{HANDOVERS, printable_path};

/// Each with its bit.
pub const CAPABILITIES: [(&str, u32); 7] = [
    ("NET_ADMIN", 12),
    ("NET_RAW", 13),
    ("SYS_MODULE", 16),
    ("SYS_RAWIO", 17),
    ("SYS_PTRACE", 19),
    ("SYS_ADMIN", 21),
    ("BPF", 39),
];
/// Those that get past a file's owner or mode.
pub const AS_ROOT: [(&str, u32); 5] =
    [("CHOWN", 0), ("DAC_OVERRIDE", 1), ("FOWNER", 3), ("SETGID", 6), ("SETUID", 7)];
/// A mount goes when what it covers is removed, as a socket or a service's own directory is at each
/// restart. These stay.
pub const LASTING: [&str; 9] = [
    "/run",
    "/run/dbus",
    "/run/systemd",
    "/run/systemd/resolve",
    "/run/user",
    "/var/lib",
    "/var/lib/incus",
    "/var/snap",
    "/var/snap/lxd",
];
const RESOLVED: &str = "/run/systemd/resolve/io.systemd.Resolve";
const BUS: &str = "/run/dbus/system_bus_socket";
/// Services that would look up a name for the workload, and other paths of those in [`HANDOVERS`].
const MORE_SOCKETS: [&str; 4] = [
    RESOLVED,
    "/run/nscd/socket",
    "/var/run/docker.sock",
    "/run/docker/containerd/containerd.sock",
];
/// Anyone can connect to these, and only root can have something started.
const FOR_ROOT: [&str; 3] = [BUS, "/run/snapd.socket", "/run/systemd/io.systemd.Manager"];
const USERS: &str = "/run/user";

/// The sockets of the system, and of each of these users.
fn sockets_of(users: &[PathBuf]) -> Vec<PathBuf> {
    let usual = HANDOVERS.iter().map(|(_, path)| *path).filter(|path| !path.contains('*'));
    let paths = |path: &str| match path.strip_prefix("/run/user/0/") {
        Some(name) => users.iter().map(|user| user.join(name)).collect(),
        None => vec![path.into()],
    };
    usual.chain(MORE_SOCKETS).flat_map(paths).collect()
}

/// The sockets of the system and of one user, or of every user.
fn sockets(user: Option<u32>) -> Vec<PathBuf> {
    sockets_of(&match user {
        Some(uid) => vec![Path::new(USERS).join(uid.to_string())],
        None => fs::read_dir(USERS).into_iter().flatten().flatten().map(|it| it.path()).collect(),
    })
}

/// One of the host's sockets, as a mount table would name it.
struct Source {
    path: PathBuf,
    device: String,
    /// Its path within its file system.
    within: PathBuf,
}

impl Source {
    fn all() -> Vec<Self> {
        let paths: Vec<_> = sockets(None).iter().flat_map(fs::canonicalize).collect();
        let mounts = HostMount::all().unwrap_or_default();
        let source = |path: PathBuf| {
            let mount = HostMount::of(&path, &mounts)?;
            let within = mount.root.join(path.strip_prefix(&mount.at).ok()?);
            Some(Self { path, device: mount.device.clone(), within })
        };
        paths.into_iter().filter_map(source).collect()
    }

    /// Where a mount shows it, if that is under another name.
    fn through(&self, mount: &HostMount) -> Option<PathBuf> {
        let below = self.within.strip_prefix(&mount.root).ok()?;
        let at: PathBuf = mount.at.iter().chain(below).collect();
        (mount.device == self.device && at != self.path).then_some(at)
    }
}

/// What a process may do, or a unit's processes will.
pub struct Powers<'a> {
    pub uid: u32,
    pub groups: Vec<u32>,
    /// Those that it has, or can get by running a program.
    pub capabilities: u64,
    pub can_write_cgroups: bool,
    /// What it finds at a path.
    pub look: &'a dyn Fn(&Path) -> Option<Metadata>,
    /// Whether it has this file of the host's, and not read-only.
    pub shares: &'a dyn Fn(&Path) -> bool,
    /// Where it has been given a socket under another name.
    pub mounted: Vec<PathBuf>,
    /// It may be any user but root.
    pub is_anyone: bool,
}

/// An error that lists the findings, if there are any.
pub fn refuse(findings: BTreeSet<String>) -> Result<()> {
    let list: String = findings.iter().map(|finding| format!("\n  - {finding}")).collect();
    ensure!(findings.is_empty(), "it could get round the firewall:{list}");
    Ok(())
}

/// What is wrong with a workload, each with its remedy.
pub struct Inspection<'a> {
    pub cgroup: &'a Path,
    pub policy_files: &'a [PathBuf],
    pub findings: BTreeSet<String>,
}

impl Inspection<'_> {
    /// Looks at the processes in the cgroup, but for those of our own making.
    pub fn processes(&mut self, ours: impl Fn(&Process) -> bool) {
        let (mut first_users, mut networks, sources) = (None, BTreeSet::new(), Source::all());
        for process in Cgroup(self.cgroup).processes().filter(|process| !ours(process)) {
            // Capabilities in a user namespace of its own making, as a browser has, reach nothing.
            let users = process.namespace("user").ok();
            let counts = *first_users.get_or_insert(users) == users;
            self.process(&process, counts, &sources);
            if networks.insert(process.namespace("net").ok())
                && has_ipvs_services(&process.path(""))
            {
                self.add(IPVS_REMEDY);
            }
        }
    }

    fn process(&mut self, process: &Process, capabilities_count: bool, sources: &[Source]) {
        let set = |name| u64::from_str_radix(process.field(name), 16).unwrap_or(u64::MAX);
        let uid = *process.uids.iter().min().unwrap_or(&0);
        let can_gain = process.field("NoNewPrivs:") != "1";
        let capabilities = set("CapPrm:") | if can_gain { set("CapBnd:") } else { 0 };
        // One that has ended has no mounts.
        let Ok(mounts) = HostMount::read(&process.path("mountinfo")) else { return };
        let can_write_cgroups = mounts.iter().any(|it| it.kind == "cgroup2" && it.is_writable);
        let mounted =
            mounts.iter().flat_map(|mount| sources.iter().filter_map(|it| it.through(mount)));
        let find = |path: &Path| process.find(path.to_str()?);
        let shares = |path: &Path| {
            let file = find(path)?;
            let (its, ours) = (file.metadata().ok()?, fs::metadata(path).ok()?);
            let is_read_only = fstatvfs(&file).ok()?.f_flag.contains(StatVfsMountFlags::RDONLY);
            Some((its.dev(), its.ino()) == (ours.dev(), ours.ino()) && !is_read_only)
        };
        self.judge(&Powers {
            uid,
            groups: process.groups(),
            capabilities: if capabilities_count { capabilities } else { 0 },
            can_write_cgroups,
            look: &|path| find(path)?.metadata().ok(),
            shares: &|path| shares(path) == Some(true),
            mounted: mounted.collect(),
            is_anyone: false,
        });
    }

    /// Looks at what some user but root could do, for a workload that may be any of them.
    pub fn any_user(&mut self) {
        let groups =
            sockets_of(&[]).into_iter().filter_map(|path| Some(fs::metadata(path).ok()?.gid()));
        self.judge(&Powers {
            uid: u32::MAX,
            groups: groups.filter(|&group| group != 0).collect(),
            capabilities: 0,
            can_write_cgroups: false,
            look: &|path| fs::metadata(path).ok(),
            shares: &|_| true,
            mounted: Vec::new(),
            is_anyone: true,
        });
    }

    pub fn judge(&mut self, powers: &Powers<'_>) {
        let held = CAPABILITIES.iter().filter(|(_, bit)| powers.capabilities >> bit & 1 != 0);
        let held: Vec<_> = held.map(|(name, _)| *name).collect();
        if !held.is_empty() {
            let held = held.join(", ");
            self.add(format!(
                "it has, or can gain, the capabilities {held}. Drop them: `CapabilityBoundingSet=` in a \
                 unit, `--cap-drop` in Docker"
            ));
        }

        let is_root =
            powers.uid == 0 || AS_ROOT.iter().any(|(_, bit)| powers.capabilities >> bit & 1 != 0);
        let can_write = |found: &Metadata| {
            is_root && found.mode() & 0o222 != 0
                || found.mode() & 0o002 != 0
                || found.uid() == powers.uid && found.mode() & 0o200 != 0
                || powers.groups.contains(&found.gid()) && found.mode() & 0o020 != 0
        };
        let known = sockets((!is_root).then_some(powers.uid));
        let mut seen = BTreeSet::new();
        for path in known.iter().chain(&powers.mounted) {
            let is = |usual: &str| path.file_name() == Path::new(usual).file_name();
            let is_for_root = FOR_ROOT.into_iter().any(is) && !path.starts_with(USERS);
            // Through the bus, an ordinary user can reach resolved.
            let matters = !is_for_root || is_root || (is(BUS) && Path::new(RESOLVED).exists());
            if let Some(found) = (powers.look)(path)
                && matters
                && found.file_type().is_socket()
                && can_write(&found)
                && seen.insert((found.dev(), found.ino()))
            {
                let setting = match LASTING
                    .iter()
                    .rfind(|it| it.starts_with("/var") && path.starts_with(it))
                {
                    Some(directory) => format!("`InaccessiblePaths={directory}`"),
                    None => {
                        "`TemporaryFileSystem=/run` and `BindReadOnlyPaths=/run/egresswall`".into()
                    }
                };
                self.add(format!(
                    "it can reach {}, whose service would act for it. Hide that: {setting} in a unit, \
                     no such `--volume` in Docker. Or take its user out of the socket's group",
                    printable_path(path)
                ));
            }
        }

        // To leave, a process has to be able to write to a cgroup above both its own and the new one.
        let above = self.cgroup.ancestors().skip(1);
        let mut above =
            above.take_while(|path| cgroups().is_ok_and(|tree| path.starts_with(&tree.root)));
        if powers.can_write_cgroups
            && above.any(|path| {
                fs::metadata(path.join("cgroup.procs")).is_ok_and(|found| can_write(&found))
            })
        {
            self.add(
                "it can move itself to another cgroup. Run it as a user who owns none above its own, \
                 or with `ProtectControlGroups=yes`",
            );
        }

        let is_theirs = |uid| uid != 0 && (uid == powers.uid || powers.is_anyone);
        if let Some(path) = self.policy_files.iter().find(|file| is_root && (powers.shares)(file)) {
            self.add(format!(
                "it is root, or can act as root, and so can change its own policy in {}. Use \
                 `ProtectSystem=full` in a unit, and a read-only `--volume` in Docker",
                printable_path(path)
            ));
        }
        if let Some(path) = self.policy_files.iter().find_map(|file| changeable_by(file, is_theirs))
        {
            self.add(format!(
                "it can change {}, and so its own policy. Keep that in /etc/egresswall, for root alone to write",
                printable_path(path)
            ));
        }
    }

    pub fn add(&mut self, finding: impl Into<String>) {
        self.findings.insert(finding.into());
    }
}
