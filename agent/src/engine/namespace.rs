//! The sandbox that is the engine's whole network namespace, guarded by nftables alone.

use std::fs;
use std::path::Path;
use std::sync::{Arc, Weak};

use agent_common::maps::SandboxId;
use anyhow::{Context, Result};

use super::explain::explain;
use super::sandbox::Parts;
use super::{Engine, Footprint, Origin, Process, Record, Sandbox, Settings, Vault, new_id, watch};
use crate::datapath::Namespace;
use crate::policy::Sources;

/// Always the same, so that its events and its CA are found again after a restart.
const ID: SandboxId = SandboxId(u32::MAX);

/// How this back end differs, wherever it is shown.
pub const NFTABLES_ALONE: &str = "guarded by nftables alone: events name no process, loopback is \
    shared, and root or any process with NET_ADMIN can remove the firewall";
pub(super) const NO_BPF: &str = "this daemon has no privilege for eBPF, so it can only guard its \
    whole network namespace: `egresswall attach --policy FILE --this-namespace`";

/// Whether root here has what nftables takes, and not what eBPF takes.
pub fn has_nftables_only() -> bool {
    const NET_ADMIN: u64 = 1 << 12;
    const SYS_ADMIN_OR_BPF: u64 = 1 << 21 | 1 << 39;
    let own = Process::open(std::process::id()).ok();
    let set = own.and_then(|own| u64::from_str_radix(own.field("CapBnd:"), 16).ok());
    set.is_some_and(|set| set & NET_ADMIN != 0 && set & SYS_ADMIN_OR_BPF == 0)
}

/// Whether this is the network namespace that the machine booted with. No other has this setting.
pub fn is_hosts_network() -> bool {
    let has = |setting| Path::new("/proc/sys/net/core").join(setting).exists();
    has("netdev_max_backlog") || !has("somaxconn")
}

/// Frees the namespace, and removes the files of its sandbox.
pub fn free_namespace() -> Result<()> {
    Namespace::remove_table()?;
    Footprint::without_cgroup(ID).remove()
}

impl Engine {
    /// The engine of a daemon that cannot load eBPF.
    pub fn without_bpf(settings: Settings, vault: Box<dyn Vault>) -> Result<Arc<Self>> {
        tracing::warn!("{NO_BPF}");
        let engine = Self::new(new_id(), None, settings, Some(vault))?;
        watch::spawn(&engine)?;
        Ok(engine)
    }

    /// Guards the engine's own network namespace, in place of any table that an earlier one left.
    pub fn guard_namespace(&self, name: &str, sources: Sources) -> Result<Arc<Sandbox>> {
        let _changing = self.changing.lock();
        let footprint = Arc::new(Footprint::without_cgroup(ID));
        fs::create_dir_all(&footprint.directory)
            .with_context(|| format!("cannot make {}", footprint.directory.display()))?;
        let name = footprint.claim_name(name.to_owned(), None)?;
        let record =
            Record { name, owner: 0, origin: Origin::Namespace, sources, unix_guarded: false };
        let network = self.home.clone();
        let parts = Parts { footprint, record, outer: None, network, inherited: None };
        let sandbox = Arc::new(Sandbox::new(self, parts)?);
        self.sandboxes.write().insert(ID, sandbox.clone());
        // Guarded with one of these undone is better than not guarded.
        let steps = [
            sandbox.write_down(&sandbox.sources(), false),
            self.provide_trust(&sandbox, Default::default()).map(drop),
        ];
        for error in steps.into_iter().filter_map(Result::err) {
            tracing::error!(sandbox = sandbox.name, "{error:#}");
        }
        let logged = log_packets(Arc::downgrade(&sandbox));
        sandbox.spawn(async {
            if let Err(error) = logged.await {
                tracing::error!("refusals are no longer logged as they happen: {error}");
            }
        });
        tracing::info!(sandbox = sandbox.name, "{NFTABLES_ALONE}");
        Ok(sandbox)
    }

    pub fn namespace_sandbox(&self) -> Option<Arc<Sandbox>> {
        self.sandbox(ID).filter(|sandbox| sandbox.table().is_some())
    }
}

impl Sandbox {
    /// Its nftables table, if that is what guards it.
    pub fn table(&self) -> Option<&Namespace> {
        self.guard.namespace()
    }

    /// Logs the packets that its table has reported. Returns whether there were any.
    pub(super) fn drain_packets(&self) -> bool {
        self.table()
            .is_some_and(|table| table.drain(|report| self.log.record(explain(self, report))))
    }
}

async fn log_packets(sandbox: Weak<Sandbox>) -> std::io::Result<()> {
    let ready = sandbox.upgrade().and_then(|sandbox| sandbox.table().map(Namespace::ready));
    let Some(ready) = ready else { return Ok(()) };
    let ready = crate::sys::watch_for_input(ready?)?;
    loop {
        let mut readiness = ready.readable().await?;
        if sandbox.upgrade().is_some_and(|sandbox| sandbox.drain_packets()) {
            tokio::task::yield_now().await;
        } else {
            readiness.clear_ready();
        }
    }
}
