//! Tells a socket at once that it has been refused, in one network namespace.

use std::io;
use std::net::{IpAddr, SocketAddr};

use agent_common::maps::Endpoint;
use agent_common::report::Report;
use agent_common::{Address, Protocol};
use socket2::{Domain, SockFilter, Socket, Type};

use super::diag::SocketId;
use super::nftables::RefusalTable;
use super::{Diag, Error};

pub struct Refuser {
    _table: Option<RefusalTable>,
    pub diag: Diag,
    icmp_v4: Option<Socket>,
    /// Absent on a kernel without IPv6.
    icmp_v6: Option<Socket>,
}

impl Refuser {
    /// Sets up in the calling thread's network namespace, with a table of the given name.
    pub fn new(table: &str) -> Result<Self, Error> {
        let icmp_v6 = match icmp_socket(Domain::IPV6, socket2::Protocol::ICMPV6) {
            Err(error) if error.raw_os_error() == Some(libc::EAFNOSUPPORT) => None,
            result => Some(result.map_err(Error::Icmp)?),
        };
        Ok(Self {
            _table: Some(RefusalTable::install(table).map_err(Error::Nftables)?),
            diag: Diag::open().map_err(Error::Reset)?,
            icmp_v4: Some(
                icmp_socket(Domain::IPV4, socket2::Protocol::ICMPV4).map_err(Error::Icmp)?,
            ),
            icmp_v6,
        })
    }

    /// For an engine with no programs, whose nftables rules speak their own refusals.
    pub fn idle() -> io::Result<Self> {
        Ok(Self { _table: None, diag: Diag::unchecked()?, icmp_v4: None, icmp_v6: None })
    }

    /// Answers for a packet that the programs dropped.
    pub fn answer(&self, report: &Report) -> io::Result<()> {
        match report.kind.protocol {
            _ if report.cookie == 0 => Ok(()),
            protocol if protocol == Protocol::Tcp as u8 => {
                let Report { source, peer, interface: [low, middle, high], cookie, .. } = *report;
                let interface = u32::from_le_bytes([low, middle, high, 0]);
                self.diag.reset(&SocketId { source, peer, interface, cookie })
            }
            protocol if protocol == Protocol::Udp as u8 => {
                self.prohibit(&report.source, &report.peer, false)
            }
            protocol if protocol == Protocol::Icmp as u8 => {
                self.prohibit(&report.source, &report.peer, true)
            }
            _ => Ok(()),
        }
    }

    /// Sends the source of a datagram the ICMP error that a router would have.
    fn prohibit(&self, source: &Endpoint, peer: &Endpoint, is_ping: bool) -> io::Result<()> {
        let socket =
            if source.address.is_v4() { self.icmp_v4.as_ref() } else { self.icmp_v6.as_ref() };
        let to = SocketAddr::new(source.address.into(), 0);
        socket
            .ok_or(io::ErrorKind::Unsupported)?
            .send_to(&prohibited(source, peer, is_ping), &to.into())
            .map(drop)
    }
}

/// A raw socket that only sends.
fn icmp_socket(domain: Domain, protocol: socket2::Protocol) -> io::Result<Socket> {
    let socket = Socket::new(domain, Type::RAW.nonblocking(), Some(protocol))?;
    socket.attach_filter(&[SockFilter::new((libc::BPF_RET | libc::BPF_K) as u16, 0, 0, 0)])?;
    Ok(socket)
}

pub(super) fn octets(address: Address) -> Vec<u8> {
    match address.into() {
        IpAddr::V4(ip) => ip.octets().into(),
        IpAddr::V6(ip) => ip.octets().into(),
    }
}

pub(super) fn ports(source: &Endpoint, peer: &Endpoint) -> [u8; 4] {
    (source.port << 16 | peer.port).to_be_bytes()
}

/// "Administratively prohibited", quoting the headers of an empty datagram or echo request.
fn prohibited(source: &Endpoint, peer: &Endpoint, is_ping: bool) -> Vec<u8> {
    const UDP: u8 = Protocol::Udp as u8;
    let (protocol, echo) = match (is_ping, source.address.is_v4()) {
        (false, _) => (UDP, 0),
        (true, true) => (Protocol::Icmp as u8, 8),
        (true, false) => (58, 128),
    };
    let start: &[u8] = if source.address.is_v4() {
        &[3, 13, 0, 0, 0, 0, 0, 0, 0x45, 0, 0, 28, 0, 0, 0, 0, 64, protocol, 0, 0]
    } else {
        &[1, 1, 0, 0, 0, 0, 0, 0, 0x60, 0, 0, 0, 0, 8, protocol, 64]
    };
    let ports = ports(source, peer);
    let header = if is_ping { [[echo, 0, 0, 0], ports] } else { [ports, [0, 8, 0, 0]] };
    let mut message =
        [start, &octets(source.address), &octets(peer.address), header.as_flattened()].concat();
    // The kernel sums ICMPv6 itself.
    if source.address.is_v4() {
        for (range, field) in [(8..28, 18), (0..36, 2)] {
            let sum = checksum(&message[range]);
            message[field..field + 2].copy_from_slice(&sum.to_be_bytes());
        }
    }
    message
}

fn checksum(bytes: &[u8]) -> u16 {
    let sum: u32 =
        bytes.as_chunks().0.iter().map(|pair| u32::from(u16::from_be_bytes(*pair))).sum();
    let sum = (sum & 0xffff) + (sum >> 16);
    !((sum & 0xffff) + (sum >> 16)) as u16
}
