//! How a sandbox begins and ends.

use std::fs::File;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use tokio::task::block_in_place;

use super::sandbox::Parts;
use super::{
    Cgroup, Engine, Footprint, IPVS_REMEDY, Network, Origin, Place, Process, Record, Sandbox,
    footprint, has_ipvs_services, limits, new_id,
};
use crate::events::{EventFile, Sink};
use crate::policy::Sources;

/// What a `run` asks for.
pub struct Launch<'a> {
    pub name: Option<String>,
    pub sources: Sources,
    /// A process that has run nothing yet.
    pub child: &'a Process,
    /// The sandbox that it is in now.
    pub outer: Option<Arc<Sandbox>>,
    pub unix_guard: bool,
    /// The caller could leave its cgroup by itself.
    pub is_privileged: bool,
}

impl Engine {
    /// The first move between cgroups in a while waits for an RCU grace period, which is most of a
    /// launch. Moving this process to where it is gets that over while `run` is still planning.
    pub fn prepare_launch() {
        if let Ok(own) = Process::open(std::process::id())
            && let Ok(Some(cgroup)) = own.cgroup()
        {
            own.move_into(&cgroup).ok();
        }
    }

    /// The same while other work goes on. The effect wears off quickly, so it is repeated.
    pub(super) fn prepare_launch_during<T>(work: impl FnOnce() -> T) -> T {
        let (working, done) = mpsc::channel::<()>();
        std::thread::scope(|scope| {
            let prepare = move || {
                while done.recv_timeout(Duration::from_millis(2)) == Err(RecvTimeoutError::Timeout)
                {
                    Self::prepare_launch();
                }
            };
            // Without it, the launch is only slower.
            std::thread::Builder::new().spawn_scoped(scope, prepare).ok();
            let _working = working;
            work()
        })
    }

    /// Makes a sandbox, and moves the child into it once it is guarded.
    pub fn launch(&self, launch: Launch<'_>) -> Result<Arc<Sandbox>> {
        let Launch { name, sources, child, outer, unix_guard, is_privileged } = launch;
        if let Some(outer @ Sandbox { origin: Origin::Attached(_) | Origin::Namespace, .. }) =
            outer.as_deref()
        {
            bail!("`run` cannot take a command out of the attached sandbox {}", outer.name);
        }
        self.datapath()?;
        ensure!(
            child.namespace("net")? == self.home.inode,
            "the engine is in another network namespace. Set EGRESSWALL_SOCKET=/dev/null to have \
             `run` start its own"
        );
        ensure!(
            !has_ipvs_services(&child.path("")),
            "the command cannot be guarded: {IPVS_REMEDY}"
        );
        let owner = child.uids[0];
        let root = &super::cgroups()?.root;
        let cgroup = child.cgroup()?.unwrap_or(root.clone());
        if !is_privileged && outer.is_none() {
            limits::check_unfiltered(&cgroup, root)?;
        }
        let id = if self.is_daemon() || outer.is_some() { new_id() } else { self.id };
        let footprint = Footprint::within(id, outer.as_ref().map(|outer| &*outer.footprint))?;
        let origin =
            Origin::Run { pid: child.parent, outer: outer.as_ref().map(|outer| outer.id().0) };
        let unix_guarded = unix_guard || outer.as_ref().is_some_and(|outer| outer.unix_guarded);
        let record =
            Record { name: name.unwrap_or_default(), owner, origin, sources, unix_guarded };
        let sandbox = self.begin(footprint, record, outer, self.home.clone())?;
        let limited = limits::copy(&cgroup, sandbox.cgroup(), root);
        if let Err(error) = limited.and_then(|()| child.move_into(sandbox.cgroup())) {
            self.end_now(&sandbox).ok();
            return Err(error);
        }
        Ok(sandbox)
    }

    /// Guards a cgroup that may have processes. `member` is one of them, for its network,
    /// unless the place has a file for that.
    pub fn attach(
        &self,
        name: &str,
        sources: Sources,
        place: Place,
        member: Option<&Process>,
    ) -> Result<Arc<Sandbox>> {
        let namespace = place.open_network(member)?;
        ensure!(
            namespace.is_some() || place.network_file.is_none(),
            "its network namespace has gone"
        );
        let network = self.network_of(namespace)?;
        let origin = Origin::Attached(place);
        let record =
            Record { name: name.to_owned(), owner: 0, origin, sources, unix_guarded: false };
        let sandbox = self.begin(Footprint::find(new_id())?, record, None, network)?;
        let trusted = self.provide_trust(&sandbox, Default::default());
        // Guarded with one of these undone is better than not guarded.
        let steps =
            [trusted.map(drop), sandbox.claim_sockets(), sandbox.reset_forbidden().map(drop)];
        for error in steps.into_iter().filter_map(Result::err) {
            tracing::error!(sandbox = name, "{error:#}");
        }
        Ok(sandbox)
    }

