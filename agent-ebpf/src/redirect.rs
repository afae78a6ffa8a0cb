//! Sends DNS to the sandbox's resolver, whichever server it aims at, and hides the detour.

use agent_common::Address;
use agent_common::maps::{Doors, Endpoint};

use crate::kernel::{self, Call, SOCKETS};
use crate::sockets;

pub const DNS_PORT: u32 = 53;

/// The doors that a socket can reach when it aims at `address`.
#[inline(always)]
pub fn doors(address: &Address) -> &'static Doors {
    let config = kernel::config();
    if address.is_v4() { &config.doors_v4 } else { &config.doors_v6 }
}

/// Handles the address of a datagram. The packet itself is judged on its way out, so that a
/// `connect` that sends nothing passes in silence. Returns whether the call may go on.
#[inline(always)]
pub fn datagram<const V6: bool>(call: &Call<V6>) -> bool {
    let Some(socket) = sockets::adopt(call.sock()) else { return false };
    kernel::note_caller(&mut socket.process);
    let to = call.endpoint();
    if to.port != DNS_PORT || !call.sock().is_udp() {
        return true;
    }
    let slot = match socket.resolvers.iter().position(|resolver| *resolver == to.address) {
        Some(slot) => slot,
        None => usize::from(socket.next_resolver),
    };
    // Spelled out, since the verifier loses track of a bounded index.
    let [first, second, third] = &mut socket.resolvers;
    let [a, b, c] = doors(&to.address).dns_udp;
    let (resolver, door, next) = match slot {
        0 => (first, a, 1),
        1 => (second, b, 2),
        _ => (third, c, 0),
    };
    if *resolver != to.address {
        (*resolver, socket.next_resolver) = (to.address, next);
    }
    socket.redirected = 1;
    call.set_endpoint(&Endpoint { address: to.address.loopback(), port: door.into() });
    door != 0
}

/// Gives the program back the address that it aimed at, in place of a door's.
#[inline(always)]
pub fn restore<const V6: bool>(call: &Call<V6>) {
    let from = call.endpoint();
    if !from.address.is_loopback() {
        return;
    }
    let Some(socket) = SOCKETS.of(call.sock()).filter(|socket| socket.redirected != 0) else {
        return;
    };
    if call.sock().is_tcp() {
        return call.set_endpoint(&socket.destination);
    }
    for (&door, &address) in doors(&from.address).dns_udp.iter().zip(&socket.resolvers) {
        if u32::from(door) == from.port {
            call.set_endpoint(&Endpoint { address, port: DNS_PORT });
        }
    }
}
