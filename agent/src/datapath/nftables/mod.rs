//! The back end that needs no eBPF: one table guards the engine's whole network namespace.
//!
//! The table belongs to no socket, so it stays as it is when the engine dies.

mod batch;
mod expressions;
#[cfg(any(test, feature = "fuzz"))]
pub(crate) mod fuzz;
mod gaps;
mod netlink;
mod packets;
mod refusals;
mod rule;
mod ruleset;
pub(super) mod segments;

use std::collections::HashMap;
use std::hash::{BuildHasher, RandomState};
use std::io;
use std::net::SocketAddr;
use std::os::fd::OwnedFd;
use std::os::unix::fs::MetadataExt;
use std::time::Duration;

use agent_common::Address;
use agent_common::maps::SandboxId;
use agent_common::report::Report;
use parking_lot::Mutex;
use rustix::time::{ClockId, clock_gettime};

use self::batch::Batch;
use self::netlink::Netlink;
use self::packets::Packets;
pub(super) use self::refusals::RefusalTable;
use self::rule::{FAMILIES, Family, Set};
pub use self::ruleset::DOCKER_RESOLVER;
use self::ruleset::{ENGINE_MARK, Plan};
use super::{Asker, Error, Surroundings};
use crate::policy::{Mode, Policy, Ports};

const TABLE: &str = "egresswall";

pub struct Namespace {
    pub sandbox: SandboxId,
    has_docker_resolver: bool,
    table: Mutex<Table>,
    packets: Mutex<Packets>,
}

/// What the kernel has, or will have once there is a plan.
struct Table {
    netlink: Netlink,
    plan: Option<Plan>,
    rules: usize,
    port_sets: Vec<Ports>,
    /// The index of each one's ports, and its expiry on the boot clock.
    pins: HashMap<Address, (usize, Duration)>,
}

fn time_until(expires: Duration) -> Duration {
    expires.saturating_sub(clock_gettime(ClockId::Boottime).try_into().unwrap_or_default())
}

impl Table {
    /// Replaces all rules and pins in one step.
    fn write(&mut self) -> io::Result<()> {
        let Some(plan) = &self.plan else { return Ok(()) };
        let mut batch = Batch::new(TABLE);
        batch.clear_table();
        for family in FAMILIES {
            batch.set(Set::Used(family));
            let mut members = vec![Vec::new(); self.port_sets.len()];
            for (&address, &(index, expires)) in &self.pins {
                if Family::of(address) == family {
                    members[index].push((address, time_until(expires)));
                }
            }
            for (index, members) in members.iter().enumerate() {
                batch.set(Set::Pins(family, index));
                batch.insert(Set::Pins(family, index), members);
            }
        }
        let chains = plan.chains(&self.port_sets);
        batch.chains(&chains);
        batch.commit(&mut self.netlink)?;
        self.rules = chains.iter().map(|chain| chain.rules.len()).sum();
        Ok(())
    }

    fn set_pin(&mut self, address: Address, pin: Option<(usize, Duration)>) -> io::Result<()> {
        let (mut batch, family) = (Batch::new(TABLE), Family::of(address));
        if let Some(&(index, _)) = self.pins.get(&address) {
            batch.remove(Set::Pins(family, index), address);
        }
        if let Some((index, expires)) = pin {
            batch.insert(Set::Pins(family, index), &[(address, time_until(expires))]);
        }
        let written = if self.plan.is_some() { batch.commit(&mut self.netlink) } else { Ok(()) };
        match pin {
            Some(pin) if written.is_ok() => self.pins.insert(address, pin),
            Some(_) => None,
            None => self.pins.remove(&address),
        };
        written
    }
}

impl Namespace {
    /// For the calling thread's network namespace. Nothing changes there before `configure`.
    pub fn open(sandbox: SandboxId, has_docker_resolver: bool) -> Result<Self, Error> {
        let netlink = Netlink::open().map_err(Error::Namespace)?;
        let (plan, rules, port_sets, pins) = Default::default();
        Ok(Self {
            sandbox,
            has_docker_resolver,
            table: Table { netlink, plan, rules, port_sets, pins }.into(),
            packets: Packets::listen().map_err(Error::Namespace)?.into(),
        })
    }

