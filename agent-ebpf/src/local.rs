//! Traffic that stays on this host: whose socket would get it?

use agent_common::Address;
use agent_common::maps::{Asker, AskerKey, Endpoint, INSIDE_PRIORITY, Socket, State};

use crate::kernel::{self, ASKERS, SOCKETS, Skb, Sock};
use crate::packet::Packet;

/// The index of the loopback interface, in every network namespace.
pub const LOOPBACK: u32 = 1;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Receiver {
    Nobody,
    Outsider,
    /// The engine, listening for another sandbox.
    OthersDoor,
    /// The engine, listening for this sandbox.
    Door,
    Listener,
    /// A connected TCP socket, or a UDP one, of this sandbox.
    Sibling,
}

impl Receiver {
    #[inline(always)]
    pub fn of(sock: Sock) -> Self {
        let Some(socket) = SOCKETS.of(sock) else {
            // Another engine's doors are in no map of ours.
            return if sock.priority() == INSIDE_PRIORITY {
                Self::OthersDoor
            } else {
                Self::Outsider
            };
        };
        let connected = sock.is_tcp() && !sock.is_listening();
        match (socket.sandbox == kernel::config().sandbox, socket.state == State::DOOR) {
            (false, false) => Self::Outsider,
            (false, true) => Self::OthersDoor,
            (true, true) if !connected => Self::Door,
            (true, _) if sock.is_listening() => Self::Listener,
            (true, _) => Self::Sibling,
        }
    }
}

#[inline(always)]
pub fn is_this_host(address: &Address) -> bool {
    address.is_loopback() || kernel::prefix(kernel::config().own_addresses, address).is_some()
}

/// Over IPv6 anyone can send from any address. Replies and errors would then go there, with what
/// they quote, from sockets that no program of ours sees.
#[inline(never)]
pub fn may_send_from(address: &Address) -> bool {
    address.is_v4() || address.is_unspecified() || is_this_host(address)
}

/// Finds who would get a packet on the loopback interface, and vouches for it if it stays inside.
#[inline(never)]
pub fn deliver(skb: Skb, packet: &Packet, socket: &Socket, tcp: bool) -> Receiver {
    let receiver = skb
        .receiver(tcp, &packet.source, &packet.destination, Receiver::of)
        .unwrap_or(Receiver::Nobody);
    // A connected socket can hide another's on its port, and step aside once we have looked.
    if !tcp && receiver == Receiver::Sibling {
        let behind = skb.receiver(false, &Endpoint::default(), &packet.destination, Receiver::of);
        if matches!(behind, Some(Receiver::Outsider | Receiver::OthersDoor)) {
            return Receiver::Outsider;
        }
    }
    if receiver == Receiver::Door {
        note_asker(packet, socket);
    }
    if matches!(receiver, Receiver::Door | Receiver::Listener | Receiver::Sibling) {
        skb.set_priority(INSIDE_PRIORITY);
    }
    receiver
}

/// Lets the engine find out who is at its door, and where they were going.
#[inline(never)]
pub fn note_asker(packet: &Packet, socket: &Socket) {
    let key =
        AskerKey { sandbox: socket.sandbox, client: packet.source, door: packet.destination.port };
    let known = ASKERS.get(&key).is_some_and(|asker| {
        asker.process.thread == socket.process.thread && asker.destination == socket.destination
    });
    if !known {
        ASKERS.insert(&key, &Asker { process: socket.process, destination: socket.destination });
    }
}

/// Whether the sandbox may answer someone who called it.
#[inline(always)]
pub fn may_answer(skb: Skb, caller: &Address) -> bool {
    skb.interface() == LOOPBACK || kernel::prefix(kernel::config().inbound, caller).is_some()
}
