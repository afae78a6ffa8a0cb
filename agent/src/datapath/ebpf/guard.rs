//! One sandbox's view of the maps.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::io;
use std::net::SocketAddr;
use std::os::fd::{BorrowedFd, RawFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use agent_common::Address;
use agent_common::hello::NAME_BYTES;
use agent_common::maps::{
    AskerKey, Config, Doors, Endpoint, INSIDE_PRIORITY, NameKey, Pin, PinKey, SandboxId, Socket,
    State,
};
use agent_common::report::{Budget, Kind};
use jiff::Timestamp;
use nix::time::ClockId;
use parking_lot::Mutex;

use super::maps::{Maps, io_error};
use super::tables::{PortSets, Table};
use crate::policy::{Mode, Name, Policy, Ports};

/// Flags of a map update.
const ONLY_NEW: u64 = 1;
const ONLY_OLD: u64 = 2;

/// Who reached one of the engine's listeners, and what they aimed at.
#[derive(Clone, Debug)]
pub struct Asker {
    pub pid: u32,
    pub process: String,
    pub destination: SocketAddr,
}

pub struct Guard {
    maps: Arc<Maps>,
    sandbox: SandboxId,
    cgroup_id: u64,
    tables: Mutex<Option<[Table; 3]>>,
    port_sets: PortSets,
    quota: PinQuota,
}

/// How many pins the sandboxes of one owner hold, and how many they may.
#[derive(Clone)]
pub struct PinQuota {
    pub held: Arc<AtomicUsize>,
    pub most: usize,
}

/// What the programs need to know of a sandbox, besides its policy.
pub struct Surroundings<'a> {
    pub own_addresses: &'a [Address],
    /// For IPv4 and IPv6.
    pub doors: [Doors; 2],
    /// Anyone may connect in, whatever the policy says.
    pub is_service: bool,
}

impl Guard {
    pub(super) fn new(
        maps: Arc<Maps>,
        sandbox: SandboxId,
        cgroup_id: u64,
        quota: PinQuota,
    ) -> io::Result<Self> {
        let inherited = maps.budgets.lock().get(&sandbox, 0);
        if inherited.is_err() {
            maps.budgets.lock().insert(&sandbox, &Budget::default(), 0).map_err(io_error)?;
        }
        Ok(Self {
            port_sets: PortSets::new(maps.clone()),
            maps,
            sandbox,
            cgroup_id,
            tables: Mutex::default(),
            quota,
        })
    }

    /// Puts a policy's address rules in force, all at once. The cgroup must be prepared.
    pub fn configure(&self, policy: &Policy, around: &Surroundings<'_>) -> io::Result<()> {
        let rules = policy.network.address_table().into_iter();
        let rules =
            rules.map(|(address, bits, ports)| Ok((address, bits, self.port_sets.id(&ports)?)));
        let anyone = [(Address::default(), 0)];
        let inbound = if around.is_service { &anyone[..] } else { policy.network.inbound() };
        let inbound = inbound.iter().map(|&(address, bits)| Ok((address, bits, 0)));
        let own = around.own_addresses.iter().map(|&address| Ok((address, 128, 0)));
        let tables = [
            Table::write(&self.maps, rules)?,
            Table::write(&self.maps, inbound)?,
            Table::write(&self.maps, own)?,
        ];
        let [rules, inbound, own_addresses] = tables.each_ref().map(Table::id);
        let audit = (policy.mode == Mode::Audit).into();
        let [doors_v4, doors_v6] = around.doors;
        if let Some(deadline) = policy.deadline {
            let mut deadlines = self.maps.deadlines.lock();
            let earlier = deadlines.get(&self.sandbox, 0).unwrap_or(u64::MAX);
            deadlines
                .insert(&self.sandbox, &earlier.min(on_tai_clock(deadline)), 0)
                .map_err(io_error)?;
        }
        let mut configs = self.maps.configs.lock();
        let generation = configs.get(&self.cgroup_id, 0).map_err(io_error)?.generation;
        let config = Config {
            sandbox: self.sandbox,
            generation,
            audit,
            rules,
            inbound,
            own_addresses,
            doors_v4,
            doors_v6,
        };
        configs.insert(&self.cgroup_id, &config, 0).map_err(io_error)?;
        drop(configs);
        *self.tables.lock() = Some(tables);
        Ok(())
    }

    /// Puts a later deadline in force, or none. Call it once the old policy's flows are reset.
    pub fn extend(&self, deadline: Option<Timestamp>) -> io::Result<()> {
        let mut deadlines = self.maps.deadlines.lock();
        match deadline {
            Some(time) => deadlines.insert(&self.sandbox, &on_tai_clock(time), 0).map_err(io_error),
            None => deadlines.remove(&self.sandbox).or(Ok(())),
        }
    }

    /// Has each flow of datagrams, and each connection that has yet to begin, judged afresh.
    pub fn forget_verdicts(&self) -> io::Result<()> {
        let mut configs = self.maps.configs.lock();
        let mut config = configs.get(&self.cgroup_id, 0).map_err(io_error)?;
        config.generation = config.generation.wrapping_add(1);
        configs.insert(&self.cgroup_id, &config, 0).map_err(io_error)
    }

    /// Counts a socket that predates the sandbox as one of its own.
    pub fn claim(&self, socket: BorrowedFd<'_>) -> io::Result<()> {
        let mut sockets = self.maps.sockets.lock();
        if sockets.get(&socket, 0).is_ok_and(|known| known.sandbox == self.sandbox) {
            return Ok(());
        }
        let fresh = Socket { sandbox: self.sandbox, ..Socket::default() };
        sockets.insert(&socket, &fresh, 0).map_err(io_error)
    }

