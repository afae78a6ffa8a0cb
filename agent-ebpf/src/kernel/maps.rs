//! The maps. The engine sets their sizes when it loads them.

use core::ffi::c_void;
use core::ptr;

use agent_common::hello::Hello;
use agent_common::maps::{
    Asker, AskerKey, Config, Endpoint, NameKey, Pin, PinKey, PortKey, PrefixKey, SandboxId, Socket,
};
use agent_common::report::{Budget, Kind, Report};
use agent_common::{Access, Address};
use aya_ebpf::bindings::bpf_map_type::{
    BPF_MAP_TYPE_CGROUP_STORAGE_DEPRECATED as CGROUP_STORAGE, BPF_MAP_TYPE_HASH as HASH,
    BPF_MAP_TYPE_LPM_TRIE as TRIE, BPF_MAP_TYPE_LRU_HASH as LRU,
    BPF_MAP_TYPE_SK_STORAGE as SK_STORAGE,
};
use aya_ebpf::bindings::{BPF_F_CLONE, BPF_F_NO_PREALLOC, BPF_SK_STORAGE_GET_F_CREATE};
use aya_ebpf::btf_maps::RingBuf;
use aya_ebpf::helpers::generated as helper;
use aya_ebpf::macros::btf_map;

use super::Sock;

/// A map definition as BTF encodes it. aya's own cannot ask for cloning or a cgroup-wide key.
#[repr(C)]
pub struct Map<K, V, const TYPE: usize, const ENTRIES: usize, const FLAGS: usize> {
    r#type: *const [i32; TYPE],
    key: *const K,
    value: *const V,
    max_entries: *const [i32; ENTRIES],
    map_flags: *const [i32; FLAGS],
}

// SAFETY: the fields are never read; only their types matter.
unsafe impl<K, V, const T: usize, const E: usize, const F: usize> Sync for Map<K, V, T, E, F> {}

impl<K, V, const TYPE: usize, const ENTRIES: usize, const FLAGS: usize>
    Map<K, V, TYPE, ENTRIES, FLAGS>
{
    const fn new() -> Self {
        let (key, value) = (ptr::null(), ptr::null());
        Self { r#type: ptr::null(), key, value, max_entries: ptr::null(), map_flags: ptr::null() }
    }

    #[inline(always)]
    fn as_ptr(&self) -> *mut c_void {
        ptr::from_ref(self).cast_mut().cast()
    }

    #[inline(always)]
    pub fn get(&self, key: &K) -> Option<&'static mut V> {
        // SAFETY: the map holds values of this type, and they outlive this run of the program.
        unsafe {
            helper::bpf_map_lookup_elem(self.as_ptr(), ptr::from_ref(key).cast())
                .cast::<V>()
                .as_mut()
        }
    }

    #[inline(always)]
    pub fn insert(&self, key: &K, value: &V) {
        let (key, value) = (ptr::from_ref(key).cast(), ptr::from_ref(value).cast());
        // SAFETY: the key and value have the map's types.
        unsafe { helper::bpf_map_update_elem(self.as_ptr(), key, value, 0) };
    }
}

type Storage<V, const FLAGS: usize> = Map<i32, V, { SK_STORAGE as usize }, 0, FLAGS>;

impl<V, const FLAGS: usize> Storage<V, FLAGS> {
    #[inline(always)]
    fn storage(&self, sock: Sock, flags: u64) -> Option<&'static mut V> {
        // SAFETY: as for `get`. A new value is all zeros, which is valid for the stored types.
        unsafe {
            helper::bpf_sk_storage_get(self.as_ptr(), sock.as_ptr(), ptr::null_mut(), flags)
                .cast::<V>()
                .as_mut()
        }
    }

    #[inline(always)]
    pub fn of(&self, sock: Sock) -> Option<&'static mut V> {
        self.storage(sock, 0)
    }

    #[inline(always)]
    pub fn create(&self, sock: Sock) -> Option<&'static mut V> {
        self.storage(sock, BPF_SK_STORAGE_GET_F_CREATE.into())
    }

    #[inline(always)]
    pub fn delete(&self, sock: Sock) {
        // SAFETY: the socket is one that the kernel gave us.
        unsafe { helper::bpf_sk_storage_delete(self.as_ptr(), sock.as_ptr()) };
    }
}

