//! The engine's handles on the maps.

use std::io;
use std::os::fd::{AsFd, AsRawFd, RawFd};
use std::path::Path;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};

use agent_common::maps::{
    Asker, AskerKey, Config, NameKey, Pin, PinKey, PortKey, PrefixKey, SandboxId, Socket,
};
use agent_common::report::{Budget, Kind};
use aya::maps::{HashMap, LpmTrie, Map, MapData, MapError, SkStorage};
use aya::{Ebpf, EbpfLoader};
use parking_lot::Mutex;

use crate::datapath::Error;

/// How much the maps can hold. Most of their memory is taken only as they fill.
#[derive(Clone, Copy)]
pub struct Capacity {
    pub sandboxes: u32,
    pins: u32,
    recent: u32,
    report_bytes: u32,
}

impl Capacity {
    /// For an engine with one sandbox, and those inside it.
    pub const PRIVATE: Self =
        Self { sandboxes: 32, pins: 1 << 17, recent: 1 << 12, report_bytes: 1 << 19 };
    /// Part of the layout: maps of another size cannot be taken over.
    pub const DAEMON: Self =
        Self { sandboxes: 4096, pins: 1 << 21, recent: 1 << 15, report_bytes: 1 << 19 };

    /// With `pins`, each map is pinned there, or taken from there.
    pub(super) fn apply(self, loader: &mut EbpfLoader<'_>, pins: Option<&Path>) {
        let sized = [
            ("BUDGETS", self.sandboxes),
            ("DEADLINES", self.sandboxes),
            ("RELAYED", self.sandboxes),
            ("PINS", self.pins),
            ("NAMES", self.pins),
            ("ASKERS", self.recent),
            ("CALLERS", self.recent),
            ("FLOWS", self.recent),
            ("REPEATS", self.recent),
            ("LOGGED", self.recent),
            ("REPORTS", self.report_bytes),
        ];
        for (name, entries) in sized {
            loader.map_max_entries(name, entries);
        }
        let Some(pins) = pins else { return };
        let others = ["CONFIGS", "PREFIXES", "PORTS", "SOCKETS", "HELLOS"];
        for name in sized.map(|(name, _)| name).into_iter().chain(others) {
            loader.map_pin_path(name, pins.join(name));
        }
    }
}

type Hash<K, V> = Mutex<HashMap<MapData, K, V>>;

pub struct Maps {
    /// Keyed by the id of the cgroup that the programs are attached to.
    pub configs: Hash<u64, Config>,
    pub prefixes: Mutex<LpmTrie<MapData, PrefixKey, u32>>,
    pub ports: Mutex<LpmTrie<MapData, PortKey, u8>>,
    pub pins: Hash<PinKey, Pin>,
    pub names: Hash<NameKey, Pin>,
    pub sockets: Mutex<SkStorage<MapData, Socket>>,
    pub askers: Hash<AskerKey, Asker>,
    pub repeats: Hash<Kind, u64>,
    pub logged: Hash<Kind, u64>,
    pub budgets: Hash<SandboxId, Budget>,
    pub deadlines: Hash<SandboxId, u64>,
    pub relayed: Hash<SandboxId, u8>,
    /// Of `sockets`, for netlink to read it by.
    pub sockets_fd: RawFd,
    pub last_id: AtomicU32,
    /// Until the next engine has them.
    pub are_ours: AtomicBool,
}

impl Maps {
    pub fn take(ebpf: &mut Ebpf) -> Result<Self, Error> {
        let Some(Map::SkStorage(sockets)) = ebpf.map("SOCKETS") else {
            unreachable!("the built-in object has every map")
        };
        Ok(Self {
            sockets_fd: sockets.fd().as_fd().as_raw_fd(),
            configs: take(ebpf, "CONFIGS")?,
            prefixes: take(ebpf, "PREFIXES")?,
            ports: take(ebpf, "PORTS")?,
            pins: take(ebpf, "PINS")?,
            names: take(ebpf, "NAMES")?,
            sockets: take(ebpf, "SOCKETS")?,
            askers: take(ebpf, "ASKERS")?,
            repeats: take(ebpf, "REPEATS")?,
            logged: take(ebpf, "LOGGED")?,
            budgets: take(ebpf, "BUDGETS")?,
            deadlines: take(ebpf, "DEADLINES")?,
            relayed: take(ebpf, "RELAYED")?,
            last_id: AtomicU32::new(0),
            are_ours: true.into(),
        })
    }

    /// A new id for a table of prefixes or a port set.
    pub fn new_id(&self) -> io::Result<u32> {
        let last =
            self.last_id.try_update(Ordering::Relaxed, Ordering::Relaxed, |id| id.checked_add(1));
        last.map(|id| id + 1)
            .map_err(|_| io::Error::other("the engine has run out of table ids; restart it"))
    }
}

pub fn take<T: TryFrom<Map, Error = MapError>>(
    ebpf: &mut Ebpf,
    name: &str,
) -> Result<Mutex<T>, Error> {
    let map = match ebpf.take_map(name).expect("the built-in object has every map") {
        // aya's type for it wants one entry for each program; ours is read like a hash map.
        Map::CgroupStorage(data) => Map::HashMap(data),
        map => map,
    };
    T::try_from(map).map(Mutex::new).map_err(Error::load(&format!("map {name}")))
}

pub fn io_error(error: MapError) -> io::Error {
    match error {
        MapError::SyscallError(error) => error.io_error,
        error => io::Error::other(error),
    }
}