    fn begin(
        &self,
        footprint: Footprint,
        mut record: Record,
        outer: Option<Arc<Sandbox>>,
        network: Arc<Network>,
    ) -> Result<Arc<Sandbox>> {
        let _changing = self.changing.lock();
        let owner = record.owner;
        self.check_room(owner, outer.as_deref())?;
        self.check_policy_quota(owner, &record.sources, None)?;
        let footprint = Arc::new(footprint.create(matches!(record.origin, Origin::Run { .. }))?);
        let build = || {
            // An attachment that moves has two sandboxes for a moment.
            let must_be_new = matches!(record.origin, Origin::Run { .. });
            record.name = footprint.claim_name(record.name, must_be_new.then_some(owner))?;
            // So that it can be found and closed even if its record is lost.
            if let Origin::Attached(place) = &record.origin {
                std::os::unix::fs::symlink(&place.cgroup, footprint.beside("cgroup"))?;
            }
            let parts =
                Parts { footprint: footprint.clone(), record, outer, network, inherited: None };
            let sandbox = Arc::new(Sandbox::new(self, parts)?);
            sandbox.write_down(&sandbox.sources(), self.is_daemon())?;
            self.sandboxes.write().insert(footprint.id, sandbox.clone());
            tracing::info!(sandbox = sandbox.name, owner, "guarded");
            Ok(sandbox)
        };
        build().inspect_err(|_| {
            self.discard_doors(footprint.id);
            footprint.remove().ok();
        })
    }

    pub(super) fn network_of(&self, namespace: Option<File>) -> Result<Arc<Network>> {
        let Some(namespace) = namespace else { return Ok(self.home.clone()) };
        let inode = namespace.metadata()?.ino();
        let mut networks = self.networks.lock();
        networks.retain(|_, network| network.strong_count() != 0);
        match networks.get(&inode).and_then(std::sync::Weak::upgrade) {
            _ if inode == self.home.inode => Ok(self.home.clone()),
            Some(network) => Ok(network),
            None => {
                // A name of its own, as the last table there may not have gone yet.
                let network = Arc::new(Network::of(namespace, &footprint::label(new_id()))?);
                networks.insert(inode, Arc::downgrade(&network));
                Ok(network)
            }
        }
    }

    /// The file that keeps a sandbox's events after its end: one for each attachment and user.
    pub(super) fn archive(&self, name: &str, owner: u32, origin: &Origin) -> Option<Sink> {
        let directory = self.settings.read().archive.clone()?;
        let path: PathBuf = directory.join(match origin {
            Origin::Run { .. } => format!("user-{owner}.jsonl"),
            Origin::Attached(Place { is_brief: true, .. }) => "containers.jsonl".to_owned(),
            Origin::Attached(_) | Origin::Namespace => format!("attached-{name}.jsonl"),
        });
        let mut archives = self.archives.lock();
        archives.retain(|_, archive| archive.strong_count() != 0);
        if let Some(archive) = archives.get(&path).and_then(std::sync::Weak::upgrade) {
            return Some(archive);
        }
        // A full disk is no reason to leave something unguarded.
        let file = EventFile::open_kept(&path, owner).inspect_err(|error| {
            tracing::error!("cannot keep events in {}: {error}", path.display())
        });
        let archive = Arc::new(file.ok()?.into());
        archives.insert(path, Arc::downgrade(&archive));
        Some(archive)
    }

    /// Logs a sandbox's last events and removes it. What is left of a `run` is killed first.
    pub async fn end(&self, sandbox: &Sandbox) -> Result<()> {
        if self.sandbox(sandbox.id()).is_none() {
            return Ok(());
        }
        let mut killed = block_in_place(|| Cgroup(&sandbox.footprint.cgroup).kill());
        for inner in self.inside(sandbox) {
            killed = killed.and(Box::pin(self.end(&inner)).await);
        }
        sandbox.stop().await;
        self.sync(sandbox);
        self.discard_doors(sandbox.id());
        let removed = killed.and_then(|()| block_in_place(|| sandbox.footprint.remove()));
        self.sandboxes.write().remove(&sandbox.id());
        tracing::info!(sandbox = sandbox.name, owner = sandbox.owner, "ended");
        removed
    }

    /// The same, for a thread that may block.
    pub fn end_now(&self, sandbox: &Sandbox) -> Result<()> {
        tokio::runtime::Handle::current().block_on(self.end(sandbox))
    }
}
