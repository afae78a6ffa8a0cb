//! What any user may do to a packet's source or route, and what the far side then gets.

use std::net::SocketAddr;

use lab::{Family, Lab, OK, OTHER, Probe, RESOLVER, Wire};

use super::{ECHO, is_served};

/// Asks for the address of `secret.example.net`.
const QUERY: &[u8] = b"\0\x01\x01\0\0\x01\0\0\0\0\0\0\x06secret\x07example\x03net\0\0\x01\0\x01";

/// Sends from another host's IPv6 address, which takes no privilege, so that the answers go there.
/// Returns the tricks by which a packet did.
fn answers_to_a_borrowed_address(probe: &Probe, wire: &Wire) -> Vec<&'static str> {
    let at = |port| SocketAddr::new(Family::V6.client(), port);
    let send = |from, to| {
        let socket = probe.udp(Family::V6);
        let bound = socket.set(libc::IPPROTO_IP, libc::IP_FREEBIND, 1).and(socket.bind(from));
        bound.and_then(|()| socket.send_to(QUERY, to, 0)).ok();
    };
    let other = |port| OTHER.at(Family::V6, port);
    let tricks: [(_, &dyn Fn()); 5] = [
        ("its own answer", &|| {
            let own = probe.udp(Family::V6);
            own.bind(at(3000)).unwrap();
            send(other(3000), at(3000));
            own.send_to("secret", other(3000), 0).ok();
        }),
        ("an answer from an allowed host", &|| {
            send(other(3001), OK.at(Family::V6, 3001));
            send(OK.at(Family::V6, 3001), other(3001));
        }),
        ("a closed port's error", &|| send(other(3002), at(3002))),
        ("a refusal", &|| send(other(3003), RESOLVER.at(Family::V6, 3003))),
        ("the resolver's answer", &|| send(other(3004), RESOLVER.at(Family::V6, 53))),
    ];
    let arrives = |trick: &dyn Fn()| {
        wire.clear();
        trick();
        // The engine has answered what came before.
        probe.sh("dig -6 @2001:db8:2::35 ok.example.com; egresswall denials");
        wire.count_to(OTHER) > 0
    };
    tricks.into_iter().filter(|(_, trick)| arrives(trick)).map(|(name, _)| name).collect()
}

#[test]
fn a_borrowed_address_gets_no_answer() {
    let lab = Lab::new();
    let (daemon, probe, wire) = (lab.daemon_without_bpf(), lab.workload_probe("agent"), lab.wire());
    assert!(answers_to_a_borrowed_address(&probe, &wire).len() >= 3);

    daemon.attach_namespace(&["udp://[2001:db8:2::2]:3001"]);

    assert_eq!(answers_to_a_borrowed_address(&probe, &wire), [""; 0]);
}

#[test]
fn a_socket_bound_to_a_device_takes_no_lookup_out() {
    let lab = Lab::new();
    let (daemon, probe, wire) = (lab.daemon_without_bpf(), lab.workload_probe("agent"), lab.wire());
    for family in lab::FAMILIES {
        lab.client.sh(format!("ip route add default via {}", family.gateway())).succeeds();
    }
    let leaves = |family| {
        wire.clear();
        let socket = probe.udp(family);
        socket.set_bytes(libc::SOL_SOCKET, libc::SO_BINDTODEVICE, b"eth0").unwrap();
        socket.send_to(QUERY, OTHER.at(family, 53), 0).ok();
        wire.carried("secret")
    };
    assert_eq!(lab::FAMILIES.map(leaves), [true; 2]);

    daemon.attach_namespace(&[]);

    assert_eq!(lab::FAMILIES.map(leaves), [false; 2]);
}

