//! What one sandbox has earned by looking names up.
//!
//! Answers and the time go in, and the [`Change`]s that the kernel's maps need come out. There is
//! no I/O and no clock here. Times count from any fixed moment.

mod holders;
mod review;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use agent_common::Address;
use foldhash::HashMap;

use self::holders::Holders;
pub use self::review::Pair;
use crate::policy::{Name, Ports};

/// How long a pin outlives its answer's TTL. Many clients keep an address longer than they may.
pub const GRACE: Duration = Duration::from_secs(15 * 60);
/// How long before it lapses a pin comes up for renewal.
pub const NOTICE: Duration = Duration::from_secs(60);
/// How many (name, address) pairs a sandbox may hold from lookups.
pub const QUOTA: usize = 16_384;

/// The expiry of a pin from the hosts file: a century, which still fits 64 bits of nanoseconds.
/// Such a pin is never evicted.
pub const NEVER: Duration = Duration::from_secs(100 * 365 * 24 * 60 * 60);
/// The kernel reports use by address, so one busy address would keep all its names alive for good.
const RENEWED_PER_ADDRESS: usize = 64;

/// The CNAME targets by which a name led to an address. A later policy may deny one.
pub type Via = Arc<[Name]>;

/// One write to the kernel's maps.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Change {
    PinName {
        name: Name,
        address: Address,
        ports: Ports,
        expires: Duration,
    },
    /// `ports` is the union over the address's names. `rewrite` says that it was pinned before.
    PinAddress {
        address: Address,
        ports: Ports,
        expires: Duration,
        rewrite: bool,
    },
    UnpinName {
        name: Name,
        address: Address,
    },
    UnpinAddress {
        address: Address,
    },
}

impl Change {
    fn of_address(address: Address, union: Option<(Ports, Duration)>, rewrite: bool) -> Self {
        match union {
            Some((ports, expires)) => Self::PinAddress { address, ports, expires, rewrite },
            None => Self::UnpinAddress { address },
        }
    }
}

/// Orders pins by when a client was last given them.
type Serial = u64;

struct Pin {
    name: Name,
    via: Via,
    address: Address,
    /// Empty for a name that is only remembered, which the kernel never hears of.
    ports: Ports,
    expires: Duration,
    /// The serial that it had when `expires` was last moved.
    written: Serial,
    /// When [`Pins::advance`] must next look at it.
    due: Duration,
}

/// One sandbox's pins. Only `review` and the operations that list them walk them.
#[derive(Default)]
pub struct Pins {
    next: Serial,
    generation: u64,
    pins: BTreeMap<Serial, Pin>,
    serials: HashMap<(Name, Address), Serial>,
    by_address: BTreeSet<(u128, Serial)>,
    /// These two leave out the hosts file.
    by_age: BTreeSet<Serial>,
    by_due: BTreeSet<(Duration, Serial)>,
    holders: HashMap<Address, Holders>,
}

impl Pins {
    /// Notes that the sandbox is being told that `name` is at `address`, until `stale`.
    ///
    /// The pair becomes the most recent, and its life is never shortened. Telling the same again
    /// changes nothing in the kernel. With `quota` pairs held, a new one replaces the oldest.
    pub fn pin(
        &mut self,
        name: &Name,
        via: &Via,
        address: Address,
        ports: Ports,
        stale: Duration,
        quota: usize,
    ) -> Vec<Change> {
        let mut changes = Vec::new();
        self.next += 1;
        let (expires, via) = (stale + GRACE, via.clone());
        let mut pin = Pin {
            name: name.clone(),
            via,
            address,
            ports,
            expires,
            written: self.next,
            due: expires - NOTICE,
        };
        let old = self.serial(name, address).map(|serial| self.take(serial));
        match &old {
            // A lookup must not narrow what the hosts file, which may be private, has opened.
            Some(old) if old.expires == NEVER => {
                (pin.ports, pin.via, pin.expires) = (old.ports.clone(), Via::default(), NEVER);
            }
            Some(old) if old.expires >= expires => {
                (pin.expires, pin.written, pin.due) = (old.expires, old.written, old.due);
            }
            Some(_) => {}
            None => {
                self.generation += 1;
                // Room is made first, so that the kernel never holds more than the quota.
                if self.by_age.len() >= quota
                    && let Some(&oldest) = self.by_age.first()
                {
                    self.remove(oldest, &mut changes);
                }
            }
        }
        self.account(old.as_ref(), Some(&pin), &mut changes);
        self.put(self.next, pin);
        changes
    }

    /// Drops a pair, such as one that the kernel would not take.
    pub fn forget(&mut self, name: &Name, address: Address) -> Vec<Change> {
        let mut changes = Vec::new();
        if let Some(serial) = self.serial(name, address) {
            self.remove(serial, &mut changes);
        }
        changes
    }

    /// Keeps the fact that `address` was in use, which the kernel forgets when its pin is rewritten.
    pub fn note_use(&mut self, address: Address) {
        if let Some(holders) = self.holders.get_mut(&address) {
            holders.used = self.next;
        }
    }

