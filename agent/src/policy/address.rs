//! Address ranges, and which of them a name may resolve to.

use std::fmt;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use agent_common::Address;

use super::error::Problem;
use super::text::quoted;

/// A range of addresses, with IPv4 in its mapped form.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) struct Prefix {
    bits: u128,
    pub length: u8,
}

/// All of IPv4. A shorter prefix around it, such as `::/0`, means IPv6 alone.
pub(super) const IPV4: Prefix = v4([0, 0, 0, 0], 0);

const fn v4([a, b, c, d]: [u8; 4], length: u8) -> Prefix {
    Prefix { bits: Ipv4Addr::new(a, b, c, d).to_ipv6_mapped().to_bits(), length: 96 + length }
}

const fn v6(segments: [u16; 8], length: u8) -> Prefix {
    let [a, b, c, d, e, f, g, h] = segments;
    Prefix { bits: Ipv6Addr::new(a, b, c, d, e, f, g, h).to_bits(), length }
}

impl Prefix {
    /// Reads `address` or `address/length`. `None` if the text does not start with an address.
    pub fn parse(text: &str) -> Option<Result<Self, Problem>> {
        let (address, length) = match text.split_once('/') {
            Some((address, length)) => (address, Some(length)),
            None => (text, None),
        };
        let ip: IpAddr = address.trim_suffix('.').parse().ok()?;
        let whole = Self::from(Address::from(ip));
        let Some(length) = length else {
            return Some(Ok(whole));
        };
        let longest = if ip.is_ipv4() { 32 } else { 128 };
        let Some(length) = decimal::<u8>(length).filter(|length| *length <= longest) else {
            return Some(Err(Problem::new(
                format!("{} has no valid prefix length", quoted(text)),
                format!("After the \"/\", write a number from 0 to {longest}."),
            )));
        };
        let range = whole.shortened(length + (128 - longest));
        Some(if range.bits == whole.bits {
            Ok(range)
        } else {
            Err(Problem::new(
                format!("{} has bits set beyond its prefix length", quoted(text)),
                format!("Write \"{range}\" for the whole range, or \"{ip}\" for one address."),
            ))
        })
    }

    pub fn address(self) -> Address {
        Address::from_bits(self.bits)
    }

    pub fn shortened(self, length: u8) -> Self {
        let mask = !u128::MAX.checked_shr(length.into()).unwrap_or(0);
        Self { bits: self.bits & mask, length }
    }

    pub fn is_v4(self) -> bool {
        self.address().is_v4()
    }

    pub fn contains(self, other: Self) -> bool {
        self.length <= other.length
            && other.shortened(self.length) == self
            && self.is_v4() == other.is_v4()
    }
}

impl From<Address> for Prefix {
    fn from(address: Address) -> Self {
        Self { bits: address.to_bits(), length: 128 }
    }
}

impl fmt::Display for Prefix {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.length {
            128 => write!(f, "{}", self.address()),
            length if self.is_v4() => write!(f, "{}/{}", self.address(), length - 96),
            length => write!(f, "{}/{length}", self.address()),
        }
    }
}

/// A number in plain digits: no sign, and no leading zero that could mean octal.
pub(super) fn decimal<T: std::str::FromStr>(text: &str) -> Option<T> {
    let plain = text == "0" || text.starts_with(|first| matches!(first, '1'..='9'));
    plain.then(|| text.parse().ok())?
}

/// What it takes for a name to resolve to an address.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scope {
    Public,
    /// Needs `private = true`, a local name or the hosts file.
    Private,
    /// Link-local or cloud metadata: needs an address rule.
    Metadata,
    /// Multicast or broadcast: no name opens it.
    Group,
}

/// The first match counts.
const SCOPES: [(Prefix, Scope); 23] = [
    (v4([224, 0, 0, 0], 4), Scope::Group),
    (v4([255, 255, 255, 255], 32), Scope::Group),
    (v6([0xff00, 0, 0, 0, 0, 0, 0, 0], 8), Scope::Group),
    (v4([169, 254, 0, 0], 16), Scope::Metadata),
    (v6([0xfe80, 0, 0, 0, 0, 0, 0, 0], 10), Scope::Metadata),
    // Alibaba, Azure and Oracle.
    (v4([100, 100, 100, 200], 32), Scope::Metadata),
    (v4([168, 63, 129, 16], 32), Scope::Metadata),
    (v4([192, 0, 0, 192], 32), Scope::Metadata),
    // AWS, Google, Oracle, Akamai and Scaleway.
    (v6([0xfd00, 0xec2, 0, 0, 0, 0, 0, 0], 64), Scope::Metadata),
    (v6([0xfd20, 0xce, 0, 0, 0, 0, 0, 0], 64), Scope::Metadata),
    (v6([0xfd00, 0xc1, 0, 0, 0, 0, 0, 0], 64), Scope::Metadata),
    (v6([0xfd00, 0xa9fe, 0xa9fe, 0, 0, 0, 0, 1], 128), Scope::Metadata),
    (v6([0xfd00, 0x42, 0, 0, 0, 0, 0, 0x42], 128), Scope::Metadata),
    (v4([0, 0, 0, 0], 8), Scope::Private),
    (v4([10, 0, 0, 0], 8), Scope::Private),
    (v4([100, 64, 0, 0], 10), Scope::Private),
    (v4([127, 0, 0, 0], 8), Scope::Private),
    (v4([172, 16, 0, 0], 12), Scope::Private),
    (v4([192, 168, 0, 0], 16), Scope::Private),
    // Reserved, and used inside large clusters.
    (v4([240, 0, 0, 0], 4), Scope::Private),
    (v6([0xfc00, 0, 0, 0, 0, 0, 0, 0], 7), Scope::Private),
    (v6([0xfec0, 0, 0, 0, 0, 0, 0, 0], 10), Scope::Private),
    // Local NAT64 in a layout that `carried` cannot read.
    (LOCAL_NAT64, Scope::Private),
];

const LOCAL_NAT64: Prefix = v6([0x64, 0xff9b, 1, 0, 0, 0, 0, 0], 48);
const SIX_TO_FOUR: Prefix = v6([0x2002, 0, 0, 0, 0, 0, 0, 0], 16);
/// NAT64, and the compatible and translated forms. The second also holds `::` and `::1`.
const ENDING_IN_V4: [Prefix; 3] = [
    v6([0x64, 0xff9b, 0, 0, 0, 0, 0, 0], 96),
    v6([0, 0, 0, 0, 0, 0, 0, 0], 96),
    v6([0, 0, 0, 0, 0xffff, 0, 0, 0], 96),
];

impl Scope {
    pub fn of(address: Address) -> Self {
        let address = Prefix::from(carried(address).unwrap_or(address));
        SCOPES
            .iter()
            .find(|(range, _)| range.contains(address))
            .map_or(Self::Public, |(_, scope)| *scope)
    }
}

/// The IPv4 address that a gateway would pass this IPv6 address on to.
pub(super) fn carried(address: Address) -> Option<Address> {
    let whole = Prefix::from(address);
    // Under a NAT64 prefix shorter than /96, the last three bytes are zero.
    let word = if ENDING_IN_V4.iter().any(|range| range.contains(whole))
        || (LOCAL_NAT64.contains(whole) && whole.bits & 0xff_ffff != 0)
    {
        whole.bits as u32
    } else if SIX_TO_FOUR.contains(whole) {
        (whole.bits >> 80) as u32
    } else {
        return None;
    };
    Some(Address::v4(word.to_be()))
}
