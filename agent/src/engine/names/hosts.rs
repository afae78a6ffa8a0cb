//! The hosts file, whose names no client will ask the resolver for.

use std::sync::{Arc, Weak};

use agent_common::Address;
use parking_lot::Mutex;

use crate::dns::hosts_entries;
use crate::policy::{Mode, Name, Policy};

/// A hosts file with more allowed names than twice this at loopback is a block list, seen through
/// a wildcard. People put their own lines before or after such a list, so only its ends are pinned.
const BLOCK_LIST_END: usize = 512;

/// The text is kept for the next policy. It can be megabytes, so sandboxes share equal ones.
#[derive(Default)]
pub(super) struct Hosts(Arc<str>);

impl Hosts {
    pub(super) fn new(text: &str) -> Self {
        static KNOWN: Mutex<Vec<Weak<str>>> = Mutex::new(Vec::new());
        let mut known = KNOWN.lock();
        known.retain(|known| known.strong_count() > 0);
        let shared = known.iter().filter_map(Weak::upgrade).find(|known| **known == *text);
        Self(shared.unwrap_or_else(|| {
            let text = Arc::from(text);
            known.push(Arc::downgrade(&text));
            text
        }))
    }

    /// The entries to pin. A line's first name, the canonical one, comes last, as the most recent.
    pub(super) fn entries(&self, policy: &Policy) -> Vec<(Name, Address)> {
        let audit = policy.mode == Mode::Audit;
        let (mut loopback, mut entries): (Vec<_>, Vec<_>) = hosts_entries(&self.0)
            .filter(|(name, address)| {
                (audit && !address.is_loopback()) || policy.network.lookup(name).is_ok()
            })
            .partition(|(_, address)| address.is_loopback());
        if loopback.len() > 2 * BLOCK_LIST_END {
            loopback.drain(BLOCK_LIST_END..loopback.len() - BLOCK_LIST_END);
        }
        entries.extend(loopback);
        entries.reverse();
        entries
    }
}
