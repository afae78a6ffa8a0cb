//! What rules are made of, as plain data.

use std::ops::RangeInclusive;

use agent_common::{Address, Protocol};
use nftnl::{ChainType, Hook};

pub(super) const TCP: u8 = Protocol::Tcp as u8;
pub(super) const UDP: u8 = Protocol::Udp as u8;
pub(super) const ICMP_V6: u8 = 58;

pub(super) const SYN: u8 = 0x02;
pub(super) const RST: u8 = 0x04;
pub(super) const ACK: u8 = 0x10;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Family {
    V4,
    V6,
}

pub(super) const FAMILIES: [Family; 2] = [Family::V4, Family::V6];

impl Family {
    pub fn of(address: Address) -> Self {
        if address.is_v4() { Self::V4 } else { Self::V6 }
    }
}

/// A timed set of addresses.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Set {
    /// Those whose pins open the set of ports with this index.
    Pins(Family, usize),
    /// Those that a flow has lately begun with.
    Used(Family),
}

impl Set {
    pub fn family(self) -> Family {
        let (Self::Pins(family, _) | Self::Used(family)) = self;
        family
    }

    pub fn name(self) -> String {
        let version = if self.family() == Family::V4 { 4 } else { 6 };
        match self {
            Self::Pins(_, index) => format!("pins{version}-{index}"),
            Self::Used(_) => format!("used{version}"),
        }
    }
}

/// A rule goes on while its tests hold.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Step {
    Version(Family),
    Transport(u8),
    NotTransport(u8),
    Port(RangeInclusive<u16>),
    FromPort(u16),
    IcmpType(RangeInclusive<u8>),
    /// A segment's flags, under a mask.
    TcpFlags(u8, u8),
    Source(Address),
    /// The destination is in a prefix, whose length counts within the address's own family.
    To(Address, u8),
    /// The same for many prefixes of one family and length, in one lookup. A rule has one at most.
    ToAny(Vec<Address>, u8),
    In(Set),
    /// A byte of the IP header differs from a value.
    HeaderIsNot(u32, u8),
    ToLoopback,
    FromElsewhere,
    PacketMark(u32),
    /// The socket's user. Neither holds for a packet whose socket has been closed.
    By(u32),
    NotBy(u32),
    /// The connection mark, under a mask.
    Marked(u32, u32),
    Before(jiff::Timestamp),
    New,
    Invalid,
    Original,
    Reply,

    Mark(u32),
    /// Tracks the flow apart from those of other programs that had the same ports.
    OwnZone,
    Note(Set),
    Log {
        allowed: bool,
    },

    Accept,
    Discard,
    Reset,
    Prohibit,
    Redirect(u16),
    Goto(String),
}

#[derive(Debug)]
pub(super) struct Chain {
    pub name: String,
    /// With its priority.
    pub hook: Option<(ChainType, Hook, i32)>,
    pub rules: Vec<Vec<Step>>,
}