    /// Drops what has lapsed, and lists the pairs in use that soon will, each once.
    ///
    /// Call it more often than every [`NOTICE`].
    pub fn advance(
        &mut self,
        now: Duration,
        was_used: impl Fn(Address) -> bool,
    ) -> (Vec<Change>, Vec<(Name, Address)>) {
        let (mut changes, mut renew) = (Vec::new(), Vec::new());
        while let Some(&(due, serial)) = self.by_due.first()
            && due <= now
        {
            if due == self.pins[&serial].expires {
                self.remove(serial, &mut changes);
                continue;
            }
            let recent = self
                .serials_at(self.pins[&serial].address)
                .take(RENEWED_PER_ADDRESS)
                .any(|s| s == serial);
            let mut pin = self.take(serial);
            if recent
                && !pin.ports.is_empty()
                && (self.holders[&pin.address].used > pin.written || was_used(pin.address))
            {
                renew.push((pin.name.clone(), pin.address));
            }
            pin.due = pin.expires;
            self.put(serial, pin);
        }
        self.serials.shrink_to(2 * self.serials.len());
        self.holders.shrink_to(2 * self.holders.len());
        (changes, renew)
    }

    /// The names that led to `address`, most recent first.
    pub fn names_at(&self, address: Address) -> impl Iterator<Item = &Name> {
        self.serials_at(address).map(|serial| &self.pins[&serial].name)
    }

    /// The pairs that lookups have opened, each with its expiry.
    pub fn earned(&self) -> impl Iterator<Item = (Name, Address, Duration)> {
        let open = self.pins.values().filter(|pin| pin.expires != NEVER && !pin.ports.is_empty());
        open.map(|pin| (pin.name.clone(), pin.address, pin.expires))
    }

    /// The pairs that were reached by way of aliases.
    pub fn aliased(&self) -> impl Iterator<Item = (Name, Address, Via)> {
        let aliased = self.pins.values().filter(|pin| !pin.via.is_empty());
        aliased.map(|pin| (pin.name.clone(), pin.address, pin.via.clone()))
    }

    /// Gives a pair that was taken over its aliases back. They count from the next review.
    pub fn recall(&mut self, name: &Name, address: Address, via: Via) {
        let pin = self.serial(name, address).and_then(|serial| self.pins.get_mut(&serial));
        if let Some(pin) = pin.filter(|pin| pin.expires != NEVER) {
            pin.via = via;
        }
    }

    /// What the pair opens, if it is held and has not lapsed.
    pub fn ports(&self, name: &Name, address: Address, now: Duration) -> Option<&Ports> {
        let pin = &self.pins[&self.serial(name, address)?];
        (now < pin.expires).then_some(&pin.ports)
    }

    /// What all the names at `address` open, as the kernel has it.
    pub fn ports_at(&self, address: Address, now: Duration) -> Ports {
        let union = self.holders.get(&address).and_then(Holders::union);
        union.filter(|&(_, expires)| now < expires).unwrap_or_default().0
    }

    /// Moves whenever a pair comes or goes. While it stands still, what was pinned still is.
    pub fn generation(&self) -> u64 {
        self.generation
    }

    /// The number of pairs.
    pub fn count(&self) -> usize {
        self.pins.len()
    }

    fn serial(&self, name: &Name, address: Address) -> Option<Serial> {
        self.serials.get(&(name.clone(), address)).copied()
    }

    fn serials_at(&self, address: Address) -> impl Iterator<Item = Serial> {
        let bits = address.to_bits();
        self.by_address.range((bits, 0)..=(bits, Serial::MAX)).rev().map(|&(_, serial)| serial)
    }

    fn put(&mut self, serial: Serial, pin: Pin) {
        if pin.expires != NEVER {
            self.by_age.insert(serial);
            self.by_due.insert((pin.due, serial));
        }
        self.by_address.insert((pin.address.to_bits(), serial));
        self.serials.insert((pin.name.clone(), pin.address), serial);
        self.pins.insert(serial, pin);
    }

    fn take(&mut self, serial: Serial) -> Pin {
        let pin = self.pins.remove(&serial).expect("the indexes hold only live serials");
        self.by_age.remove(&serial);
        self.by_due.remove(&(pin.due, serial));
        self.by_address.remove(&(pin.address.to_bits(), serial));
        self.serials.remove(&(pin.name.clone(), pin.address));
        pin
    }

    fn remove(&mut self, serial: Serial, changes: &mut Vec<Change>) {
        self.generation += 1;
        let pin = self.take(serial);
        self.account(Some(&pin), None, changes);
    }

    /// Works out what the kernel must be told when one pair goes from `old` to `new`.
    fn account(&mut self, old: Option<&Pin>, new: Option<&Pin>, changes: &mut Vec<Change>) {
        let [old, new] = [old, new].map(|pin| pin.filter(|pin| !pin.ports.is_empty()));
        let Some(pin) = new.or(old) else { return };
        if old
            .zip(new)
            .is_some_and(|(old, new)| old.ports == new.ports && old.expires == new.expires)
        {
            return;
        }
        let (name, address) = (pin.name.clone(), pin.address);
        let holders = self.holders.entry(address).or_default();
        let before = holders.union();
        // A restarted engine finds addresses by their names, so a name comes first and goes last.
        if let Some(new) = new {
            holders.add(&new.ports, new.expires);
            changes.push(Change::PinName {
                name: name.clone(),
                address,
                ports: new.ports.clone(),
                expires: new.expires,
            });
        }
        if let Some(old) = old {
            holders.remove(&old.ports);
        }
        let after = holders.union();
        if after.is_none() {
            self.holders.remove(&address);
        }
        if after != before {
            changes.push(Change::of_address(address, after, before.is_some()));
        }
        if new.is_none() {
            changes.push(Change::UnpinName { name, address });
        }
    }
}
