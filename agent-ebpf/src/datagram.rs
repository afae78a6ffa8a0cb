//! Judges each UDP or ICMP packet by the addresses in its header.
//!
//! Several threads can be here for one socket at once, so no verdict rests on its storage.

use agent_common::maps::{Endpoint, Socket, State};
use agent_common::report::Finding;
use agent_common::{Address, Protocol};

use crate::emit::{self, Facts};
use crate::kernel::{self, CALLERS, Contact, FLOWS, Flow, SOCKETS, Skb, Sock};
use crate::local::{self, LOOPBACK, Receiver};
use crate::packet::Packet;
use crate::{decide, sockets};

const UDP: u8 = Protocol::Udp as u8;
/// How long after a datagram its sender may be answered.
const ANSWER_SECONDS: u32 = 300;
/// It reaches every socket on a port, and not only the one that a lookup finds.
const LOOPBACK_BROADCAST: Address = Address::v4(0x7fff_ffff_u32.to_be());

/// Returns whether the packet may leave.
#[inline(always)]
pub fn egress(skb: Skb, sock: Sock) -> bool {
    let Some(socket) = sockets::adopt(sock) else { return false };
    let mut packet = Packet::default();
    let plain = packet.read(skb) && sock.is_datagram();
    let to = &packet.destination;

    let (mut finding, mut receiver) = (Finding::DESTINATION, Receiver::Outsider);
    let mut may_pass = false;
    if !plain {
        finding = Finding::ODD_PACKET;
    } else if !local::may_send_from(&packet.source.address) {
        finding = Finding::FOREIGN_SOURCE;
    } else if skb.interface() != LOOPBACK {
        may_pass = true;
    } else if packet.protocol != UDP {
        // The kernel itself answers a ping.
        return true;
    } else {
        receiver = local::deliver(skb, &packet, socket, false);
        // A program can steer any address to loopback, where that address's rule is for nobody.
        let is_own = local::is_this_host(&to.address) && to.address != LOOPBACK_BROADCAST;
        if is_own && matches!(receiver, Receiver::Door | Receiver::Sibling) {
            return true;
        }
        may_pass = is_own || receiver == Receiver::Nobody;
    }
    if may_pass && is_allowed(skb, &packet, socket) {
        if socket.state == State::REFUSED {
            socket.state = State::NEW;
        }
        return true;
    }

    let was_refused = socket.state == State::REFUSED && socket.destination == *to;
    (socket.state, socket.destination, socket.peer) = (State::REFUSED, *to, *to);
    // For a ping it is the identifier, by which an ICMP error finds the socket.
    packet.source.port = sock.port();
    let mut facts = Facts::new(finding, packet.protocol);
    // A closed port refuses anyone, which is no denial.
    facts.again = receiver == Receiver::Nobody;
    if !was_refused && kernel::config().audit == 0 && local::may_send_from(&packet.source.address) {
        (facts.waiting, facts.cookie) = (Some(&packet.source), skb.cookie());
    }
    if !facts.again || facts.waiting.is_some() {
        emit::report(socket, &facts);
    }
    false
}

#[inline(always)]
fn is_allowed(skb: Skb, packet: &Packet, socket: &mut Socket) -> bool {
    let to = &packet.destination;
    let contact = contact(skb, to);
    let now = Flow { generation: kernel::config().generation, seconds: seconds() };
    // A flow outlives the pin that it began with, but not the policy.
    if let Some(flow) = FLOWS.get(&contact).filter(|flow| flow.generation == now.generation)
        && !decide::is_overdue(contact.sandbox)
    {
        // Looking its pin up now and then has the engine renew it, for the next policy's sake.
        if flow.seconds != now.seconds {
            flow.seconds = now.seconds;
            decide::access(to, packet.protocol);
        }
        return true;
    }
    // An address rule must not open a resolver that a rewrite of ours has missed.
    if to.port != crate::redirect::DNS_PORT && decide::access(to, packet.protocol).is_direct() {
        FLOWS.insert(&contact, &now);
        (socket.destination, socket.peer) = (*to, *to);
        emit::report(socket, &Facts::new(Finding::ALLOWED, packet.protocol));
        return true;
    }
    CALLERS.get(&contact).is_some_and(|called| now.seconds - *called < ANSWER_SECONDS)
        && local::may_answer(skb, &to.address)
}

/// Remembers who sent the sandbox a datagram, so that it may answer.
#[inline(always)]
pub fn ingress(skb: Skb, sock: Sock, packet: &Packet) {
    if !local::may_answer(skb, &packet.source.address) {
        return;
    }
    // A reply to the sandbox is no call, or its flow would outlive the rule that allowed it.
    let contact = contact(skb, &packet.source);
    let is_refused =
        |socket: &mut Socket| socket.state == State::REFUSED && socket.destination == packet.source;
    if FLOWS.get(&contact).is_some()
        || (sock.is_connected() && SOCKETS.of(sock).is_some_and(is_refused))
    {
        return;
    }
    let now = seconds();
    match CALLERS.get(&contact) {
        Some(called) => *called = now,
        None if decide::access(&packet.source, UDP).is_open() => {}
        None => CALLERS.insert(&contact, &now),
    }
}

#[inline(always)]
fn seconds() -> u32 {
    (kernel::now() >> 30) as u32
}

#[inline(always)]
fn contact(skb: Skb, endpoint: &Endpoint) -> Contact {
    Contact { cookie: skb.cookie(), sandbox: kernel::config().sandbox, endpoint: *endpoint }
}
