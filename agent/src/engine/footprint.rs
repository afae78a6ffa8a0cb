//! What a sandbox puts on the host: pinned links, a directory, and for `run` a cgroup.
//!
//! A lock file is made first and removed last, so whatever a dead engine left can be found.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use agent_common::maps::SandboxId;
use anyhow::{Context, Result, bail, ensure};

use super::{Cgroup, host, state_file};

pub const RUNTIME: &str = "/run/egresswall";
const SANDBOXES: &str = "/run/egresswall/sandboxes";
const PREFIX: &str = "egresswall-";
const EVENTS: &str = "events.jsonl";
const NAME: &str = "name";

/// The name of a sandbox's cgroup and pins, and of an engine's nftables table.
pub fn label(id: SandboxId) -> String {
    format!("{PREFIX}{:08x}", id.0)
}

fn parse_id(text: &str) -> Option<SandboxId> {
    u32::from_str_radix(text, 16).ok().filter(|_| text.len() == 8).map(SandboxId)
}

pub struct Footprint {
    pub id: SandboxId,
    pub cgroup: PathBuf,
    /// What the sandbox is shown of itself.
    pub directory: PathBuf,
    _lock: Option<File>,
}

impl Footprint {
    /// The footprint of a sandbox that may or may not exist.
    pub fn find(id: SandboxId) -> Result<Self> {
        Self::within(id, None)
    }

    /// An inner sandbox's directory lies in the outer one's, which is all that its `run` can see.
    pub(super) fn within(id: SandboxId, outer: Option<&Self>) -> Result<Self> {
        let parent = outer.map_or(Path::new(SANDBOXES), |outer| &outer.directory);
        let directory = parent.join(format!("{:08x}", id.0));
        Ok(Self { id, cgroup: host::cgroups()?.root.join(label(id)), directory, _lock: None })
    }

    /// Needs no cgroup tree, and has a path in place of a cgroup at which nothing ever is.
    pub(super) fn without_cgroup(id: SandboxId) -> Self {
        let directory = Path::new(SANDBOXES).join(format!("{:08x}", id.0));
        Self { id, cgroup: directory.with_extension("none"), directory, _lock: None }
    }

    pub(super) fn create(mut self, with_cgroup: bool) -> Result<Self> {
        host::mount_bpffs()?;
        self._lock = Some(self.lock().with_context(|| format!("cannot write to {SANDBOXES}"))?);
        let cgroup = with_cgroup.then(|| self.cgroup.clone());
        for directory in [self.directory.clone(), self.pins()].into_iter().chain(cgroup) {
            if let Err(error) = fs::create_dir(&directory) {
                self.remove().ok();
                bail!(
                    "cannot make {}: {error}. The engine needs root, and that filesystem writable",
                    directory.display()
                );
            }
        }
        Ok(self)
    }

    fn lock(&self) -> io::Result<File> {
        // Another engine may be removing the empty directories, or sweeping our file before we
        // have locked it.
        for _ in 0..100 {
            let mut options = File::options();
            let options = options.write(true).create_new(true).mode(0o600);
            match fs::create_dir_all(SANDBOXES).and_then(|()| options.open(self.beside("lock"))) {
                Err(error) if error.kind() == io::ErrorKind::NotFound => {}
                Err(error) => return Err(error),
                Ok(file) => {
                    file.lock()?;
                    if file.metadata()?.nlink() != 0 {
                        return Ok(file);
                    }
                }
            }
        }
        Err(io::ErrorKind::ResourceBusy.into())
    }

    /// A file that the sandbox is not shown.
    pub(super) fn beside(&self, extension: &str) -> PathBuf {
        format!("{SANDBOXES}/{:08x}.{extension}", self.id.0).into()
    }

    /// The sandboxes that have such a file.
    fn with_file(extension: &str) -> Vec<Self> {
        let entries =
            fs::read_dir(SANDBOXES).into_iter().flatten().flatten().map(|entry| entry.path());
        let files = entries.filter(|path| path.extension().is_some_and(|its| its == extension));
        files.filter_map(|path| Self::find(parse_id(path.file_stem()?.to_str()?)?).ok()).collect()
    }

    /// The cgroup that its programs are on.
    pub fn guarded(&self) -> PathBuf {
        fs::read_link(self.beside("cgroup")).unwrap_or(self.cgroup.clone())
    }

    pub fn events(&self) -> PathBuf {
        self.directory.join(EVENTS)
    }

    pub fn agent_socket(&self) -> PathBuf {
        Self::agent_socket_beside(&self.events())
    }

    pub fn agent_socket_beside(events: &Path) -> PathBuf {
        events.with_file_name("agent.sock")
    }

    /// Where a private engine listens for the sandbox's owner.
    pub fn owner_socket(&self) -> PathBuf {
        self.beside("sock")
    }