/// A TLS hello on its way out.
#[repr(C)]
pub struct Handshake {
    /// With the name at the start of `hello`, this makes a [`NameKey`].
    pub pin: PinKey,
    pub hello: Hello,
    pub name_allowed: u32,
}

impl Handshake {
    #[inline(always)]
    pub fn name_key(&self) -> &NameKey {
        // SAFETY: both types are `repr(C)` and start with the same fields.
        unsafe { &*ptr::from_ref(self).cast() }
    }
}

/// When a socket last sent a datagram that a rule allowed, and under which policy.
#[repr(C)]
pub struct Flow {
    pub generation: u32,
    pub seconds: u32,
}

/// A socket of a sandbox, and the other end of a datagram.
#[repr(C)]
pub struct Contact {
    pub cookie: u64,
    pub sandbox: SandboxId,
    pub endpoint: Endpoint,
}

#[repr(C)]
struct Prefixed<K> {
    bits: u32,
    key: K,
}

const ON_DEMAND: usize = BPF_F_NO_PREALLOC as usize;
type Hash<K, V> = Map<K, V, { HASH as usize }, 1, ON_DEMAND>;
type Recent<K, V> = Map<K, V, { LRU as usize }, 1, 0>;
type Trie<K, V> = Map<Prefixed<K>, V, { TRIE as usize }, { 1 << 24 }, ON_DEMAND>;

#[btf_map]
static CONFIGS: Map<u64, Config, { CGROUP_STORAGE as usize }, 0, 0> = Map::new();
#[btf_map]
static PREFIXES: Trie<PrefixKey, u32> = Map::new();
#[btf_map]
static PORTS: Trie<PortKey, Access> = Map::new();
#[btf_map]
pub static PINS: Hash<PinKey, Pin> = Map::new();
#[btf_map]
pub static NAMES: Hash<NameKey, Pin> = Map::new();
#[btf_map]
pub static SOCKETS: Storage<Socket, { ON_DEMAND | BPF_F_CLONE as usize }> = Map::new();
#[btf_map]
pub static HELLOS: Storage<Handshake, ON_DEMAND> = Map::new();
#[btf_map]
pub static ASKERS: Recent<AskerKey, Asker> = Map::new();
#[btf_map]
pub static CALLERS: Recent<Contact, u32> = Map::new();
#[btf_map]
pub static FLOWS: Recent<Contact, Flow> = Map::new();
#[btf_map]
pub static REPEATS: Recent<Kind, u64> = Map::new();
/// How much of each count the engine has logged. Only the engine uses it, and it outlives one.
#[btf_map]
static LOGGED: Hash<Kind, u64> = Map::new();
#[btf_map]
pub static BUDGETS: Hash<SandboxId, Budget> = Map::new();
/// For a sandbox that has a timed grant: when its rules lapse, in nanoseconds of TAI.
#[btf_map]
pub static DEADLINES: Hash<SandboxId, u64> = Map::new();
/// The sandboxes whose openings cannot be judged here, and so are left to the relay.
#[btf_map]
pub static RELAYED: Hash<SandboxId, u8> = Map::new();
#[btf_map]
static REPORTS: RingBuf<Report, 4096> = RingBuf::new();

/// The sandbox whose cgroup this program is attached to, however deep the socket's own lies.
#[inline(always)]
pub fn config() -> &'static Config {
    // SAFETY: the helper never fails, and the map holds this type.
    unsafe { &*helper::bpf_get_local_storage(CONFIGS.as_ptr(), 0).cast() }
}

/// The port set of the longest prefix in `table` that covers the address.
#[inline(always)]
pub fn prefix(table: u32, address: &Address) -> Option<u32> {
    if table == 0 {
        return None;
    }
    PREFIXES.get(&Prefixed { bits: 160, key: PrefixKey { table, address: *address } }).copied()
}

#[inline(always)]
pub fn port_access(set: u32, protocol: u8, port: u32) -> Access {
    let key = Prefixed { bits: 64, key: PortKey::new(set, protocol, port as u16) };
    PORTS.get(&key).map_or(Access::NONE, |access| *access)
}

/// Sends the engine a report, every field of which `fill` must set. Returns whether there was room.
#[inline(always)]
pub fn send_report(fill: impl FnOnce(&mut Report)) -> bool {
    let Some(mut entry) = REPORTS.reserve(0) else { return false };
    // SAFETY: any bytes make a valid report.
    fill(unsafe { entry.assume_init_mut() });
    entry.submit(0);
    true
}
