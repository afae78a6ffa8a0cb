//! The loopback listeners that the programs redirect a sandbox to.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener, UdpSocket};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use agent_common::maps::{Doors, RESOLVER_SLOTS};
use anyhow::{Context, Result};
use socket2::{Domain, Socket, Type};

/// Readies a socket before it is bound.
type Prepare<'a> = &'a dyn Fn(&Socket) -> Result<()>;

const BACKLOG: i32 = 4096;

/// Each list has those for IPv4, and then any for IPv6.
#[derive(Default)]
pub struct Listeners {
    pub dns_udp: Vec<UdpSocket>,
    pub dns_tcp: Vec<TcpListener>,
    pub relay: Vec<TcpListener>,
}

impl Listeners {
    /// Opens them in the calling thread's network namespace.
    pub fn open(prepare: Prepare<'_>) -> Result<Self> {
        let mut listeners = Self::default();
        listeners.open_on(Ipv4Addr::LOCALHOST.into(), prepare).context(
            "cannot listen on 127.0.0.1. Bring the loopback interface up with `ip link set lo up`",
        )?;
        // A host without IPv6 has no ::1, and the programs refuse what would go there.
        if UdpSocket::bind((Ipv6Addr::LOCALHOST, 0)).is_ok() {
            listeners
                .open_on(Ipv6Addr::LOCALHOST.into(), prepare)
                .context("cannot listen on ::1")?;
        }
        Ok(listeners)
    }

    fn open_on(&mut self, ip: IpAddr, prepare: Prepare<'_>) -> Result<()> {
        let open = |kind: Type| -> Result<Socket> {
            let address = SocketAddr::new(ip, 0);
            let socket = Socket::new(Domain::for_address(address), kind.nonblocking(), None)?;
            prepare(&socket)?;
            socket.bind(&address.into())?;
            if kind == Type::STREAM {
                // Loopback is never congested, and a host's own choice may pace each packet with a timer.
                socket.set_tcp_congestion(b"reno")?;
                socket.listen(BACKLOG)?;
            }
            Ok(socket)
        };
        for _ in 0..RESOLVER_SLOTS {
            self.dns_udp.push(open(Type::DGRAM)?.into());
        }
        self.dns_tcp.push(open(Type::STREAM)?.into());
        self.relay.push(open(Type::STREAM)?.into());
        Ok(())
    }

    /// Their ports, for IPv4 and IPv6.
    pub fn ports(&self) -> io::Result<[Doors; 2]> {
        let mut doors = [Doors::default(); 2];
        for (index, socket) in self.dns_udp.iter().enumerate() {
            doors[index / RESOLVER_SLOTS].dns_udp[index % RESOLVER_SLOTS] =
                socket.local_addr()?.port();
        }
        for ((doors, dns), relay) in doors.iter_mut().zip(&self.dns_tcp).zip(&self.relay) {
            (doors.dns_tcp, doors.relay) = (dns.local_addr()?.port(), relay.local_addr()?.port());
        }
        Ok(doors)
    }

    pub fn descriptors(&self) -> Vec<BorrowedFd<'_>> {
        let streams = self.dns_tcp.iter().chain(&self.relay).map(AsFd::as_fd);
        self.dns_udp.iter().map(AsFd::as_fd).chain(streams).collect()
    }

    pub fn from_descriptors(descriptors: Vec<OwnedFd>) -> Option<Self> {
        let families =
            [1, 2].into_iter().find(|count| count * (RESOLVER_SLOTS + 2) == descriptors.len())?;
        let mut descriptors = descriptors.into_iter();
        Some(Self {
            dns_udp: descriptors.by_ref().take(families * RESOLVER_SLOTS).map(Into::into).collect(),
            dns_tcp: descriptors.by_ref().take(families).map(Into::into).collect(),
            relay: descriptors.map(Into::into).collect(),
        })
    }
}
