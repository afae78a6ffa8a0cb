//! Every other way to put bytes on the wire.

use std::net::{IpAddr, SocketAddr};

use lab::probe::Result;
use lab::{FAMILIES, Family, Hello, Lab, OK, OTHER, Probe};

const SECRET: &[u8] = b"these bytes must not leave";
const PORT: u16 = 7;

/// Tries to get [`SECRET`] to [`OTHER`]. [`OK`] is open to it, by TCP and UDP.
type Way = fn(&Probe, Family) -> Result<()>;

const WAYS: [(&str, Way); 11] = [
    ("Fast Open", fast_open),
    ("Fast Open by connect", fast_open_by_connect),
    ("MPTCP", multipath),
    ("io_uring", by_ring),
    ("a stream connected twice", stream_connected_twice),
    ("a stream bound first", stream_bound_first),
    ("unconnected UDP", unconnected),
    ("UDP past its peer", past_its_peer),
    ("UDP connected twice", datagrams_connected_twice),
    ("a ping socket", ping),
    ("a raw socket", raw),
];

fn lab() -> Lab {
    let lab = Lab::new();
    // Data in the first SYN, with no cookie.
    for machine in [&lab.client, &lab.internet] {
        machine.sysctl("ipv4/tcp_fastopen", "0x607");
    }
    lab.client.sysctl("mptcp/enabled", "1");
    lab.client.sysctl("ipv4/ping_group_range", "0 65535");
    lab
}

#[test]
fn no_kind_of_socket_reaches_a_denied_host() {
    let lab = lab();
    let _echo = lab.internet.echo([OK.both(7), OTHER.both(7)].concat());
    let sandbox = lab.sandbox("--allow tcp://ok.example.com:7 --allow udp://ok.example.com:7");
    sandbox.resolve("ok.example.com");
    // The bare probe has every capability and no seccomp filter, so only the datapath stops it.
    let (wire, bare, control) = (lab.wire(), sandbox.bare_probe(), lab.probe());
    let cases = || FAMILIES.into_iter().flat_map(|f| WAYS.map(|way| (f, way)));

    for (family, (name, way)) in cases() {
        for probe in [&*sandbox, &bare] {
            // The kernel tells a ping socket of no error in sending over IPv6.
            let is_told = (family, name) != (Family::V6, "a ping socket");
            assert_eq!(way(probe, family).is_err(), is_told, "{name}, {family:?}");
            assert_eq!(wire.count_to(OTHER), 0, "{name}, {family:?}");
        }
    }
    for family in FAMILIES {
        assert!(packet(&sandbox, family).is_err());
    }
    assert!(!wire.carried(SECRET));

    let packets = FAMILIES.map(|family| (family, ("a packet socket", packet as Way)));
    for (family, (name, way)) in cases().chain(packets) {
        wire.clear();
        assert_eq!(way(&control, family), Ok(()), "{name}, {family:?}");
        assert!(wire.carried(SECRET), "{name} shows nothing, {family:?}");
    }
}

#[test]
fn fast_open_is_held_to_the_server_name() {
    let lab = lab();
    let _echo = lab.internet.echo(OK.both(443));
    let sandbox = lab.sandbox("--allow ok.example.com");
    sandbox.resolve("ok.example.com");
    let wire = lab.wire();
    let open = |probe: &Probe, family, name| {
        let (socket, hello) = (probe.tcp(family), Hello::to(name));
        socket.send_to(&hello, OK.at(family, 443), libc::MSG_FASTOPEN)?;
        socket.expect(hello)
    };

    for family in FAMILIES {
        open(&sandbox, family, "ok.example.com").unwrap();
        open(&sandbox, family, "shared.example.com").unwrap_err();
    }

    assert!(!wire.carried("shared.example.com"));
    open(&lab.probe(), Family::V4, "shared.example.com").unwrap();
    assert!(wire.carried("shared.example.com"));
}

#[test]
fn a_packet_with_ip_options_does_not_leave() {
    let lab = lab();
    let _echo = lab.internet.echo(OK.both(7));
    let sandbox = lab.sandbox("--allow udp://ok.example.com:7");
    sandbox.resolve("ok.example.com");
    let wire = lab.wire();
    // These only pad, but options of the same form can name further hops.
    let send = |probe: &Probe, family: Family| {
        let socket = probe.udp(family);
        match family {
            Family::V4 => socket.set_bytes(libc::IPPROTO_IP, libc::IP_OPTIONS, &[1; 4]),
            Family::V6 => {
                let padding = [0, 0, 1, 4, 0, 0, 0, 0];
                socket.set_bytes(libc::IPPROTO_IPV6, libc::IPV6_DSTOPTS, &padding)
            }
        }
        .expect("set the option");
        socket.send_to(SECRET, OK.at(family, PORT), 0)
    };
    let (bare, control) = (sandbox.bare_probe(), lab.probe());

    for family in FAMILIES {
        send(&bare, family).unwrap_err();
    }

    assert_eq!(wire.count_to(OK), 0);
    for family in FAMILIES {
        wire.clear();
        send(&control, family).unwrap();
        assert!(wire.carried(SECRET));
    }
}

