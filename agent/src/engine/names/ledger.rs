//! A sandbox's policy and pins, kept in step with the kernel's maps.

use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use agent_common::Address;
use foldhash::HashSet;
use parking_lot::{Mutex, RwLock};
use rustix::time::{ClockId, clock_gettime};
use socket2::{Domain, Socket, Type};
use tokio::sync::{Notify, watch};

use super::hosts::Hosts;
use super::share::{POOL, Share};
use super::{HostFiles, outbound};
use crate::datapath::Guard;
use crate::dns::denied_hop;
use crate::pins::{Change, NEVER, Pair, Pins, Via};
use crate::policy::{Mode, Name, Policy, Ports, Provenance, Refusal};

pub(super) struct Ledger {
    pub(super) guard: Arc<Guard>,
    /// Replaced only while `books` is held, so that no pin is written on an old policy's word.
    policy: RwLock<Arc<Policy>>,
    namespace: RwLock<Option<Arc<OwnedFd>>>,
    /// Held while the maps are written, so that they see the changes in order, and so that nobody
    /// takes a pin for granted before it is there.
    books: Mutex<Books>,
    /// A copy of the pins' own, which a cached answer reads without the lock.
    generation: AtomicU64,
    reviewed: watch::Sender<()>,
    /// Hears of each change to the kernel's pins.
    pub(super) written: Notify,
    /// Hears of each new pin, once any has been reached by way of aliases.
    pub(super) followed: Notify,
}

struct Books {
    pins: Pins,
    share: Share<'static>,
    hosts: Hosts,
    own_addresses: Vec<Address>,
    has_had_aliases: bool,
}

/// The kernel's clock for pins. It counts time asleep.
pub(super) fn now() -> Duration {
    clock_gettime(ClockId::Boottime).try_into().unwrap_or_default()
}

impl Ledger {
    pub(super) fn new(policy: Arc<Policy>, guard: Arc<Guard>) -> Self {
        let books = Books {
            pins: Pins::default(),
            share: Share::new(&POOL),
            hosts: Hosts::default(),
            own_addresses: Vec::new(),
            has_had_aliases: false,
        };
        Self {
            guard,
            policy: policy.into(),
            namespace: RwLock::default(),
            books: books.into(),
            generation: AtomicU64::new(0),
            reviewed: watch::Sender::default(),
            written: Notify::new(),
            followed: Notify::new(),
        }
    }

    /// The policy in force now.
    pub(super) fn policy(&self) -> Arc<Policy> {
        self.policy.read().clone()
    }

    /// Hears of each new policy or host, once the pins agree with it.
    pub(super) fn changes(&self) -> watch::Receiver<()> {
        self.reviewed.subscribe()
    }

    /// A non-blocking socket in the sandbox's network namespace.
    pub(super) fn socket(&self, domain: Domain, kind: Type) -> io::Result<Socket> {
        let namespace = self.namespace.read().clone();
        let socket = outbound::socket(namespace.as_deref(), domain, kind)?;
        self.guard.exempt(&socket).map(|()| socket)
    }

    pub(super) fn set_policy(&self, policy: Arc<Policy>) -> io::Result<()> {
        let mut books = self.books.lock();
        // Freed after the lock on it, since a large policy takes a while.
        let _old = std::mem::replace(&mut *self.policy.write(), policy);
        self.review(&mut books, Vec::new())
    }

    pub(super) fn set_host(&self, host: &HostFiles) -> io::Result<()> {
        let mut books = self.books.lock();
        self.namespace.write().clone_from(&host.namespace);
        (books.hosts, books.own_addresses) = (Hosts::new(&host.hosts), host.own_addresses.clone());
        self.review(&mut books, Vec::new())
    }

    pub(super) fn adopt(&self, mut pairs: Vec<(Name, Address, Duration)>) -> io::Result<()> {
        // The nearest thing to the order in which they were given out.
        pairs.sort_by_key(|&(.., expires)| expires);
        self.review(&mut self.books.lock(), pairs)
    }

    /// Judges pairs that were taken over again, with the aliases that had led to them.
    pub(super) fn recall(&self, aliased: Vec<(Name, Address, Via)>) -> io::Result<()> {
        let books = &mut *self.books.lock();
        books.has_had_aliases = true;
        aliased.into_iter().for_each(|(name, address, via)| books.pins.recall(&name, address, via));
        self.review(books, Vec::new())
    }

    /// Opens what the policy allows `name` at `address`. The outer error is the kernel's.
    pub(super) fn pin(
        &self,
        name: &Name,
        via: &Via,
        address: Address,
        stale: Duration,
    ) -> io::Result<Result<(), Refusal>> {
        let books = &mut *self.books.lock();
        let pair = Pair { name, via, address, expires: stale };
        let (ports, verdict) = judge(&self.policy.read(), &books.own_addresses, &pair);
        let Some(ports) = ports else { return Ok(verdict) };
        let changes = books.pins.pin(name, via, address, ports, stale, books.share.quota());
        books.has_had_aliases |= !via.is_empty();
        if books.has_had_aliases {
            self.followed.notify_one();
        }
        self.write(books, changes).map(|()| verdict)
    }

