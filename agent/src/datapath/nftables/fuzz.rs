//! The fuzz target for the packets that the rules log.

use agent_common::maps::SandboxId;
use agent_common::report::Finding;

use super::netlink::{attributes, find};
use super::packets::describe;
use crate::fuzz::{Target, seeds};

pub const TARGETS: &[Target] =
    &[Target { name: "packet", check: packet, seeds: || seeds(PACKETS) }];

const PACKETS: [&[u8]; 2] = [
    b"\x45\0\0\x1c\0\0\x40\0\x40\x11\0\0\xc0\0\x02\x01\xc0\0\x02\x02\x80\0\x01\xbb\0\x08\0\0",
    b"\x60\0\0\0\0\x04\x06\x40sixteen bytes ofsixteen bytes to\x80\0\x01\xbb",
];
/// The headers of a netfilter message.
const BEFORE_ATTRIBUTES: usize = 20;

fn packet(packet: &[u8]) {
    assert!(find(packet, 9).is_none_or(|found| found.len() < packet.len()));
    let message = attributes().bytes(10, &packet[..packet.len() % 7]).bytes(9, packet);
    let message = message.message(0, 0, 0, 0);
    assert_eq!(find(&message[BEFORE_ATTRIBUTES..], 9), Some(packet));

    // The kernel copies only the start of a packet.
    let [whole, start] =
        [packet, &packet[..packet.len().min(64)]].map(|part| describe(SandboxId(1), part, false));
    assert!(whole == start);
    assert!(whole.map_or(packet.len() < 40, |kind| kind.finding != Finding::ALLOWED));
}
