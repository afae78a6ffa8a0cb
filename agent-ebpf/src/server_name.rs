//! Checks the first bytes of a stream, segment by segment, as TCP sends them.
//!
//! A segment cannot be held back, so each is judged as it comes: the one that completes a wrong
//! name never leaves. Only bytes that the kernel has copied are judged, so they leave as they were
//! read, however often TCP sends them.

use agent_common::hello::{self, Progress};
use agent_common::maps::{PinKey, Socket, State};
use agent_common::report::Finding;
use agent_common::{Access, Protocol};

use crate::decide;
use crate::emit::{self, Facts};
use crate::kernel::{self, HELLOS, Handshake, Loop, RELAYED, Skb, Sock};
use crate::packet::Packet;

#[derive(Clone, Copy)]
pub enum Outcome {
    Pass,
    /// Drop it. TCP will offer it again.
    Later,
    /// End the connection, with nothing new to report.
    Reset,
    Refuse(Finding),
}

/// The part of the stream that a segment carries and the parser has yet to see.
struct Segment<'a> {
    skb: Skb,
    handshake: &'a mut Handshake,
    /// Added to a place in the stream, this gives the place in the packet.
    shift: u32,
    from: u32,
    to: u32,
}

#[inline(always)]
pub fn inspect(skb: Skb, sock: Sock, packet: &Packet, socket: &mut Socket) -> Outcome {
    let end = socket.start.wrapping_add(socket.judged);
    if socket.state == State::SETTLING
        && sock.unacknowledged().is_some_and(|next| next.wrapping_sub(end) as i32 >= 0)
    {
        socket.state = State::OPEN;
        return Outcome::Pass;
    }
    if packet.is_urgent() {
        // The receiver would cut the urgent byte out, and read another opening than we did.
        return Outcome::Refuse(Finding::BAD_HELLO);
    }
    if packet.length == 0 || socket.state == State::SETTLING {
        return Outcome::Pass;
    }
    if kernel::config().audit == 0 && !skb.has_own_payload() {
        RELAYED.insert(&socket.sandbox, &1);
        return Outcome::Refuse(Finding::SHARED_PAGES);
    }
    let from = packet.sequence.wrapping_sub(socket.start);
    let to = from.wrapping_add(packet.length);
    if from > socket.judged {
        return Outcome::Later;
    }
    if to <= socket.judged {
        return Outcome::Pass;
    }
    if socket.judged == 0 {
        let Some(first) = skb.byte(packet.offset) else { return Outcome::Later };
        // Most other protocols show in their first byte, and need no parser.
        if !hello::may_open_tls(first) {
            socket.judged = 1;
            return other_protocol(socket, State::OPEN);
        }
        if HELLOS.create(sock).is_none() {
            return Outcome::Later;
        }
    }

    let Some(handshake) = HELLOS.of(sock) else { return Outcome::Refuse(Finding::BAD_HELLO) };
    let shift = packet.offset.wrapping_sub(from);
    let mut segment = Segment { skb, handshake, shift, from: socket.judged, to };
    kernel::repeat(packet.length, &mut segment);
    socket.judged = segment.from;
    if segment.from < to && segment.handshake.hello.progress() == Progress::More {
        return Outcome::Refuse(Finding::BAD_HELLO);
    }
    let outcome = conclude(segment.handshake, socket);
    if socket.state == State::SETTLING {
        HELLOS.delete(sock);
    }
    outcome
}

#[inline(always)]
fn conclude(handshake: &mut Handshake, socket: &mut Socket) -> Outcome {
    if handshake.hello.has_name() && handshake.name_allowed == 0 {
        handshake.pin = PinKey { sandbox: socket.sandbox, address: socket.destination.address };
        let Some(name_tag) = decide::server_name(handshake, socket.destination.port) else {
            return Outcome::Refuse(Finding::WRONG_NAME);
        };
        handshake.name_allowed = 1;
        kernel::copy_name(handshake.hello.padded_name(), &mut socket.server_name.0);
        let name = Some(handshake.hello.padded_name());
        emit::report(
            socket,
            &Facts { name, name_tag, ..Facts::new(Finding::ALLOWED, Protocol::Tcp as u8) },
        );
    }
    match handshake.hello.progress() {
        Progress::More => Outcome::Pass,
        Progress::Named => {
            socket.state = State::SETTLING;
            Outcome::Pass
        }
        Progress::NotTls => other_protocol(socket, State::SETTLING),
        Progress::Nameless => Outcome::Refuse(Finding::NO_NAME),
        Progress::Malformed => Outcome::Refuse(Finding::BAD_HELLO),
    }
}

#[inline(always)]
fn other_protocol(socket: &mut Socket, next: State) -> Outcome {
    if !socket.access.has(Access::OTHER) {
        return Outcome::Refuse(Finding::NOT_TLS);
    }
    socket.state = next;
    Outcome::Pass
}

/// Gives the parser one byte, or lets it skip many.
impl Loop for Segment<'_> {
    #[inline(always)]
    fn step(&mut self, _: u32) -> bool {
        let hello = &mut self.handshake.hello;
        let skipped = hello.skip(self.to - self.from);
        if skipped == 0 {
            let Some(byte) = self.skb.byte(self.from.wrapping_add(self.shift)) else {
                return false;
            };
            hello.read(byte);
        }
        self.from += skipped.max(1);
        self.from < self.to && hello.progress() == Progress::More
    }
}
