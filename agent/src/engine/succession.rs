//! One daemon taking over from the last: its maps, links, pins, listeners and unread reports.

use std::fs;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use agent_common::maps::{LAYOUT, SandboxId};
use anyhow::{Context, Result, ensure};

use super::doors::Listeners;
use super::sandbox::Parts;
use super::{
    Cgroup, Engine, Footprint, Origin, Record, Sandbox, Settings, host, new_id, state_file, watch,
};
use crate::datapath::{Capacity, Datapath, Legacy};

const MAPS: &str = "egresswall-maps-";

/// Holds each sandbox's listeners open while no daemon runs, so that lookups wait and are not lost.
pub trait Vault: Send + Sync {
    fn keep(&self, id: SandboxId, listeners: &[BorrowedFd<'_>]);
    /// What the last daemon kept, in the same order.
    fn take(&self, id: SandboxId) -> Option<Vec<OwnedFd>>;
    fn discard(&self, id: SandboxId);
}

/// A sandbox that could not be taken over. Its links stay, and let nothing new out.
pub struct Orphan {
    pub footprint: Footprint,
    pub name: String,
    pub owner: u32,
    pub cgroup: PathBuf,
    pub cause: String,
}

impl Engine {
    /// The engine of a daemon, with every sandbox that the last one left.
    pub fn daemon(settings: Settings, vault: Box<dyn Vault>) -> Result<(Arc<Self>, Vec<Orphan>)> {
        host::cgroups()?;
        host::mount_bpffs()?;
        let maps = own_maps()?;
        fs::create_dir_all(&maps).with_context(|| format!("cannot make {}", maps.display()))?;
        let engine = Self::new(
            new_id(),
            Some(Datapath::load(Capacity::DAEMON, Some(&maps))?),
            settings,
            Some(vault),
        )?;
        let orphans = engine.take_over();
        // Only now, since a report needs its sandbox.
        watch::spawn(&engine)?;
        Ok((engine, orphans))
    }

    /// Shows that a daemon could start here, and leaves nothing behind.
    pub fn rehearse() -> Result<()> {
        host::cgroups()?;
        own_maps()?;
        Ok(Datapath::load(Capacity::PRIVATE, None).map(drop)?)
    }

    fn take_over(&self) -> Vec<Orphan> {
        let Some(datapath) = &self.datapath else { return Vec::new() };
        let mut legacy = datapath.legacy();
        let mut left: Vec<_> = (Footprint::recorded().into_iter())
            .map(|footprint| (state_file::restore::<Record>(&footprint.record()), footprint))
            .collect();
        let mut orphans = Vec::new();
        while !left.is_empty() {
            // Outer sandboxes first.
            let is_left = |id| left.iter().any(|(_, footprint)| footprint.id.0 == id);
            let next = left.iter().position(|(record, _)| {
                !matches!(record, Ok(Record { origin: Origin::Run { outer: Some(outer), .. }, .. }) if is_left(*outer))
            });
            let (record, footprint) = left.swap_remove(next.unwrap_or(0));
            let cgroup = footprint.guarded();
            let (name, owner) = match &record {
                Ok(record) => (record.name.clone(), record.owner),
                Err(_) => (footprint.name().unwrap_or(format!("{:08x}", footprint.id.0)), 0),
            };
            if let Err(error) =
                record.and_then(|record| self.adopt(&footprint, record, &mut legacy))
            {
                tracing::error!(sandbox = name, "cannot take over, so it stays closed: {error:#}");
                self.discard_doors(footprint.id);
                // It may be in audit mode. This fails only where our programs are not.
                Cgroup(&cgroup).id().map(|id| datapath.close(id));
                self.orphans.write().push([cgroup.clone(), footprint.pins()]);
                orphans.push(Orphan {
                    footprint,
                    name,
                    owner,
                    cgroup,
                    cause: format!("{error:#}"),
                });
            }
        }
        legacy.clear(|id| self.sandbox(id).is_some());
        for sandbox in self.sandboxes() {
            if sandbox.footprint.unsettled().exists()
                && let Err(error) = self.settle_again(&sandbox)
            {
                tracing::error!(sandbox = sandbox.name, "{error:#}");
            }
        }
        orphans
    }

    fn adopt(&self, found: &Footprint, mut record: Record, legacy: &mut Legacy) -> Result<()> {
        let id = found.id;
        let (outer, namespace) = match &record.origin {
            Origin::Attached(place) if Cgroup(&place.cgroup).id() == Some(place.cgroup_id) => {
                let mut members = Cgroup(&place.cgroup).processes();
                let member = members
                    .find(|member| member.namespace("net").is_ok_and(|its| its == place.network));
                (None, place.open_network(member.as_ref())?)
            }
            Origin::Run { outer, .. } if found.cgroup.exists() => {
                let find = |outer| {
                    self.sandbox(SandboxId(outer)).context("the sandbox around it has gone")
                };
                (outer.map(find).transpose()?, None)
            }
            _ => {
                self.discard_doors(id);
                return found.remove();
            }
        };
        let footprint = Footprint::within(id, outer.as_ref().map(|outer| &*outer.footprint))?;
        // They are gone if bpffs was not the one that the last daemon saw.
        fs::create_dir_all(footprint.pins())?;
        let listeners =
            self.vault.as_ref().and_then(|vault| Listeners::from_descriptors(vault.take(id)?));
        let inherited = Some((legacy.take_pins(id), listeners));
        let network = self.network_of(namespace)?;
        if let Origin::Attached(place) = &mut record.origin {
            // If its own has gone it is served in ours, and a new one may be given the old inode.
            place.network = network.inode;
        }
        let sandbox = Sandbox::new(
            self,
            Parts { footprint: footprint.into(), record, outer, network, inherited },
        )?;
        self.sandboxes.write().insert(id, sandbox.into());
        Ok(())
    }

    pub(super) fn keep_doors(&self, id: SandboxId, listeners: &Listeners) {
        self.vault.iter().for_each(|vault| vault.keep(id, &listeners.descriptors()));
    }

    pub(super) fn discard_doors(&self, id: SandboxId) {
        self.vault.iter().for_each(|vault| vault.discard(id));
    }
}

/// Where this release pins its maps, unless another has left some.
fn own_maps() -> Result<PathBuf> {
    let maps = Path::new(host::BPFFS).join(format!("{MAPS}{LAYOUT}"));
    ensure!(
        map_directories().all(|other| other == maps),
        "another release of egresswall has left maps that this one cannot use. Start that \
         release, or end all its sandboxes with `egresswall daemon --remove`"
    );
    Ok(maps)
}

fn map_directories() -> impl Iterator<Item = PathBuf> {
    let entries = fs::read_dir(host::BPFFS).into_iter().flatten().flatten();
    entries
        .filter(|entry| entry.file_name().to_string_lossy().starts_with(MAPS))
        .map(|entry| entry.path())
}

/// Removes all that a daemon has left: it ends each `run` sandbox and frees each attached one.
pub fn remove_all() -> Result<usize> {
    let recorded = Footprint::recorded();
    recorded.iter().try_for_each(Footprint::remove)?;
    Footprint::sweep();
    for maps in map_directories() {
        fs::remove_dir_all(&maps).with_context(|| format!("cannot remove {}", maps.display()))?;
    }
    Ok(recorded.len())
}
