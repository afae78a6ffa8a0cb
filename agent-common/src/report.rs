//! What the programs tell the engine.

use crate::hello::NAME_BYTES;
use crate::maps::{Endpoint, Process, SandboxId};

/// How many reports one sandbox may send in a second. Repeats are counted, and cost none.
pub const REPORTS_PER_SECOND: u64 = 1000;

/// What the programs saw.
#[repr(transparent)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Finding(pub u8);

impl Finding {
    pub const ALLOWED: Self = Self(0);
    /// No rule or pin opens the address, protocol and port.
    pub const DESTINATION: Self = Self(1);
    /// The server name was not pinned to the address and port.
    pub const WRONG_NAME: Self = Self(2);
    /// The TLS hello names no server.
    pub const NO_NAME: Self = Self(3);
    /// The hello is malformed, names two servers, or has an urgent byte.
    pub const BAD_HELLO: Self = Self(4);
    /// The port takes TLS only, and this is something else.
    pub const NOT_TLS: Self = Self(5);
    /// IP options, IPv6 extension headers, or a protocol that no rule can name.
    pub const ODD_PACKET: Self = Self(6);
    /// A reply to another host, which the policy does not let connect in.
    pub const INBOUND: Self = Self(7);
    /// Never reported. The engine counts lost reports under it.
    pub const LOST: Self = Self(8);
    /// The source address is not one of this host's.
    pub const FOREIGN_SOURCE: Self = Self(9);
    /// The first bytes of a stream are in pages that the sender can still change.
    pub const SHARED_PAGES: Self = Self(10);
}

/// What makes two reports repeats of each other. The map of these holds the count of repeats.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Kind {
    pub sandbox: SandboxId,
    pub finding: Finding,
    pub protocol: u8,
    pub name_tag: u16,
    pub destination: Endpoint,
    pub process_name: [u32; 4],
}

impl Kind {
    pub fn lost(sandbox: SandboxId) -> Self {
        let destination = Endpoint::default();
        Self {
            sandbox,
            finding: Finding::LOST,
            protocol: 0,
            name_tag: 0,
            destination,
            process_name: [0; 4],
        }
    }
}

#[repr(C)]
#[derive(Clone, Copy)]
pub struct Report {
    /// Non-zero when a packet was dropped and its socket is still waiting to be told.
    pub cookie: u64,
    pub kind: Kind,
    pub process: Process,
    /// The two ends of that socket.
    pub source: Endpoint,
    pub peer: Endpoint,
    /// Non-zero when this was reported before, and is sent only for the socket's sake.
    pub again: u8,
    /// The device that the socket is bound to, least significant byte first.
    pub interface: [u8; 3],
    pub name: [u8; NAME_BYTES],
}

impl Report {
    /// All that a kind tells by itself.
    pub fn of_kind(kind: Kind) -> Self {
        let process = Process { name: kind.process_name, pid: 0, thread: 0 };
        let (source, peer, interface) = Default::default();
        Self { cookie: 0, kind, process, source, peer, again: 0, interface, name: [0; NAME_BYTES] }
    }
}

/// One sandbox's allowance of reports.
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct Budget {
    pub second: u64,
    pub spent: u64,
    /// Refusals that were carried out, but neither reported nor counted as repeats.
    pub lost: u64,
}
