//! Which sockets a sandbox may make, and which are its own.

use agent_common::Protocol;
use agent_common::maps::{Socket, State};

use crate::kernel::{self, SOCKETS, Sock};

const ICMP_V6: u32 = 58;

/// Returns whether the socket may exist.
///
/// Raw sockets write their own headers, and MPTCP and its kin open paths that the program never
/// named. Clients that ask for MPTCP fall back to TCP.
#[inline(always)]
pub fn create(sock: Sock) -> bool {
    if sock.is_tcp() {
        // Now, since `listen` has no hook but one that would run several times a connection.
        adopt(sock);
        return true;
    }
    let ping = sock.is_datagram()
        && (sock.protocol() == Protocol::Icmp as u32 || sock.protocol() == ICMP_V6);
    if let Some(socket) = adopt(sock) {
        kernel::note_caller(&mut socket.process);
    }
    ping || sock.is_udp() || kernel::config().audit != 0
}

/// Whether a socket option joins a multicast or anycast group. The kernel would announce that on
/// the link, group and all, from a socket that no program of ours sees.
#[inline(always)]
pub fn joins_group((level, name): (i32, i32)) -> bool {
    const IP: i32 = 0;
    const IPV6: i32 = 41;
    // MCAST_JOIN_GROUP and _SOURCE_GROUP; IP_ADD_MEMBERSHIP and _SOURCE_MEMBERSHIP;
    // IPV6_ADD_MEMBERSHIP and IPV6_JOIN_ANYCAST.
    matches!((level, name), (IP | IPV6, 42 | 46) | (IP, 35 | 39) | (IPV6, 20 | 27))
}

/// Whether a socket option lets a UDP socket share its port. Which of two sockets gets a datagram
/// is settled only after we have looked, and the other may be a service's outside.
#[inline(always)]
pub fn shares_port(sock: Sock, option: (i32, i32)) -> bool {
    // SO_REUSEADDR and SO_REUSEPORT.
    matches!(option, (kernel::SOL_SOCKET, 2 | 15)) && sock.is_udp()
}

/// The socket's storage, marked as this sandbox's.
#[inline(always)]
pub fn adopt(sock: Sock) -> Option<&'static mut Socket> {
    let socket = SOCKETS.create(sock)?;
    let sandbox = kernel::config().sandbox;
    if socket.sandbox != sandbox {
        // Its verdict, if any, came from an earlier sandbox on this cgroup.
        (socket.sandbox, socket.state) = (sandbox, State::NEW);
    }
    Some(socket)
}

#[inline(always)]
pub fn is_ours(sock: Sock) -> bool {
    SOCKETS.of(sock).is_some_and(|socket| socket.sandbox == kernel::config().sandbox)
}
