//! What the last engine left in pinned maps. It stays in force until ours has replaced it.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use agent_common::Address;
use agent_common::maps::{PortKey, PrefixKey, SandboxId};
use aya::maps::lpm_trie::Key;

use super::c_text;
use super::maps::Maps;
use crate::policy::Name;

/// With its expiry on the boot clock.
pub type InheritedPin = (Name, Address, Duration);

pub struct Legacy {
    maps: Arc<Maps>,
    prefixes: Vec<Key<PrefixKey>>,
    ports: Vec<Key<PortKey>>,
    pins: HashMap<SandboxId, Vec<InheritedPin>>,
}

impl Legacy {
    pub(super) fn survey(maps: Arc<Maps>) -> Self {
        let prefixes: Vec<_> = maps.prefixes.lock().keys().flatten().collect();
        let ports: Vec<_> = maps.ports.lock().keys().flatten().collect();
        let tables = prefixes.iter().map(|key| key.data().table);
        let mut last_id = tables.chain(ports.iter().map(|key| key.data().set)).max().unwrap_or(0);
        let mut pins: HashMap<_, Vec<_>> = HashMap::new();
        for (key, pin) in maps.names.lock().iter().flatten() {
            // An empty set of ports has an id and no entries.
            last_id = last_id.max(pin.ports);
            let expires = Duration::from_nanos(pin.expires);
            let name = Name::from_ascii(c_text(&key.name));
            pins.entry(key.pin.sandbox)
                .or_default()
                .extend(name.map(|name| (name, key.pin.address, expires)));
        }
        let sets = maps.prefixes.lock().iter().flatten().map(|(_, set)| set).max();
        maps.last_id.store(last_id.max(sets.unwrap_or(0)), Ordering::Relaxed);
        Self { maps, prefixes, ports, pins }
    }

    pub fn take_pins(&mut self, sandbox: SandboxId) -> Vec<InheritedPin> {
        self.pins.remove(&sandbox).unwrap_or_default()
    }

    /// Removes the old tables, and all that belongs to no sandbox that was taken over.
    pub fn clear(self, is_ours: impl Fn(SandboxId) -> bool) {
        macro_rules! remove_others {
            ($map:ident, $sandbox:expr) => {
                let mut map = self.maps.$map.lock();
                let keys: Vec<_> =
                    map.keys().flatten().filter(|key| !is_ours($sandbox(*key))).collect();
                keys.iter().for_each(|key| drop(map.remove(key)));
            };
        }
        use agent_common::maps::{NameKey, PinKey};
        use agent_common::report::Kind;
        remove_others!(names, |key: NameKey| key.pin.sandbox);
        remove_others!(pins, |key: PinKey| key.sandbox);
        remove_others!(logged, |key: Kind| key.sandbox);
        remove_others!(budgets, std::convert::identity);
        remove_others!(deadlines, std::convert::identity);
        remove_others!(relayed, std::convert::identity);
        self.prefixes.iter().for_each(|key| drop(self.maps.prefixes.lock().remove(key)));
        self.ports.iter().for_each(|key| drop(self.maps.ports.lock().remove(key)));
    }
}
