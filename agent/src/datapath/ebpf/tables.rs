//! One sandbox's entries in the two longest-prefix maps: address tables and port sets.

use std::collections::HashMap;
use std::io;
use std::ops::RangeInclusive;
use std::sync::Arc;

use agent_common::Address;
use agent_common::maps::{PortKey, PrefixKey};
use aya::maps::lpm_trie::Key;
use parking_lot::Mutex;

use super::maps::{Maps, io_error};
use crate::policy::Ports;

/// The entries that a sandbox's port sets may take. A single port takes one.
const MAX_PORT_ENTRIES: usize = 1 << 19;

/// Pins and prefixes name their ports by the id of a set, since most share the same few.
pub struct PortSets {
    maps: Arc<Maps>,
    written: Mutex<Written>,
}

#[derive(Default)]
struct Written {
    ids: HashMap<Ports, u32>,
    keys: Vec<Key<PortKey>>,
}

impl PortSets {
    pub fn new(maps: Arc<Maps>) -> Self {
        Self { maps, written: Mutex::default() }
    }

    /// The id of a set, which is in the kernel when this returns.
    pub fn id(&self, ports: &Ports) -> io::Result<u32> {
        let mut written = self.written.lock();
        if let Some(&id) = written.ids.get(ports) {
            return Ok(id);
        }
        let id = self.maps.new_id()?;
        for (protocol, range, access) in ports.ranges() {
            for (port, bits) in blocks(range) {
                if written.keys.len() == MAX_PORT_ENTRIES {
                    return Err(io::Error::other(
                        "the policy has too many different sets of ports",
                    ));
                }
                let key = Key::new(48 + bits, PortKey::new(id, protocol as u8, port));
                self.maps.ports.lock().insert(&key, &access.0, 0).map_err(io_error)?;
                written.keys.push(key);
            }
        }
        written.ids.insert(ports.clone(), id);
        Ok(id)
    }
}

impl Drop for PortSets {
    fn drop(&mut self) {
        for key in &self.written.get_mut().keys {
            self.maps.ports.lock().remove(key).ok();
        }
    }
}

/// Splits a range into aligned blocks, each a first port and the length of its prefix.
fn blocks(range: RangeInclusive<u16>) -> impl Iterator<Item = (u16, u32)> {
    let (mut next, end) = (u32::from(*range.start()), u32::from(*range.end()) + 1);
    std::iter::from_fn(move || {
        let free_bits = next.trailing_zeros().min((end - next).checked_ilog2()?);
        let first = next as u16;
        next += 1 << free_bits;
        Some((first, 16 - free_bits))
    })
}

/// Prefixes with a port set each. They leave the kernel when this is dropped.
pub struct Table {
    maps: Arc<Maps>,
    id: u32,
    keys: Vec<Key<PrefixKey>>,
}

impl Table {
    pub fn write(
        maps: &Arc<Maps>,
        entries: impl IntoIterator<Item = io::Result<(Address, u8, u32)>>,
    ) -> io::Result<Self> {
        let mut table = Self { maps: maps.clone(), id: maps.new_id()?, keys: Vec::new() };
        for entry in entries {
            let (address, bits, ports) = entry?;
            let key = Key::new(32 + u32::from(bits), PrefixKey { table: table.id, address });
            maps.prefixes.lock().insert(&key, &ports, 0).map_err(io_error)?;
            table.keys.push(key);
        }
        Ok(table)
    }

    /// 0 for an empty table, which spares the programs the lookup.
    pub fn id(&self) -> u32 {
        if self.keys.is_empty() { 0 } else { self.id }
    }
}

impl Drop for Table {
    fn drop(&mut self) {
        for key in &self.keys {
            self.maps.prefixes.lock().remove(key).ok();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::blocks;

    #[test]
    fn blocks_cover_a_range_exactly() {
        assert_eq!(blocks(0..=65535).collect::<Vec<_>>(), [(0, 0)]);
        assert_eq!(blocks(443..=443).collect::<Vec<_>>(), [(443, 16)]);
        for range in [1..=65535, 8000..=8099, 65535..=65535, 0..=0, 3..=65534] {
            let mut covered = Vec::new();
            for (first, bits) in blocks(range.clone()) {
                let size = 1_u32 << (16 - bits);
                assert_eq!(u32::from(first) % size, 0);
                covered.extend((0..size).map(|offset| first + offset as u16));
            }
            assert_eq!(covered, range.collect::<Vec<_>>());
        }
    }
}