    pub fn owner_sockets() -> Vec<PathBuf> {
        Self::with_file("sock").iter().map(Self::owner_socket).collect()
    }

    pub(super) fn record(&self) -> PathBuf {
        self.beside("json")
    }

    /// Exists while connections may be open that the recorded policy does not allow.
    pub(super) fn unsettled(&self) -> PathBuf {
        self.beside("unsettled")
    }

    /// The sandboxes that a daemon has written down.
    pub fn recorded() -> Vec<Self> {
        Self::with_file("json")
    }

    pub(super) fn pins(&self) -> PathBuf {
        Path::new(host::BPFFS).join(label(self.id))
    }

    /// Whether a cgroup belongs to a `run`, of any engine.
    pub fn is_in_a_run(cgroup: &Path) -> Result<bool> {
        let top =
            cgroup.strip_prefix(&host::cgroups()?.root).ok().and_then(|path| path.iter().next());
        Ok(top.and_then(|name| parse_id(name.to_str()?.strip_prefix(PREFIX)?)).is_some())
    }

    /// Takes a name, or for an empty one makes one. No sandbox of `owner` may have it already.
    pub(super) fn claim_name(&self, mut name: String, owner: Option<u32>) -> Result<String> {
        if name.is_empty() {
            name = format!("run-{:08x}", self.id.0);
        } else if let Some(owner) = owner {
            super::check_name(&name)?;
            let is_owners = |events: PathBuf| {
                fs::metadata(Self::agent_socket_beside(&events))
                    .is_ok_and(|socket| socket.uid() == owner)
            };
            let taken =
                Self::list().into_iter().any(|(other, events)| other == name && is_owners(events));
            ensure!(!taken, "a sandbox named {name} is running already. Choose another --name");
        }
        let path = self.directory.join(NAME);
        fs::write(&path, &name).with_context(|| format!("cannot write {}", path.display()))?;
        Ok(name)
    }

    pub(super) fn name(&self) -> Option<String> {
        fs::read_to_string(self.directory.join(NAME)).ok()
    }

    /// The name and event file of each sandbox on this host, whichever engine runs it.
    pub fn list() -> Vec<(String, PathBuf)> {
        let mut listed = Vec::new();
        let mut parents = vec![PathBuf::from(SANDBOXES)];
        while let Some(parent) = parents.pop() {
            for entry in fs::read_dir(parent).into_iter().flatten().flatten() {
                if entry.file_name().to_str().and_then(parse_id).is_some()
                    && let Ok(name) = fs::read_to_string(entry.path().join(NAME))
                {
                    listed.push((name, entry.path().join(EVENTS)));
                    parents.push(entry.path());
                }
            }
        }
        listed.sort();
        listed
    }

    /// Kills a `run` sandbox and removes all of it. The links go only once the cgroup has.
    pub fn remove(&self) -> Result<()> {
        Cgroup(&self.cgroup).kill()?;
        self.remove_empty()
    }

    fn remove_empty(&self) -> Result<()> {
        let gone = |path: &Path, remove: fn(&Path) -> io::Result<()>| match remove(path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
            result => result.with_context(|| format!("cannot remove {}", path.display())),
        };
        gone(&self.cgroup, |path| fs::remove_dir(path))?;
        // From here on a sweep can finish the work.
        gone(&self.record(), |path| fs::remove_file(path))?;
        if self.beside("cgroup").is_symlink() {
            for pin in fs::read_dir(self.pins()).into_iter().flatten().flatten() {
                crate::datapath::detach(&pin.path()).ok();
            }
        }
        gone(&self.pins(), |path| fs::remove_dir_all(path))?;
        gone(&self.directory, |path| fs::remove_dir_all(path))?;
        let drafts = ["json", "key", "uses"].map(|it| state_file::draft(&self.beside(it)));
        // `next` is the one draft of release 0.3.0.
        let others = ["sock", "key", "unsettled", "uses", "cgroup", "next", "lock"];
        for file in drafts.into_iter().chain(others.map(|it| self.beside(it))) {
            gone(&file, |path| fs::remove_file(path))?;
        }
        // These stay while anything else is in them.
        fs::remove_dir(SANDBOXES).and_then(|()| fs::remove_dir(RUNTIME)).ok();
        Ok(())
    }

    /// Removes each sandbox that has no engine, no process, and no record for a daemon to take up.
    pub fn sweep() {
        for footprint in Self::with_file("lock") {
            if let Ok(lock) = File::open(footprint.beside("lock"))
                && lock.try_lock().is_ok()
                && !footprint.record().exists()
                && let Err(error) = footprint.remove_empty()
            {
                tracing::debug!("left a sandbox that has no engine: {error:#}");
            }
        }
    }
}