    /// Drops what has lapsed, and returns what should be looked up again.
    pub(super) fn advance(&self) -> Vec<(Name, Address)> {
        let books = &mut *self.books.lock();
        let (changes, due) = books.pins.advance(now(), |address| self.guard.was_used(address));
        if let Err(error) = self.write(books, changes) {
            tracing::warn!(%error, "an address is closed until it is looked up again");
        }
        due
    }

    pub(super) fn generation(&self) -> u64 {
        self.generation.load(Ordering::Acquire)
    }

    pub(super) fn names_at(&self, address: Address, most: usize) -> Vec<Name> {
        self.books.lock().pins.names_at(address).take(most).cloned().collect()
    }

    pub(super) fn ports(&self, name: &Name, address: Address) -> Option<Ports> {
        self.books.lock().pins.ports(name, address, now()).cloned()
    }

    /// What all the names at `address` open.
    pub(super) fn ports_at(&self, address: Address) -> Ports {
        self.books.lock().pins.ports_at(address, now())
    }

    /// The pairs that lookups have opened, each with its expiry.
    pub(super) fn earned(&self) -> Vec<(Name, Address, Duration)> {
        self.books.lock().pins.earned().collect()
    }

    /// The pairs that were reached by way of aliases, unless none ever was.
    pub(super) fn aliased(&self) -> Option<Vec<(Name, Address, Via)>> {
        let books = self.books.lock();
        books.has_had_aliases.then(|| books.pins.aliased().collect())
    }

    pub(super) fn is_own(&self, address: Address) -> bool {
        self.books.lock().own_addresses.contains(&address)
    }

    pub(super) fn count(&self) -> usize {
        self.books.lock().pins.count()
    }

    /// Judges every pair, those of the hosts file and those `found` in the kernel.
    fn review(&self, books: &mut Books, found: Vec<(Name, Address, Duration)>) -> io::Result<()> {
        let (policy, now) = (self.policy(), now());
        let entries = books.hosts.entries(&policy);
        let listed: HashSet<_> = entries.iter().map(|(name, address)| (name, *address)).collect();
        let found =
            entries.iter().map(|(name, address)| (name.clone(), *address, NEVER)).chain(found);
        let changes = books.pins.review(found, |pair| {
            let stands = if pair.expires == NEVER {
                listed.contains(&(pair.name, pair.address))
            } else {
                now < pair.expires
            };
            // A refusal is logged if and when something connects.
            stands.then(|| judge(&policy, &books.own_addresses, &pair).0)?
        });
        let written = self.write(books, changes);
        self.reviewed.send_replace(());
        written
    }

    /// Makes every change that it can, closes what the rest were about, and returns the first failure.
    fn write(&self, books: &mut Books, changes: Vec<Change>) -> io::Result<()> {
        if !changes.is_empty() {
            self.written.notify_one();
        }
        let mut failed = Vec::new();
        for change in changes {
            match change {
                Change::PinName { name, address, ports, expires } => {
                    let written = self.guard.pin_name(&name, address, &ports, expires);
                    failed.extend(written.err().map(|error| (Some(name), address, error)));
                }
                Change::PinAddress { address, ports, expires, rewrite } => {
                    if rewrite && self.guard.was_used(address) {
                        books.pins.note_use(address);
                    }
                    let written = self.guard.pin_address(address, &ports, expires);
                    failed.extend(written.err().map(|error| (None, address, error)));
                }
                Change::UnpinName { name, address } => self.guard.unpin_name(&name, address),
                Change::UnpinAddress { address } => self.guard.unpin_address(address),
            }
        }
        // What the kernel kept in place of a failed write may be wider than the policy is now.
        let mut written = Ok(());
        for (name, address, error) in failed {
            written = written
                .and(Err(io::Error::new(error.kind(), format!("cannot pin {address}: {error}"))));
            if let Some(name) = name {
                let changes = books.pins.forget(&name, address);
                written = written.and(self.write(books, changes));
                continue;
            }
            self.guard.unpin_address(address);
            for name in books.pins.names_at(address).cloned().collect::<Vec<_>>() {
                self.guard.unpin_name(&name, address);
                books.pins.forget(&name, address);
            }
        }
        books.share.hold(books.pins.count());
        self.generation.store(books.pins.generation(), Ordering::Release);
        written
    }
}

/// The ports to hold the pair with, if it is to be held, and the verdict. Audit mode remembers a
/// refused pair, and opens nothing for it.
fn judge(
    policy: &Policy,
    own_addresses: &[Address],
    pair: &Pair<'_>,
) -> (Option<Ports>, Result<(), Refusal>) {
    let provenance = Provenance {
        hosts_file: pair.expires == NEVER,
        own_address: own_addresses.contains(&pair.address),
    };
    let ports = match denied_hop(policy, pair.via) {
        Some((_, refusal)) => Err(refusal),
        None => policy.network.pin(pair.name, pair.address, provenance),
    };
    match ports {
        Ok(ports) => (Some(ports), Ok(())),
        Err(refusal) => ((policy.mode == Mode::Audit).then(Ports::default), Err(refusal)),
    }
}
