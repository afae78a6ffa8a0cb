//! What the kernel tells of packets: those that the rules log, and where a redirected one was going.

use std::collections::HashSet;
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::{AsFd, OwnedFd};

use agent_common::maps::{Endpoint, SandboxId};
use agent_common::report::{Finding, Kind, Report};
use agent_common::{Address, Protocol};

use super::netlink::{Attributes, Netlink, attributes, find};
use crate::datapath::c_text;
use crate::datapath::diag::number;
use crate::datapath::refusal::octets;

/// Our NFLOG group, and the conntrack zone of the engine's own flows.
pub(super) const GROUP: u16 = 0x6577;
pub(super) const ALLOWED: &str = "allowed";
pub(super) const DENIED: &str = "denied";
/// How many used destinations are remembered, so that each is logged once.
const REMEMBERED: usize = 16_384;

pub(super) struct Packets {
    netlink: Netlink,
    /// How many of the socket's drops have been reported.
    drops: u32,
    used: HashSet<Kind>,
}

// The numbers are those of the kernel's nfnetlink_log.h.
fn configuration(body: Attributes) -> Vec<u8> {
    body.message((libc::NFNL_SUBSYS_ULOG << 8 | 1) as u16, 0, libc::AF_UNSPEC, GROUP)
}

impl Packets {
    pub fn listen() -> io::Result<Self> {
        let mut netlink = Netlink::open()?;
        // Bind; copy the first 64 bytes; send each packet at once, and so in a datagram of its own.
        let body = attributes().bytes(1, &[1]).bytes(2, &[0, 0, 0, 64, 2, 0]);
        netlink.ask(&configuration(body.number(5, 1)), |_| {})?;
        Ok(Self { netlink, drops: 0, used: HashSet::new() })
    }

    /// Leaves the group to the next listener.
    pub fn stop(&mut self) {
        self.netlink.ask(&configuration(attributes().bytes(1, &[2])), |_| {}).ok();
    }

    /// How many packets have found no room, since the last call.
    pub fn take_lost(&mut self) -> u64 {
        let drops = crate::sys::drops(self.netlink.as_fd()).unwrap_or(self.drops);
        drops.wrapping_sub(std::mem::replace(&mut self.drops, drops)).into()
    }

    pub fn ready(&self) -> io::Result<OwnedFd> {
        self.netlink.as_fd().try_clone_to_owned()
    }

    /// Hands over what is waiting, up to a bound. Returns whether there was anything.
    pub fn drain(&mut self, sandbox: SandboxId, mut each: impl FnMut(&Report)) -> bool {
        let mut any = false;
        // The only error is an overflow, which `take_lost` counts.
        let _ = self.netlink.read(4096, |message| {
            any = true;
            let is_allowed = find(message, 10).map(c_text) == Some(ALLOWED.as_bytes());
            let kind = find(message, 9).and_then(|packet| describe(sandbox, packet, is_allowed));
            if self.used.len() == REMEMBERED {
                self.used.clear();
            }
            if let Some(kind) = kind.filter(|kind| !is_allowed || self.used.insert(*kind)) {
                each(&Report::of_kind(kind));
            }
        });
        any
    }
}

pub(super) fn describe(sandbox: SandboxId, packet: &[u8], is_allowed: bool) -> Option<Kind> {
    let first = *packet.first()?;
    let (address, protocol, rest) = match first >> 4 {
        4 => (IpAddr::from(number::<4>(packet, 16)?), packet[9], packet.get(20..)?),
        _ => (IpAddr::from(number::<16>(packet, 24)?), packet[6], packet.get(40..)?),
    };
    let port = number(rest, 2).map_or(0, u16::from_be_bytes);
    let (protocol, port, is_plain) = match protocol {
        _ if address.is_ipv4() && first != 0x45 => (0, 0, false),
        6 | 17 => (protocol, port, true),
        1 | 58 => (Protocol::Icmp as u8, 0, true),
        _ => (0, 0, false),
    };
    let finding = match (is_allowed, is_plain) {
        (true, _) => Finding::ALLOWED,
        (false, true) => Finding::DESTINATION,
        (false, false) => Finding::ODD_PACKET,
    };
    let destination = Endpoint { address: address.into(), port: port.into() };
    Some(Kind { finding, protocol, destination, ..Kind::lost(sandbox) })
}

/// Where a TCP client was going before it was sent to `door`. None if it went there by itself.
///
/// The numbers are those of the kernel's nfnetlink_conntrack.h.
pub(super) fn first_destination(
    netlink: &mut Netlink,
    client: SocketAddr,
    door: u16,
) -> Option<SocketAddr> {
    let address = Address::from(client.ip());
    let (family, source, target) =
        if address.is_v4() { (libc::AF_INET, 1, 2) } else { (libc::AF_INET6, 3, 4) };
    let ends =
        attributes().bytes(source, &octets(address.loopback())).bytes(target, &octets(address));
    let ports = attributes().bytes(1, &[Protocol::Tcp as u8]).bytes(2, &door.to_be_bytes());
    let reply = attributes().nest(1, ends).nest(2, ports.bytes(3, &client.port().to_be_bytes()));
    let kind = (libc::NFNL_SUBSYS_CTNETLINK << 8 | 1) as u16;
    let read = |answer: &[u8]| {
        let original = find(answer, 1)?;
        let ip = find(find(original, 1)?, target)?;
        let ip = number::<16>(ip, 0).map(IpAddr::from).or(number::<4>(ip, 0).map(IpAddr::from))?;
        Some(SocketAddr::new(ip, u16::from_be_bytes(number(find(find(original, 2)?, 3)?, 0)?)))
    };
    let mut found = None;
    let request = attributes().nest(2, reply).message(kind, 0, family, 0);
    netlink.ask(&request, |answer| found = read(answer)).ok()?;
    found.filter(|found| *found != SocketAddr::new(address.loopback().into(), door))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn any_start_of_a_packet_can_be_read(packet in prop::collection::vec(any::<u8>(), 0..64)) {
            let kind = describe(SandboxId(1), &packet, false);
            prop_assert!(kind.is_some() || packet.len() < 40);
            prop_assert!(kind.is_none_or(|kind| kind.finding != Finding::ALLOWED));
        }
    }
}
