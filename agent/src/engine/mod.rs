//! Owns the sandboxes, and joins the datapath, the resolver, the relay and the event log.

mod authority;
mod cgroup;
mod change;
mod doors;
mod explain;
mod flows;
mod footprint;
mod groups;
mod held;
mod host;
mod ipvs;
mod lifecycle;
mod limits;
mod mounts;
mod names;
mod namespace;
mod network;
mod process;
mod quotas;
mod record;
mod retirement;
mod sandbox;
mod state_file;
mod status;
mod succession;
mod surroundings;
mod tasks;
mod watch;

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::atomic::AtomicUsize;
use std::sync::{Arc, Weak};

use agent_common::maps::SandboxId;
use anyhow::{Context, Result, bail};
use parking_lot::{Mutex, RwLock};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

pub use cgroup::Cgroup;
pub use change::is_in_force;
pub use footprint::{Footprint, RUNTIME};
pub use host::{cgroups, has_bpf_lsm};
pub use ipvs::{IPVS_REMEDY, has_ipvs_services};
pub use lifecycle::Launch;
pub use mounts::HostMount;
pub use namespace::{NFTABLES_ALONE, free_namespace, has_nftables_only, is_hosts_network};
pub use process::Process;
pub use quotas::Quotas;
pub use record::{Origin, Place, Record};
pub use sandbox::{Sandbox, check_name};
pub use state_file::{restore, save};
pub use status::{State, Status};
pub use succession::{Orphan, Vault, remove_all};
pub use surroundings::{NAME_FILES, name_files};

use self::network::Network;
use crate::datapath::{Capacity, Datapath, Refuser, Reports};
use crate::events::EventFile;
use crate::policy::Policy;

/// Holds the level at which an engine logs, such as `debug`.
pub const LOG_VARIABLE: &str = "EGRESSWALL_LOG";

/// What a daemon's configuration tells its engine.
#[derive(Default)]
pub struct Settings {
    /// The host policy, which no `run` can exceed.
    pub ceiling: Option<Arc<Policy>>,
    pub quotas: Quotas,
    /// Where events are kept after their sandbox has ended.
    pub archive: Option<PathBuf>,
    /// The size of a sandbox's own event file, if it is to be smaller than usual.
    pub event_file: Option<u64>,
}

pub struct Engine {
    /// Names the nftables table, and a private engine's own sandbox.
    id: SandboxId,
    /// These two are absent in a daemon that has no privilege for eBPF.
    datapath: Option<Datapath>,
    reports: Mutex<Option<Reports>>,
    home: Arc<Network>,
    sandboxes: RwLock<HashMap<SandboxId, Arc<Sandbox>>>,
    settings: RwLock<Settings>,
    /// Only a daemon has one.
    vault: Option<Box<dyn Vault>>,
    /// Held while sandboxes are made or changed, so that no ceiling or quota is passed meanwhile.
    changing: Mutex<()>,
    /// The cgroup and pins of each sandbox that could not be taken over.
    orphans: RwLock<Vec<[PathBuf; 2]>>,
    networks: Mutex<HashMap<u64, Weak<Network>>>,
    archives: Mutex<HashMap<PathBuf, Weak<Mutex<EventFile>>>>,
    pins_held: Mutex<HashMap<u32, Weak<AtomicUsize>>>,
    groups_32: groups::Support,
    is_retired: tokio::sync::watch::Sender<bool>,
}

pub fn new_id() -> SandboxId {
    use std::hash::BuildHasher;
    SandboxId((std::hash::RandomState::new().hash_one(()) as u32).max(1))
}

/// Logs to standard error, at the level in the environment or else at `usual`.
pub fn start_logging(usual: Option<tracing::Level>) -> Result<()> {
    let chosen = std::env::var(LOG_VARIABLE).ok().map(|level| level.parse()).transpose();
    if let Some(level) = chosen.with_context(|| format!("cannot read {LOG_VARIABLE}"))?.or(usual) {
        // The journal adds the time.
        let format = tracing_subscriber::fmt().without_time().with_target(false);
        // It would complain of a full disk on standard error, and that would be fatal.
        let format = format.log_internal_errors(false);
        format.with_max_level(level).with_writer(std::io::stderr).init();
    }
    Ok(())
}

/// Readies this process to be an engine, and starts its threads.
pub fn runtime() -> Result<tokio::runtime::Runtime> {
    rustix::process::umask(0o022.into());
    // With a heap for each thread that comes and goes, freed memory piles up in them.
    crate::sys::share_heap();
    let maximum = getrlimit(Resource::Nofile).maximum;
    setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum })?;
    let workers = std::thread::available_parallelism().map_or(2, |cores| cores.get().min(4));
    let mut builder = tokio::runtime::Builder::new_multi_thread();
    builder.worker_threads(workers).max_blocking_threads(128).enable_all();
    // Each thread also hoards up to 240 KB of what it has freed, until it ends.
    builder.thread_keep_alive(std::time::Duration::from_millis(100));
    builder.on_thread_park(crate::relay::before_sleep);
    builder.build().context("cannot start the engine's threads")
}

