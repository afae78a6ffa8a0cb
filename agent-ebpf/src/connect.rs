//! Decides on a TCP connection before its first packet.

use agent_common::maps::{Endpoint, REFUSAL_MARK, Socket, State};
use agent_common::report::Finding;
use agent_common::{Access, Address, Protocol};

use crate::emit::{self, Facts};
use crate::kernel::{self, Call, HELLOS, RELAYED};
use crate::local::{self, LOOPBACK, Receiver};
use crate::redirect::{DNS_PORT, doors};
use crate::{decide, sockets};

const TCP: u8 = Protocol::Tcp as u8;

/// Stores the verdict with the socket, and returns whether the call may go on.
///
/// The kernel runs this only on a closed socket, so it cannot change a live connection's verdict.
#[inline(always)]
pub fn connect<const V6: bool>(call: &Call<V6>) -> bool {
    let Some(socket) = sockets::adopt(call.sock()) else { return false };
    if socket.state != State::NEW {
        HELLOS.delete(call.sock());
    }
    socket.destination = call.endpoint();
    if socket.destination.address.is_unspecified() {
        socket.destination.address = socket.destination.address.loopback();
        call.set_endpoint(&socket.destination);
    }
    (socket.peer.port, socket.redirected, socket.judged) = (0, 0, 0);
    (socket.generation, socket.server_name.0[0]) = (kernel::config().generation, 0);
    kernel::note_caller(&mut socket.process);

    if !local::may_send_from(&call.sock().local().address) {
        emit::report(socket, &Facts::new(Finding::FOREIGN_SOURCE, TCP));
        // Not with a RST, which would go to that address.
        if kernel::config().audit == 0 {
            socket.state = State::REFUSED;
            return false;
        }
    }
    socket.state = judge(call, socket);
    if socket.state != State::REFUSED {
        // The mark outlives a failed attempt.
        return call.sock().mark() != REFUSAL_MARK || call.set_mark(0);
    }
    // The engine's nftables table answers the mark with a RST. Where the engine is not, the
    // table is not either, and the call has to fail here, lest it hang.
    let door =
        Endpoint { address: Address::LOOPBACK_V4, port: kernel::config().doors_v4.dns_tcp.into() };
    listener(call, &door) == Receiver::Door && call.set_mark(REFUSAL_MARK)
}

#[inline(always)]
fn judge<const V6: bool>(call: &Call<V6>, socket: &mut Socket) -> State {
    let to = &socket.destination;
    if to.port == DNS_PORT {
        return through_door(call, socket, doors(&to.address).dns_tcp);
    }
    let mut receiver = Receiver::Outsider;
    if local::is_this_host(&to.address) {
        receiver = listener(call, to);
        if receiver == Receiver::Listener {
            return State::LOCAL;
        }
    }
    let access = decide::access(to, TCP);
    socket.access = access;
    if !access.is_open() || matches!(receiver, Receiver::Door | Receiver::OthersDoor) {
        // A closed port refuses anyone, and programs poll one while a server starts.
        if receiver == Receiver::Nobody {
            return State::REFUSED;
        }
        emit::report(socket, &Facts::new(Finding::DESTINATION, TCP));
        return if kernel::config().audit != 0 { State::OPEN } else { State::REFUSED };
    }
    if !access.has(Access::UNCHECKED) && RELAYED.get(&socket.sandbox).is_some() {
        return through_door(call, socket, doors(&socket.destination.address).relay);
    }
    if access.is_direct() && access.has(Access::UNCHECKED | Access::OTHER) {
        emit::report(socket, &Facts::new(Finding::ALLOWED, TCP));
        return if access.has(Access::UNCHECKED) { State::OPEN } else { State::HELLO };
    }
    if access.has(Access::HTTP | Access::RELAY) {
        return through_door(call, socket, doors(&socket.destination.address).relay);
    }
    State::HELLO
}

/// Redirects to one of the engine's listeners. Anyone can bind a dead engine's port, so it looks.
#[inline(always)]
fn through_door<const V6: bool>(call: &Call<V6>, socket: &mut Socket, port: u16) -> State {
    let door = Endpoint { address: socket.destination.address.loopback(), port: port.into() };
    if call.sock().interface() > LOOPBACK || listener(call, &door) != Receiver::Door {
        return State::REFUSED;
    }
    call.set_endpoint(&door);
    socket.redirected = 1;
    State::LOCAL
}

#[inline(never)]
fn listener<const V6: bool>(call: &Call<V6>, to: &Endpoint) -> Receiver {
    call.listener(to, Receiver::of).unwrap_or(Receiver::Nobody)
}
