//! Reads the headers of a packet.

use agent_common::maps::Endpoint;
use agent_common::{Address, Protocol};

use crate::kernel::Skb;

const ICMP_V6: u8 = 58;
const SYN: u8 = 0x02;
const RST: u8 = 0x04;
const ACK: u8 = 0x10;
const URG: u8 = 0x20;

#[derive(Default)]
pub struct Packet {
    pub source: Endpoint,
    pub destination: Endpoint,
    /// The sequence number of a segment's payload, where that starts, and its length.
    pub sequence: u32,
    pub offset: u32,
    pub length: u32,
    pub protocol: u8,
    flags: u8,
}

/// Whether a TCP socket's packet has no IP options or extension headers.
#[inline(always)]
pub fn is_plain_tcp(skb: Skb) -> bool {
    let mut words = [0; 2];
    let is_read = skb.words(0, &mut words);
    let [[first, ..], [_, _, next, _]] = words.map(u32::to_ne_bytes);
    is_read && if skb.is_v4() { first == 0x45 } else { next == Protocol::Tcp as u8 }
}

impl Packet {
    /// Returns whether this is plain TCP, UDP or ICMP.
    ///
    /// IP options and extension headers are not: they can route a packet past its destination.
    #[inline(never)]
    pub fn read(&mut self, skb: Skb) -> bool {
        let mut words = [0; 5];
        if !skb.words(0, &mut words) {
            return false;
        }
        let transport = if skb.is_v4() {
            self.protocol = words[2].to_ne_bytes()[1];
            self.source.address = Address::v4(words[3]);
            self.destination.address = Address::v4(words[4]);
            if words[0].to_ne_bytes()[0] != 0x45 {
                return false;
            }
            20
        } else {
            let (mut next, mut transport) = (words[1].to_ne_bytes()[2], 40);
            // The kernel itself gives a segment of over 64 KiB a header that holds only its length.
            let mut jumbo = [0];
            if u32::from_be(words[1]) >> 8 == 0
                && skb.words(40, &mut jumbo)
                && jumbo[0] == u32::from_ne_bytes([Protocol::Tcp as u8, 0, 0xc2, 4])
            {
                (next, transport) = (Protocol::Tcp as u8, 48);
            }
            self.protocol = if next == ICMP_V6 { Protocol::Icmp as u8 } else { next };
            if !skb.words(8, &mut self.source.address.0)
                || !skb.words(24, &mut self.destination.address.0)
            {
                return false;
            }
            transport
        };
        if self.protocol == Protocol::Tcp as u8 {
            if !skb.words(transport, &mut words) {
                return false;
            }
            let [header, flags, ..] = words[3].to_ne_bytes();
            self.flags = flags;
            self.sequence = u32::from_be(words[1]).wrapping_add(u32::from(flags & SYN != 0));
            self.offset = transport + u32::from(header >> 4) * 4;
            self.length = skb.len().saturating_sub(self.offset);
            self.set_ports(words[0]);
            return true;
        }
        let mut ports = [0];
        if self.protocol == Protocol::Udp as u8 && skb.words(transport, &mut ports) {
            self.set_ports(ports[0]);
            return true;
        }
        self.protocol == Protocol::Icmp as u8
    }

    #[inline(always)]
    fn set_ports(&mut self, word: u32) {
        let ports = u32::from_be(word);
        (self.source.port, self.destination.port) = (ports >> 16, ports & 0xffff);
    }

    /// Whether this opens a connection.
    #[inline(always)]
    pub fn is_syn(&self) -> bool {
        self.flags & (SYN | ACK) == SYN
    }

    #[inline(always)]
    pub fn is_bare_reset(&self) -> bool {
        self.flags & RST != 0 && self.length == 0
    }

    #[inline(always)]
    pub fn is_urgent(&self) -> bool {
        self.flags & URG != 0
    }
}