impl Engine {
    /// An engine for one `run`, whose sandbox will have this id.
    pub fn private(id: SandboxId) -> Result<Arc<Self>> {
        host::cgroups()?;
        let loaded = Self::prepare_launch_during(|| Datapath::load(Capacity::PRIVATE, None))?;
        let engine = Self::new(id, Some(loaded), Settings::default(), None)?;
        watch::spawn(&engine)?;
        Ok(engine)
    }

    fn new(
        id: SandboxId,
        loaded: Option<(Datapath, Reports)>,
        settings: Settings,
        vault: Option<Box<dyn Vault>>,
    ) -> Result<Arc<Self>> {
        Footprint::sweep();
        let (datapath, reports) = loaded.unzip();
        let home = match datapath {
            Some(_) => Network::own(&footprint::label(id))?,
            None => {
                let inode = Process::open(std::process::id())?.namespace("net")?;
                Network { inode, handle: None, refuser: Refuser::idle()? }
            }
        };
        Ok(Arc::new(Self {
            id,
            datapath,
            reports: reports.into(),
            home: home.into(),
            sandboxes: RwLock::default(),
            settings: settings.into(),
            vault,
            changing: Mutex::default(),
            orphans: RwLock::default(),
            networks: Mutex::default(),
            archives: Mutex::default(),
            pins_held: Mutex::default(),
            groups_32: Default::default(),
            is_retired: Default::default(),
        }))
    }

    /// The eBPF programs, or why there are none.
    pub fn datapath(&self) -> Result<&Datapath> {
        self.datapath.as_ref().context(namespace::NO_BPF)
    }

    fn is_daemon(&self) -> bool {
        self.vault.is_some()
    }

    pub fn sandbox(&self, id: SandboxId) -> Option<Arc<Sandbox>> {
        self.sandboxes.read().get(&id).cloned()
    }

    pub fn sandboxes(&self) -> Vec<Arc<Sandbox>> {
        self.sandboxes.read().values().cloned().collect()
    }

    /// The sandboxes that were started from this one.
    fn inside(&self, sandbox: &Sandbox) -> Vec<Arc<Sandbox>> {
        let mut all = self.sandboxes();
        all.retain(|inner| inner.outer.as_ref().is_some_and(|outer| outer.id() == sandbox.id()));
        all
    }

    /// The sandbox that a process is in. One that this engine does not serve is an error.
    pub fn sandbox_of(&self, process: &Process) -> Result<Option<Arc<Sandbox>>> {
        let by_cgroup = if self.datapath.is_some() { self.sandbox_around(process)? } else { None };
        // Root could remove a namespace's table anyway, and somebody has to manage it.
        Ok(by_cgroup.or_else(|| self.namespace_sandbox().filter(|_| process.uids[1] != 0)))
    }

    fn sandbox_around(&self, process: &Process) -> Result<Option<Arc<Sandbox>>> {
        let Some(cgroup) = process.cgroup()? else { return Ok(None) };
        let is_closed = self
            .orphans
            .read()
            .iter()
            .any(|[closed, pins]| cgroup.starts_with(closed) && pins.exists());
        anyhow::ensure!(!is_closed, "the caller is in a sandbox that is closed");
        let sandboxes = self.sandboxes.read();
        match sandboxes.values().find(|sandbox| cgroup.starts_with(sandbox.cgroup())) {
            None if Footprint::is_in_a_run(&cgroup)? => {
                bail!("the caller is in a sandbox of another engine")
            }
            found => Ok(found.cloned()),
        }
    }

    /// The inode of the engine's own network namespace.
    pub fn home_network(&self) -> u64 {
        self.home.inode
    }

    /// Takes new settings. With `refit`, running sandboxes are held against the new ceiling.
    pub fn set_settings(&self, settings: Settings, refit: bool) -> Result<()> {
        let _changing = self.changing.lock();
        *self.settings.write() = settings;
        let mut outcome = Ok(());
        for sandbox in self.sandboxes() {
            if refit && matches!(sandbox.origin, Origin::Run { outer: None, .. }) {
                let refitted = self.refit(&sandbox).map(drop);
                outcome = outcome
                    .and(refitted.with_context(|| format!("cannot update {}", sandbox.name)));
            }
        }
        outcome
    }
}