    pub(super) fn configure(&self, policy: &Policy, around: &Surroundings<'_>) -> io::Result<()> {
        let mut table = self.table.lock();
        let old = table.plan.replace(Plan {
            addresses: policy.network.address_table(),
            audit: policy.mode == Mode::Audit,
            deadline: policy.deadline,
            doors: around.doors,
            has_docker_resolver: self.has_docker_resolver,
            host_root: std::fs::metadata("/proc").map_or(0, |proc| proc.uid()),
            // Flows may still have the marks of an earlier engine.
            generation: RandomState::new().hash_one(()) as u32,
        });
        table.write().map_err(|error| {
            table.plan = old;
            io::Error::other(Error::Namespace(error))
        })
    }

    pub(super) fn pin(&self, address: Address, ports: &Ports, expires: Duration) -> io::Result<()> {
        let mut table = self.table.lock();
        let known = table.port_sets.iter().position(|known| known == ports);
        let index = known.unwrap_or(table.port_sets.len());
        if known.is_none() {
            table.port_sets.push(ports.clone());
            table.write().inspect_err(|_| table.port_sets.truncate(index))?;
        }
        table.set_pin(address, Some((index, expires)))
    }

    pub(super) fn unpin(&self, address: Address) {
        if let Err(error) = self.table.lock().set_pin(address, None) {
            tracing::warn!("cannot take the pin of {address} out of nftables: {error}");
        }
    }

    pub(super) fn was_used(&self, address: Address) -> bool {
        let used = Set::Used(Family::of(address));
        batch::contains(&mut self.table.lock().netlink, TABLE, used, address)
    }

    /// Known only for the relay's clients, and never with a process.
    pub(super) fn asker(&self, client: SocketAddr, door: u16) -> Option<Asker> {
        let mut table = self.table.lock();
        table.plan.as_ref()?.doors.iter().find(|doors| doors.relay == door)?;
        let destination = packets::first_destination(&mut table.netlink, client, door)?;
        Some(Asker { pid: 0, process: String::new(), destination })
    }

    pub(super) fn exempt(socket: &socket2::Socket) -> io::Result<()> {
        socket.set_mark(ENGINE_MARK)
    }

    pub(super) fn take_lost(&self) -> u64 {
        self.packets.lock().take_lost()
    }

    /// A descriptor that is readable while there are reports.
    pub fn ready(&self) -> io::Result<OwnedFd> {
        self.packets.lock().ready()
    }

    /// Hands over waiting reports. Returns whether there were any.
    pub fn drain(&self, each: impl FnMut(&Report)) -> bool {
        self.packets.lock().drain(self.sandbox, each)
    }

    /// Whether the namespace has a table, whichever engine wrote it.
    pub fn has_table(&self) -> bool {
        batch::count_rules(&mut self.table.lock().netlink, TABLE).is_ok_and(|count| count > 0)
    }

    /// Whether the table still has as many rules as were written.
    pub fn is_in_place(&self) -> bool {
        let mut table = self.table.lock();
        batch::count_rules(&mut table.netlink, TABLE).is_ok_and(|count| count == table.rules)
    }

    /// Writes the table again, over whatever has become of it.
    pub fn repair(&self) -> Result<(), Error> {
        self.table.lock().write().map_err(Error::Namespace)
    }

    /// Stops writing to the table and listening to it. The table itself stays.
    pub fn let_go(&self) {
        self.table.lock().plan = None;
        self.packets.lock().stop();
    }

    /// Removes the table, whichever engine wrote it.
    pub fn remove_table() -> Result<(), Error> {
        let mut batch = Batch::new(TABLE);
        batch.remove_table();
        Netlink::open().and_then(|mut netlink| batch.commit(&mut netlink)).map_err(Error::Namespace)
    }
}