    /// The map that holds each socket's verdict.
    pub(crate) fn sockets_fd(&self) -> RawFd {
        self.maps.sockets_fd
    }

    /// Counts pins that the last engine wrote.
    pub fn inherit_pins(&self, count: usize) {
        self.quota.held.fetch_add(count, Ordering::Relaxed);
    }

    pub(super) fn claim_door(&self, socket: BorrowedFd<'_>) -> io::Result<()> {
        // So that the programs do not take our replies for calls from outside.
        socket2::SockRef::from(&socket).set_priority(INSIDE_PRIORITY)?;
        let door = Socket { sandbox: self.sandbox, state: State::DOOR, ..Socket::default() };
        self.maps.sockets.lock().insert(&socket, &door, 0).map_err(io_error)
    }

    /// Opens ports of an address until `expires` on the boot clock, and clears its use.
    pub fn pin_address(
        &self,
        address: Address,
        ports: &Ports,
        expires: Duration,
    ) -> io::Result<()> {
        let pin = self.pin(ports, expires, 0)?;
        self.maps.pins.lock().insert(&self.key(address), &pin, 0).map_err(io_error)
    }

    /// Allows a TLS server name on ports of an address.
    pub fn pin_name(
        &self,
        name: &Name,
        address: Address,
        ports: &Ports,
        expires: Duration,
    ) -> io::Result<()> {
        let mut hasher = DefaultHasher::new();
        name.hash(&mut hasher);
        let pin = self.pin(ports, expires, hasher.finish() as u16 | 1)?;
        let (key, mut names) = (self.name_key(name, address), self.maps.names.lock());
        if self.quota.held.load(Ordering::Relaxed) < self.quota.most
            && names.insert(&key, &pin, ONLY_NEW).is_ok()
        {
            self.quota.held.fetch_add(1, Ordering::Relaxed);
            return Ok(());
        }
        names
            .insert(&key, &pin, ONLY_OLD)
            .map_err(|_| io::Error::other("the quota of pins is used up"))
    }

    // Deleting fails only for a key that is not there.

    pub fn unpin_address(&self, address: Address) {
        if self.has_maps() {
            self.maps.pins.lock().remove(&self.key(address)).ok();
        }
    }

    pub fn unpin_name(&self, name: &Name, address: Address) {
        if self.has_maps() && self.maps.names.lock().remove(&self.name_key(name, address)).is_ok() {
            self.quota.held.fetch_sub(1, Ordering::Relaxed);
        }
    }

    /// Whether a flow has used the pin since it was written.
    pub fn was_used(&self, address: Address) -> bool {
        self.maps.pins.lock().get(&self.key(address), 0).is_ok_and(|pin| pin.used != 0)
    }

    pub fn asker(&self, client: SocketAddr, listener_port: u16) -> Option<Asker> {
        let client = Endpoint { address: client.ip().into(), port: client.port().into() };
        let key = AskerKey { sandbox: self.sandbox, client, door: listener_port.into() };
        let asker = self.maps.askers.lock().get(&key, 0).ok()?;
        let Endpoint { address, port } = asker.destination;
        Some(Asker {
            pid: asker.process.pid,
            process: super::reports::process_name(&asker.process),
            destination: SocketAddr::new(address.into(), port as u16),
        })
    }

    /// How many denials the programs have had no room to report, since the last call.
    pub fn take_lost(&self) -> u64 {
        let lost = self.maps.budgets.lock().get(&self.sandbox, 0).map_or(0, |budget| budget.lost);
        if lost == 0 {
            return 0;
        }
        let (key, mut logged) = (Kind::lost(self.sandbox), self.maps.logged.lock());
        let new = lost.saturating_sub(logged.get(&key, 0).unwrap_or(0));
        if new != 0 && logged.insert(&key, &lost, 0).is_ok() { new } else { 0 }
    }

    fn has_maps(&self) -> bool {
        self.maps.are_ours.load(Ordering::Relaxed)
    }

    fn pin(&self, ports: &Ports, expires: Duration, tag: u16) -> io::Result<Pin> {
        if !self.has_maps() {
            return Err(io::Error::other("the next engine has taken over"));
        }
        let expires = u64::try_from(expires.as_nanos()).unwrap_or(u64::MAX);
        Ok(Pin { expires, ports: self.port_sets.id(ports)?, used: 0, tag })
    }

    fn key(&self, address: Address) -> PinKey {
        PinKey { sandbox: self.sandbox, address }
    }

    fn name_key(&self, name: &Name, address: Address) -> NameKey {
        let mut key = NameKey { pin: self.key(address), name: [0; NAME_BYTES] };
        key.name[..name.as_str().len()].copy_from_slice(name.as_str().as_bytes());
        key
    }
}

impl Drop for Guard {
    fn drop(&mut self) {
        self.maps.budgets.lock().remove(&self.sandbox).ok();
        self.maps.deadlines.lock().remove(&self.sandbox).ok();
        self.maps.relayed.lock().remove(&self.sandbox).ok();
        self.maps.logged.lock().remove(&Kind::lost(self.sandbox)).ok();
    }
}

/// Of the programs' clocks, only this one follows the wall clock when that is set.
fn on_tai_clock(time: Timestamp) -> u64 {
    let now = ClockId::CLOCK_TAI.now().map(Duration::from).unwrap_or_default().as_nanos();
    let left = Timestamp::now().duration_until(time).as_nanos();
    u64::try_from(now.saturating_add_signed(left)).unwrap_or(u64::MAX)
}

/// The bytes before the padding.
pub fn c_text(padded: &[u8]) -> &[u8] {
    padded.split(|&byte| byte == 0).next().unwrap_or_default()
}
