//! Keeps for the next daemon what the kernel does not hold: the aliases that led to each pin, and
//! for a namespace, whose nftables table has no names, the pins themselves.

use std::io;
use std::net::IpAddr;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use agent_common::Address;
use tokio::task::JoinSet;

use super::Names;
use super::ledger::Ledger;
use crate::datapath::Namespace;
use crate::engine::{self, Footprint};
use crate::pins::Via;
use crate::policy::Name;

/// Between two writes of the file.
const PAUSE: Duration = Duration::from_secs(1);

type Saved = Vec<(String, IpAddr, Duration)>;
type SavedAliases = Vec<(String, IpAddr, Vec<String>)>;

fn file(namespace: &Namespace) -> PathBuf {
    Footprint::without_cgroup(namespace.sandbox).directory.join("pins.json")
}

/// The last daemon's pairs, each with its expiry on the boot clock.
pub(super) fn restore(namespace: &Namespace) -> Vec<(Name, Address, Duration)> {
    // A container's files outlast its namespace, and the boot too.
    let saved = namespace.has_table().then(|| engine::restore::<Saved>(&file(namespace)).ok());
    let pairs = saved.flatten().into_iter().flatten();
    pairs
        .filter_map(|(name, ip, expires)| {
            Some((Name::from_ascii(name.as_bytes())?, ip.into(), expires))
        })
        .collect()
}

/// Writes them down now, and after each change.
pub(super) async fn keep(ledger: Arc<Ledger>) {
    let Some(file) = ledger.guard.namespace().map(file) else { return };
    loop {
        let pairs = ledger.earned().into_iter();
        let saved: Saved =
            pairs.map(|(name, at, expires)| (name.to_string(), at.into(), expires)).collect();
        if let Err(error) = engine::save(&file, &saved) {
            tracing::debug!("after a restart, names will have to be looked up again: {error:#}");
        }
        tokio::join!(ledger.written.notified(), tokio::time::sleep(PAUSE));
    }
}

impl Names {
    /// Takes in the aliases that the last daemon left in `directory`, and keeps them for the next.
    pub fn keep_aliases(
        self: &Arc<Self>,
        directory: &Path,
        tasks: &mut JoinSet<()>,
    ) -> io::Result<()> {
        let file = directory.join("aliases.json");
        if let Ok(saved) = engine::restore::<SavedAliases>(&file) {
            let name = |text: String| Name::from_ascii(text.as_bytes());
            let pairs = saved.into_iter().filter_map(|(owner, ip, via)| {
                Some((name(owner)?, ip.into(), via.into_iter().filter_map(name).collect()))
            });
            self.ledger.recall(pairs.collect())?;
        }
        *self.aliases_file.lock() = Some(file);
        let names = self.clone();
        tasks.spawn(async move {
            loop {
                names.ledger.followed.notified().await;
                let start = Instant::now();
                names.save_aliases();
                // A great many must not keep the engine busy.
                tokio::time::sleep((PAUSE / 50).max(50 * start.elapsed())).await;
            }
        });
        Ok(())
    }

    pub fn save_aliases(&self) {
        let file = self.aliases_file.lock();
        let Some((file, pairs)) = file.as_ref().zip(self.ledger.aliased()) else { return };
        let texts = |via: Via| via.iter().map(Name::to_string).collect();
        let saved: SavedAliases = pairs
            .into_iter()
            .map(|(name, at, via)| (name.to_string(), at.into(), texts(via)))
            .collect();
        if let Err(error) = engine::save(file, &saved) {
            tracing::warn!("after a restart, a new deny rule may miss an alias: {error:#}");
        }
    }
}
