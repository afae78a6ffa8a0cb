//! A tap on the far end of the veth: the proof of what did and did not leave the client.

use std::io::Read;
use std::net::IpAddr;
use std::sync::{Mutex, MutexGuard};

use socket2::{Domain, Protocol, Socket, Type};

use crate::{Family, Host, Lab};

/// Room for all that a test sends between two looks.
const BUFFER: usize = 256 << 20;
const ETHERNET_HEADER: usize = 14;

/// Every packet that has left the client since the tap was made, whatever its protocol.
pub struct Wire {
    socket: Socket,
    seen: Mutex<Vec<Packet>>,
}

#[derive(Clone, Debug)]
pub struct Packet {
    pub destination: IpAddr,
    /// The IP protocol number.
    pub protocol: u8,
    /// The destination port, or 0 if it is neither TCP nor UDP.
    pub port: u16,
    /// The source port and sequence number, if it is TCP.
    segment: Option<(u16, u32)>,
    /// What follows the TCP or UDP header; for other protocols, the IP header.
    pub payload: Vec<u8>,
}

impl Lab {
    pub fn wire(&self) -> Wire {
        let every_protocol = Protocol::from(i32::from((libc::ETH_P_ALL as u16).to_be()));
        let open = || Socket::new(Domain::PACKET, Type::RAW, Some(every_protocol));
        let socket = self.internet.enter(open).expect("open a packet socket");
        rustix::net::sockopt::set_socket_recv_buffer_size_force(&socket, BUFFER)
            .expect("enlarge the tap's buffer");
        socket.set_nonblocking(true).expect("make the tap non-blocking");
        Wire { socket, seen: Mutex::default() }
    }
}

impl Wire {
    pub fn packets(&self) -> Vec<Packet> {
        self.read().clone()
    }

    /// The packets so far, which it then forgets.
    pub fn take(&self) -> Vec<Packet> {
        std::mem::take(&mut self.read())
    }

    fn read(&self) -> MutexGuard<'_, Vec<Packet>> {
        let mut seen = self.seen.lock().unwrap();
        let mut frame = vec![0; 1 << 17];
        let mut queued = 0;
        while let Ok(length) = (&self.socket).read(&mut frame) {
            // With a generous guess at what the kernel charges for each packet.
            queued += length + 2048;
            seen.extend(parse(&frame[..length]));
        }
        assert!(queued < BUFFER, "the tap may have overflowed, so it proves nothing");
        seen
    }

    pub fn to(&self, host: Host) -> Vec<Packet> {
        let mut packets = self.packets();
        packets.retain(|packet| host.has(packet.destination));
        packets
    }

    pub fn count_to(&self, host: Host) -> usize {
        self.to(host).len()
    }

    /// Whether any one packet held these bytes.
    pub fn carried(&self, bytes: impl AsRef<[u8]>) -> bool {
        let bytes = bytes.as_ref();
        let holds = |packet: &Packet| packet.payload.windows(bytes.len()).any(|at| at == bytes);
        self.packets().iter().any(holds)
    }

    /// How far into the stream from a TCP port the packets reach, counted from the first of them.
    pub fn reach(&self, source_port: u16) -> usize {
        let packets = self.packets();
        let mut start = None;
        let ends = packets.iter().filter_map(|packet| {
            let (_, sequence) = packet.segment.filter(|(port, _)| *port == source_port)?;
            let offset = sequence.wrapping_sub(*start.get_or_insert(sequence));
            (!packet.payload.is_empty()).then(|| offset as usize + packet.payload.len())
        });
        ends.max().unwrap_or(0)
    }

    /// Forgets what has been seen, as after a control.
    pub fn clear(&self) {
        self.read().clear();
    }
}

/// Reads an IP packet that came from the client, leaving out the link's own multicast chatter.
fn parse(frame: &[u8]) -> Option<Packet> {
    let (ethernet, ip) = frame.split_at_checked(ETHERNET_HEADER)?;
    if ethernet[6..12] != [2, 0, 0, 0, 0, 2] {
        return None;
    }
    let (destination, protocol, header) = match i32::from(u16::from_be_bytes(field(ethernet, 12)?))
    {
        libc::ETH_P_IP => (IpAddr::from(field::<4>(ip, 16)?), ip[9], (ip[0] & 15) * 4),
        libc::ETH_P_IPV6 => (IpAddr::from(field::<16>(ip, 24)?), ip[6], 40),
        _ => return None,
    };
    let is_chatter = matches!(protocol.into(), libc::IPPROTO_HOPOPTS | libc::IPPROTO_ICMPV6);
    if Family::of(destination) == Family::V6 && destination.is_multicast() && is_chatter {
        return None;
    }
    let transport = ip.get(header.into()..)?;
    let port = field(transport, 2).map_or(0, u16::from_be_bytes);
    let segment = field(transport, 0).zip(field(transport, 4));
    let segment = segment.filter(|_| i32::from(protocol) == libc::IPPROTO_TCP);
    let (port, header) = match protocol.into() {
        libc::IPPROTO_TCP => (port, transport.get(12).map_or(0, |offset| (offset >> 4) * 4)),
        libc::IPPROTO_UDP => (port, 8),
        _ => (0, 0),
    };
    Some(Packet {
        destination,
        protocol,
        port,
        segment: segment.map(|(port, at)| (u16::from_be_bytes(port), u32::from_be_bytes(at))),
        payload: transport.get(header.into()..).unwrap_or_default().to_vec(),
    })
}

fn field<const N: usize>(bytes: &[u8], offset: usize) -> Option<[u8; N]> {
    bytes.get(offset..)?.first_chunk().copied()
}
