//! Holds each TCP segment against its socket's verdict.

use agent_common::maps::{INSIDE_PRIORITY, Socket, State};
use agent_common::report::Finding;
use agent_common::{Access, Address, Protocol};

use crate::emit::{self, Facts};
use crate::kernel::{self, HELLOS, Skb, Sock};
use crate::local::{self, LOOPBACK, Receiver};
use crate::packet::{self, Packet};
use crate::server_name::{self, Outcome};
use crate::{decide, sockets};

const TCP: u8 = Protocol::Tcp as u8;

/// Returns whether the segment may leave.
#[inline(always)]
pub fn egress(skb: Skb, sock: Sock) -> bool {
    let Some(socket) = sockets::adopt(sock) else { return false };
    let peer = sock.peer();
    let is_direct = socket.state.is_direct();
    if is_direct && decide::is_overdue(socket.sandbox) {
        return false;
    }
    // Nearly every segment ends here.
    if socket.state == State::OPEN
        && socket.peer.port != 0
        && socket.peer == peer
        && packet::is_plain_tcp(skb)
    {
        return true;
    }
    let mut packet = Packet::default();
    let plain = packet.read(skb) && packet.protocol == TCP;

    if sock.is_listening() {
        socket.state = State::INBOUND;
    }
    if socket.state == State::INBOUND {
        // `call` holds no lock, and so can mark a socket that has since stopped listening.
        let has_dialled = packet.is_syn() || (peer.port != 0 && socket.peer == peer);
        return plain
            && !has_dialled
            && answer(skb, &packet.destination.address, packet.source.port, socket);
    }

    // The verdict is about the socket's peer. The packet's may differ, since NAT has run by now.
    if socket.peer.port == 0 {
        (socket.peer, socket.start) = (peer, packet.sequence);
        // The engine resets what a new policy forbids, but cannot see a socket before its SYN.
        if is_direct
            && socket.generation != kernel::config().generation
            && decide::access(&socket.destination, TCP) != socket.access
        {
            return end(skb, sock, socket, Finding::DESTINATION);
        }
    }
    if socket.state == State::NEW {
        // It was connected before the sandbox began, so its opening cannot be checked.
        (socket.destination, socket.peer) = (peer, peer);
        let access = decide::access(&peer, TCP);
        let inside = skb.interface() == LOOPBACK
            && local::deliver(skb, &packet, socket, true) == Receiver::Sibling;
        if !inside && (!access.is_direct() || !access.has(Access::UNCHECKED)) {
            return end(skb, sock, socket, Finding::DESTINATION);
        }
        (socket.state, socket.access) = (if inside { State::INSIDE } else { State::OPEN }, access);
    }

    let outcome = match socket.state {
        State::ENDED if plain && packet.is_bare_reset() => return true,
        State::ENDED | State::REFUSED => Outcome::Reset,
        _ if !plain => Outcome::Refuse(Finding::ODD_PACKET),
        _ if socket.peer != peer => Outcome::Refuse(Finding::DESTINATION),
        State::OPEN => Outcome::Pass,
        State::INSIDE => {
            skb.set_priority(INSIDE_PRIORITY);
            Outcome::Pass
        }
        State::LOCAL => stay_inside(skb, &packet, socket),
        State::HELLO | State::SETTLING => server_name::inspect(skb, sock, &packet, socket),
        _ => Outcome::Refuse(Finding::DESTINATION),
    };
    match outcome {
        Outcome::Pass => true,
        Outcome::Later => false,
        Outcome::Reset => {
            if socket.state != State::REFUSED {
                socket.state = State::ENDED;
            }
            remind(skb, sock, socket)
        }
        Outcome::Refuse(finding) => end(skb, sock, socket, finding),
    }
}

/// Returns whether a segment may reach a listener. Its SYN-ACK could not be stopped: with SYN
/// cookies, and over IPv6 on older kernels, that passes no cgroup program.
#[inline(always)]
pub fn call(skb: Skb, sock: Sock) -> bool {
    let Some(socket) = sockets::adopt(sock) else { return false };
    // The sockets that it accepts inherit this.
    (socket.state, socket.redirected) = (State::INBOUND, 0);
    if skb.interface() == LOOPBACK {
        return true;
    }
    let mut packet = Packet::default();
    // The addresses are read even from a packet that has options.
    packet.read(skb);
    answer(skb, &packet.source.address, sock.port(), socket)
}

#[inline(always)]
fn answer(skb: Skb, caller: &Address, own_port: u32, socket: &mut Socket) -> bool {
    if local::may_answer(skb, caller) {
        return true;
    }
    // The caller's port is left out, so that its attempts fold into one kind.
    (socket.destination.address, socket.destination.port) = (*caller, own_port);
    emit::report(socket, &Facts::new(Finding::INBOUND, TCP));
    false
}

/// Looks again at who is listening, since that can change between `connect` and the SYN.
#[inline(always)]
fn stay_inside(skb: Skb, packet: &Packet, socket: &mut Socket) -> Outcome {
    if skb.interface() != LOOPBACK {
        return Outcome::Refuse(Finding::DESTINATION);
    }
    match local::deliver(skb, packet, socket, true) {
        Receiver::Sibling => socket.state = State::INSIDE,
        Receiver::Outsider | Receiver::OthersDoor => return Outcome::Refuse(Finding::DESTINATION),
        // Nothing is certain before the handshake, so Fast Open has to fall back to one.
        _ if packet.is_syn() && packet.length != 0 => return Outcome::Later,
        Receiver::Nobody if packet.length != 0 => return Outcome::Reset,
        // A connection in TIME_WAIT hides the listener behind it.
        Receiver::Nobody if socket.redirected != 0 => {
            local::note_asker(packet, socket);
            skb.set_priority(INSIDE_PRIORITY);
        }
        Receiver::Nobody | Receiver::Door | Receiver::Listener => {}
    }
    Outcome::Pass
}

/// Refuses a connection for good, and has the engine reset it.
#[inline(always)]
fn end(skb: Skb, sock: Sock, socket: &mut Socket, finding: Finding) -> bool {
    let source = sock.local();
    let mut facts = Facts::new(finding, TCP);
    if finding == Finding::WRONG_NAME {
        facts.name = HELLOS.of(sock).map(|handshake| handshake.hello.padded_name());
    }
    socket.state = State::OPEN;
    if kernel::config().audit == 0 {
        socket.state = State::ENDED;
        (facts.waiting, facts.cookie, facts.interface) =
            (Some(&source), skb.cookie(), sock.interface());
    }
    emit::report(socket, &facts);
    false
}

/// TCP offers a dropped segment again and again, until the engine resets its socket.
#[inline(always)]
fn remind(skb: Skb, sock: Sock, socket: &Socket) -> bool {
    let source = sock.local();
    let (waiting, cookie, interface) = (Some(&source), skb.cookie(), sock.interface());
    emit::report(
        socket,
        &Facts { again: true, waiting, cookie, interface, ..Facts::new(Finding::DESTINATION, TCP) },
    );
    false
}
