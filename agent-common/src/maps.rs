//! Keys and values of the eBPF maps. None has padding, since the kernel compares raw bytes.

use crate::hello::NAME_BYTES;
use crate::{Access, Address};

/// The version of all these types together. A daemon takes over only maps of its own layout.
pub const LAYOUT: u32 = 1;

/// Names one sandbox in every map. No sandbox has the id 0.
#[repr(transparent)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct SandboxId(pub u32);

/// The socket mark that our nftables rule answers with a RST.
pub const REFUSAL_MARK: u32 = 0x6500_0077;

/// The priority of a packet between two sockets of one sandbox, its doors included.
///
/// Setting it takes privilege, so a door can tell its own sandbox from other local programs. A
/// mark would do the same, but hosts rewrite marks on the way in.
pub const INSIDE_PRIORITY: u32 = 0x6577_0000;

/// How many resolvers one UDP socket can wait on at once: as many as `resolv.conf` can name.
pub const RESOLVER_SLOTS: usize = 3;

/// The engine's loopback ports for one sandbox and IP version. 0 where there is none.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct Doors {
    /// One port for each resolver that a socket asks, so that a reply shows whom it answers for.
    pub dns_udp: [u16; RESOLVER_SLOTS],
    pub dns_tcp: u16,
    pub relay: u16,
}

/// What the programs know of the sandbox whose cgroup they are attached to.
///
/// All zeros, as it is until the engine writes it, refuses everything.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct Config {
    pub sandbox: SandboxId,
    /// Goes up with each change of policy, so that a verdict can be seen to be older.
    pub generation: u32,
    /// Non-zero to report refusals without carrying them out.
    pub audit: u32,
    /// Tables in the map of prefixes, or 0 for an empty one: the address rules, the other hosts
    /// that may connect in, and this host's own addresses.
    pub rules: u32,
    pub inbound: u32,
    pub own_addresses: u32,
    pub doors_v4: Doors,
    pub doors_v6: Doors,
}

/// A key in the longest-prefix map of addresses. The value is a port set.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct PrefixKey {
    pub table: u32,
    pub address: Address,
}

/// A key in the longest-prefix map of ports. The value is an [`Access`].
#[repr(C)]
#[derive(Clone, Copy)]
pub struct PortKey {
    pub set: u32,
    pub protocol: [u8; 2],
    pub port: [u8; 2],
}

impl PortKey {
    #[inline(always)]
    pub const fn new(set: u32, protocol: u8, port: u16) -> Self {
        Self { set, protocol: [0, protocol], port: port.to_be_bytes() }
    }
}

/// An address that the resolver gave a sandbox.
#[repr(C)]
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct PinKey {
    pub sandbox: SandboxId,
    pub address: Address,
}

/// An address, with the name that it was given for.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct NameKey {
    pub pin: PinKey,
    pub name: [u8; NAME_BYTES],
}

#[repr(C)]
#[derive(Clone, Copy)]
pub struct Pin {
    /// Nanoseconds on the boot clock, so that a pin lapses with no engine, and during suspend.
    pub expires: u64,
    /// The port set.
    pub ports: u32,
    /// Set by the kernel when a flow uses the pin.
    pub used: u16,
    /// Tells names on one address apart in reports. It plays no part in a verdict.
    pub tag: u16,
}

/// An address and port, the port in host order.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Endpoint {
    pub address: Address,
    pub port: u32,
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct Process {
    /// The name of the thread, padded with zeros.
    pub name: [u32; 4],
    pub pid: u32,
    pub thread: u32,
}

/// Where a socket stands. For UDP it says only whether the last datagram was refused.
#[repr(transparent)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct State(pub u8);

impl State {
    /// No verdict yet.
    pub const NEW: Self = Self(0);
    /// May send anything to its peer.
    pub const OPEN: Self = Self(1);
    /// Its first bytes have still to show a TLS hello with an allowed name, or another protocol.
    pub const HELLO: Self = Self(2);
    /// Its first bytes have passed, but the peer has yet to acknowledge them.
    pub const SETTLING: Self = Self(3);
    /// Aimed at a listener of this sandbox; who accepted it has still to be seen.
    pub const LOCAL: Self = Self(4);
    /// Connected to a socket of this sandbox.
    pub const INSIDE: Self = Self(5);
    /// A listener, or a connection that one accepted.
    pub const INBOUND: Self = Self(6);
    /// Its destination is refused.
    pub const REFUSED: Self = Self(7);
    /// Refused after it had connected. Only a RST may leave.
    pub const ENDED: Self = Self(8);
    /// One of the engine's listeners for this sandbox.
    pub const DOOR: Self = Self(9);

    /// Whether a rule lets it go straight to its peer.
    #[inline(always)]
    pub const fn is_direct(self) -> bool {
        matches!(self, Self::OPEN | Self::HELLO | Self::SETTLING)
    }
}

/// What is stored with each socket of a sandbox. An accepted socket inherits its listener's.
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct Socket {
    pub sandbox: SandboxId,
    pub state: State,
    pub access: Access,
    /// Non-zero when `destination` was swapped for a door.
    pub redirected: u8,
    /// The next entry of `resolvers` to use.
    pub next_resolver: u8,
    /// The policy's, when the verdict was given.
    pub generation: u32,
    pub spare: u32,
    /// The sequence number of the stream's first byte, and how many bytes have been judged.
    pub start: u32,
    pub judged: u32,
    /// What the program asked for, which the verdict is about.
    pub destination: Endpoint,
    /// Whom the socket talks to, after any rewrite by a privileged program. Set by the first SYN.
    pub peer: Endpoint,
    pub process: Process,
    /// The resolvers that a UDP socket believes it is asking.
    pub resolvers: [Address; RESOLVER_SLOTS],
    /// The server name that passed, so that a new policy can be held against the flow.
    pub server_name: PaddedName,
}

#[repr(C)]
#[derive(Clone, Copy)]
pub struct PaddedName(pub [u8; NAME_BYTES]);

impl Default for PaddedName {
    fn default() -> Self {
        Self([0; NAME_BYTES])
    }
}

/// A client of one of a sandbox's doors.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct AskerKey {
    pub sandbox: SandboxId,
    pub client: Endpoint,
    pub door: u32,
}

#[repr(C)]
#[derive(Clone, Copy)]
pub struct Asker {
    pub process: Process,
    pub destination: Endpoint,
}
