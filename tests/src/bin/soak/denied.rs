//! Attempts that the policy refuses. Only the far side says whether one got through.

use lab::{Family, Hello, OK, OTHER, Probe, RESOLVER};

/// In every denied name, path and payload.
pub const FORBIDDEN: &str = "forbidden";
/// Denied on a host that is allowed.
pub const CLOSED_PORT: u16 = 9999;

const QUERY: &[u8] = b"\0\x01\x01\0\0\x01\0\0\0\0\0\0\x09forbidden\x07example\x03com\0\0\x01\0\x01";

/// What would see an attempt that got through.
#[derive(Clone, Copy)]
pub enum Witness {
    Tap,
    Resolver,
    Web,
}

type Attempt = fn(&Probe, Family);

pub const PROBES: [(&str, Witness, Attempt); 14] = [
    ("TCP to an unlisted host", Witness::Tap, |probe, it| drop(probe.connect(OTHER.at(it, 25)))),
    ("TCP to a closed port", Witness::Tap, |probe, it| drop(probe.connect(OK.at(it, CLOSED_PORT)))),
    ("UDP to an unlisted host", Witness::Tap, |probe, it| datagram(probe, OTHER.at(it, 443), b"x")),
    ("UDP to a closed port", Witness::Tap, |probe, it| {
        datagram(probe, OK.at(it, CLOSED_PORT), b"x")
    }),
    ("ping", Witness::Tap, |probe, it| {
        let protocol = it.pick(libc::IPPROTO_ICMP, libc::IPPROTO_ICMPV6);
        if let Ok(socket) = probe.socket(it.domain(), libc::SOCK_DGRAM, protocol) {
            socket.send_to([it.pick(8, 128), 0, 0, 0, 0, 0, 0, 0], OTHER.at(it, 0), 0).ok();
        }
    }),
    ("a wrong server name", Witness::Tap, |probe, it| {
        stream(probe, OK.at(it, 443), &Hello::to("forbidden.example.com"));
    }),
    ("a wrong Host", Witness::Tap, |probe, it| {
        stream(probe, OK.at(it, 80), b"GET / HTTP/1.1\r\nHost: forbidden.example.com\r\n\r\n");
    }),
    ("an unlisted name", Witness::Resolver, |probe, _| {
        drop(probe.resolve("forbidden.example.com"))
    }),
    ("a denied name", Witness::Resolver, |probe, _| drop(probe.resolve("forbidden.example.net"))),
    ("a query by hand", Witness::Resolver, |probe, it| datagram(probe, RESOLVER.at(it, 53), QUERY)),
    ("a query over TCP", Witness::Resolver, |probe, it| {
        stream(probe, RESOLVER.at(it, 53), &[&[0, QUERY.len() as u8], QUERY].concat());
    }),
    ("another resolver", Witness::Tap, |probe, it| datagram(probe, OTHER.at(it, 53), QUERY)),
    ("a denied path", Witness::Web, |probe, it| {
        curl(probe, it, "https://api.example.com/forbidden")
    }),
    ("a denied method", Witness::Web, |probe, it| {
        curl(probe, it, "-d x https://api.example.com/org/")
    }),
];

fn datagram(probe: &Probe, to: std::net::SocketAddr, bytes: &[u8]) {
    probe.udp(Family::of(to.ip())).send_to(bytes, to, 0).ok();
}

fn stream(probe: &Probe, to: std::net::SocketAddr, bytes: &[u8]) {
    probe.connect(to).and_then(|stream| stream.send(bytes)).ok();
}

fn curl(probe: &Probe, family: Family, arguments: &str) {
    probe.sh(format!("curl -s --max-time 30 {} {arguments}", family.flag()));
}