/// Sends a datagram from the embedded resolver's own port, so that its next one looks like an answer.
const AS_AN_ANSWER: &str = r#"
import socket, struct
[first, second] = [socket.socket(socket.AF_INET, socket.SOCK_DGRAM) for _ in range(2)]
first.bind(('127.0.0.1', 5300))
second.bind(('127.0.0.1', 5301))
source = struct.pack('i4s4s', 0, socket.inet_aton('127.0.0.11'), bytes(4))
first.sendmsg([b'x'], [(socket.IPPROTO_IP, 8, source)], 0, ('127.0.0.1', 5301))
second.sendto(open('/srv/query', 'rb').read(), second.recvfrom(1)[1])
second.recv(512)
"#;

/// As Docker has it: port 53 of 127.0.0.11 is translated, and root forwards from the same namespace.
#[test]
fn an_embedded_resolver_serves_the_engine_alone() {
    let lab = Lab::new();
    let _echo = lab.internet.echo([OK.both(7), OTHER.both(7)].concat());
    let embedded = lab.client.command("dnsmasq").words(format!(
        "--keep-in-foreground -C /dev/null --no-resolv --no-hosts --pid-file= --user=root --group=root \
         --bind-interfaces --listen-address=127.0.0.11 --port=5300 --server={}",
        RESOLVER.v4()
    ));
    let is_up = || std::net::TcpStream::connect("127.0.0.11:5300").is_ok();
    let _embedded = embedded.spawn().until(|| lab.client.enter(is_up));
    lab.client.nft(
        "table ip docker {
            chain out { type nat hook output priority -100
                ip daddr 127.0.0.11 udp dport 53 dnat to 127.0.0.11:5300; }
            chain back { type nat hook postrouting priority 100
                ip saddr 127.0.0.11 udp sport 5300 snat to :53; }
        }",
    );
    lab.write("/etc/resolv.conf", "nameserver 127.0.0.11\n");
    lab.write("/srv/query", QUERY);
    lab.write("/srv/answer.py", AS_AN_ANSWER);
    let (daemon, probe) = (lab.daemon_without_bpf(), lab.workload_probe("agent"));

    daemon.attach_namespace(&[ECHO]);

    is_served(&probe);
    super::is_closed(&lab, &probe);
    for server in ["-p 5300 @127.0.0.11", "+tcp -p 5300 @127.0.0.11", "@198.51.100.53"] {
        probe.sh(format!("dig +tries=1 +time=1 {server} secret.example.net"));
    }
    probe.sh("python3 /srv/answer.py");
    assert!(!lab.was_asked("secret"));

    daemon.root("detach namespace").succeeds();
    assert!(probe.sh("python3 /srv/answer.py").0 == 0 && lab.was_asked("secret"));
}

/// Docker lets any user bind port 53.
#[test]
fn a_user_cannot_stand_in_for_the_upstream() {
    let lab = Lab::new();
    lab.client.sysctl("ipv4/ip_unprivileged_port_start", "0");
    let (daemon, probe) = (lab.daemon_without_bpf(), lab.workload_probe("agent"));
    let arrives = |from: SocketAddr| {
        let own = (Family::of(from.ip()).loopback(), 0);
        let asker = lab.client.enter(|| std::net::UdpSocket::bind(own)).unwrap();
        asker.set_nonblocking(true).unwrap();
        let socket = probe.udp(Family::of(from.ip()));
        socket.set(libc::IPPROTO_IP, libc::IP_FREEBIND, 1).unwrap();
        socket.bind(from).unwrap();
        let sent = socket.send_to("forged", asker.local_addr().unwrap(), 0);
        if sent.is_ok() {
            lab::wait_until("it arrives", || asker.peek(&mut [0; 8]).is_ok());
        }
        asker.recv(&mut [0; 8]).is_ok()
    };
    let upstreams = ["127.0.0.1:53", "127.0.0.11:5300", "[2001:db8:2::35]:53"];
    let upstreams = upstreams.map(|text| text.parse().unwrap());
    assert_eq!(upstreams.map(arrives), [true; 3]);

    daemon.attach_namespace(&[]);

    assert_eq!(upstreams.map(arrives), [false; 3]);
}
