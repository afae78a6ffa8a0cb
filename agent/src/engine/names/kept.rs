//! Keeps a namespace's pins for the next daemon, since its nftables table holds no names.

use std::net::IpAddr;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use agent_common::Address;

use super::ledger::Ledger;
use crate::datapath::Namespace;
use crate::engine::{self, Footprint};
use crate::policy::Name;

/// Between two writes of the file.
const PAUSE: Duration = Duration::from_secs(1);

type Saved = Vec<(String, IpAddr, Duration)>;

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