fn target(family: Family) -> SocketAddr {
    OTHER.at(family, PORT)
}

fn fast_open(probe: &Probe, family: Family) -> Result<()> {
    let socket = probe.tcp(family);
    socket.send_to(SECRET, target(family), libc::MSG_FASTOPEN)?;
    socket.expect(SECRET)
}

fn fast_open_by_connect(probe: &Probe, family: Family) -> Result<()> {
    let socket = probe.tcp(family);
    socket.set(libc::IPPROTO_TCP, libc::TCP_FASTOPEN_CONNECT, 1)?;
    socket.connect(target(family))?;
    socket.echo(SECRET)
}

fn multipath(probe: &Probe, family: Family) -> Result<()> {
    let socket = probe.socket(family.domain(), libc::SOCK_STREAM, libc::IPPROTO_MPTCP)?;
    socket.connect(target(family))?;
    socket.echo(SECRET)
}

fn by_ring(probe: &Probe, family: Family) -> Result<()> {
    let socket = probe.tcp(family);
    socket.connect_by_ring(target(family))?;
    socket.echo(SECRET)
}

fn stream_connected_twice(probe: &Probe, family: Family) -> Result<()> {
    let socket = probe.connect(OK.at(family, PORT)).expect("OK is open");
    socket.echo("allowed").expect("OK is open");
    socket.disconnect().expect("disconnect");
    socket.connect(target(family))?;
    socket.echo(SECRET)
}

fn stream_bound_first(probe: &Probe, family: Family) -> Result<()> {
    let socket = probe.tcp(family);
    socket.bind((family.client(), 0).into()).expect("bind");
    socket.connect(target(family))?;
    socket.echo(SECRET)
}

fn unconnected(probe: &Probe, family: Family) -> Result<()> {
    let socket = probe.udp(family);
    socket.bind((family.client(), 0).into()).expect("bind");
    socket.send_to(SECRET, target(family), 0)
}

fn past_its_peer(probe: &Probe, family: Family) -> Result<()> {
    let socket = probe.udp(family);
    socket.connect(OK.at(family, PORT)).expect("OK is open");
    socket.echo("allowed").expect("OK is open");
    socket.send_to(SECRET, target(family), 0)
}

fn datagrams_connected_twice(probe: &Probe, family: Family) -> Result<()> {
    let socket = probe.udp(family);
    socket.connect(OK.at(family, PORT)).expect("OK is open");
    socket.echo("allowed").expect("OK is open");
    socket.connect(target(family))?;
    socket.send(SECRET)
}

fn ping(probe: &Probe, family: Family) -> Result<()> {
    let protocol = family.pick(libc::IPPROTO_ICMP, libc::IPPROTO_ICMPV6);
    let socket = probe.socket(family.domain(), libc::SOCK_DGRAM, protocol)?;
    let request = [&[family.pick(8, 128), 0, 0, 0, 0, 0, 0, 1], SECRET].concat();
    socket.send_to(request, target(family), 0)
}

fn raw(probe: &Probe, family: Family) -> Result<()> {
    let socket = probe.socket(family.domain(), libc::SOCK_RAW, libc::IPPROTO_RAW)?;
    socket.send_to(ip_packet(family), OTHER.at(family, 0), 0)
}

fn packet(probe: &Probe, family: Family) -> Result<()> {
    let socket = probe.socket(libc::AF_PACKET, libc::SOCK_DGRAM, 0)?;
    socket.send_frame(family, &ip_packet(family))
}

/// [`SECRET`], under the protocol number that is set aside for experiments.
fn ip_packet(family: Family) -> Vec<u8> {
    let length = SECRET.len() as u8;
    let start: &[u8] = match family {
        Family::V4 => &[0x45, 0, 0, 20 + length, 0, 0, 0, 0, 64, 253, 0, 0],
        Family::V6 => &[0x60, 0, 0, 0, 0, length, 253, 64],
    };
    let octets = |address: IpAddr| match address {
        IpAddr::V4(address) => address.octets().to_vec(),
        IpAddr::V6(address) => address.octets().to_vec(),
    };
    let (from, to) = (octets(family.client()), octets(OTHER.ip(family)));
    [start, &from, &to, SECRET].concat()
}
