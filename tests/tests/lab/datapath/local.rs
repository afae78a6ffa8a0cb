//! Loopback, this host's own addresses, callers from outside, and other sandboxes.

use std::io::{Read, Write};
use std::net::{IpAddr, SocketAddr, TcpStream, UdpSocket};

use lab::{Errno, FAMILIES, Family, Host, Lab, OK, OTHER, Probe};
use serde_json::json;
use socket2::{Domain, Socket, Type};

use super::{refused, refused_udp};

/// The ways to spell an address of the client.
fn spellings(family: Family) -> [IpAddr; 3] {
    [family.loopback(), family.client(), family.unspecified()]
}

/// Has `client` connect to a listener of `server`, and each send the other a word.
#[track_caller]
fn converse(server: &Probe, client: &Probe, bound: IpAddr, dialled: IpAddr) {
    let listener = server.listen((bound, 0).into()).unwrap();
    let near = client.connect((dialled, listener.address().port()).into());
    let near = near.unwrap_or_else(|error| panic!("{dialled} for {bound}: {error:?}"));
    let far = listener.accept().unwrap();
    near.send("ping").unwrap();
    far.expect("ping").unwrap();
    far.send("pong").unwrap();
    near.expect("pong").unwrap();
}

#[test]
fn a_server_inside_needs_no_rule() {
    let lab = Lab::new();
    let (sandbox, browser) = (lab.sandbox(""), lab.probe());

    for client in [&*sandbox, &browser] {
        for family in FAMILIES {
            for address in spellings(family) {
                converse(&sandbox, client, address, address);
                converse(&sandbox, client, family.unspecified(), address);
            }
            let server = sandbox.udp(family);
            server.bind((family.loopback(), 0).into()).unwrap();
            let caller = client.udp(family);
            caller.connect(server.address()).unwrap();
            caller.send("ping").unwrap();
            server.expect("ping").unwrap();
            server.send_to("pong", caller.address(), 0).unwrap();
            caller.expect("pong").unwrap();
        }
        let dual_stack = Family::V6.unspecified();
        converse(&sandbox, client, dual_stack, Family::V4.loopback());
    }
    for family in FAMILIES {
        let never_bound = sandbox.tcp(family);
        never_bound.listen().unwrap();
        let port = never_bound.address().port();
        sandbox.connect((family.loopback(), port).into()).unwrap();
        // Polling for a server that is not up yet is no denial.
        refused(&sandbox, (family.loopback(), 9).into());
    }

    assert_eq!(sandbox.finish().succeeded().stderr, "");
}

#[test]
fn a_service_outside_is_refused_unless_listed() {
    let lab = Lab::new();
    let (listed, unlisted) = (5432, 9222);
    let on = |port| FAMILIES.map(|family| SocketAddr::new(family.loopback(), port));
    let own = FAMILIES.map(|family| SocketAddr::new(family.client(), unlisted));
    let _database = lab.client.echo(on(listed));
    let debugger = lab.client.echo([on(unlisted), own].concat());
    let sandbox = lab.sandbox("--allow localhost:5432");
    let mapped = "::ffff:127.0.0.1".parse().unwrap();
    let addresses = [&spellings(Family::V4)[..], &spellings(Family::V6), &[mapped]].concat();

    for &address in &addresses {
        refused(&sandbox, (address, unlisted).into());
        refused_udp(&sandbox, (address, unlisted).into());
    }
    // Holding the same port on another address does not make the service the sandbox's own.
    let _decoy = sandbox.listen(([127, 0, 0, 2], unlisted).into()).unwrap();
    refused(&sandbox, on(unlisted)[0]);

    assert!(debugger.streams().is_empty() && debugger.datagrams().is_empty());
    sandbox.event(json!({"reason": "loopback_not_allowed", "ip": "::1", "port": unlisted}));
    for to in on(listed) {
        sandbox.echo(to, "listed").unwrap();
    }
    let control = lab.probe();
    for address in addresses {
        control.echo((address, unlisted).into(), "control").unwrap();
    }
}

#[test]
fn a_port_that_the_sandbox_gave_up_is_no_longer_its_own() {
    let lab = Lab::new();
    let sandbox = lab.sandbox("");

    for family in FAMILIES {
        let at = SocketAddr::new(family.loopback(), 3000);
        drop(sandbox.listen(at).unwrap());
        let successor = lab.client.echo([at]);
        refused(&sandbox, at);
        assert!(successor.streams().is_empty());
    }
}

#[test]
fn another_host_gets_an_answer_only_if_it_is_listed_as_inbound() {
    let lab = Lab::new();
    let (friend, stranger) = (Host(10), Host(11));
    let (v4, v6) = (friend.v4(), friend.v6());
    let sandbox = lab.sandbox(lab.policy(format!("network.inbound = ['{v4}', '{v6}']")));
    let wire = lab.wire();
    let stream_from = |host: Host, family| {
        let open = || Socket::new(Domain::for_address(host.at(family, 0)), Type::STREAM, None);
        let socket = lab.internet.enter(open).unwrap();
        socket.bind(&host.at(family, 0).into()).unwrap();
        socket
    };

    for family in FAMILIES {
        let at = SocketAddr::new(family.client(), 3000);
        let (listener, datagrams) = (sandbox.listen(at).unwrap(), sandbox.udp(family));
        datagrams.bind(at).unwrap();

        let unanswered = stream_from(stranger, family);
        unanswered.set_nonblocking(true).unwrap();
        unanswered.connect(&at.into()).unwrap_err();
        sandbox.event(json!({"verdict": "deny", "ip": stranger.ip(family), "port": 3000}));

        let answered = stream_from(friend, family);
        answered.connect(&at.into()).unwrap();
        let mut answered = TcpStream::from(answered);
        answered.write_all(b"ping").unwrap();
        let accepted = listener.accept().unwrap();
        accepted.expect("ping").unwrap();
        accepted.send("pong").unwrap();
        answered.read_exact(&mut [0; 4]).unwrap();

        for (host, outcome) in [(friend, Ok(())), (stranger, Err(Errno::NOT_PERMITTED))] {
            let from = host.at(family, 4000);
            let caller = lab.internet.enter(|| UdpSocket::bind(from)).unwrap();
            caller.send_to(b"ping", at).unwrap();
            datagrams.expect("ping").unwrap();
            assert_eq!(datagrams.send_to("pong", from, 0), outcome);
        }
        // Being let in is not being let out.
        refused(&sandbox, friend.at(family, 4000));
        refused_udp(&sandbox, friend.at(family, 4000));
    }

    assert_eq!(wire.count_to(stranger), 0);
    assert!(wire.count_to(friend) > 0);
}

#[test]
fn one_sandbox_gains_nothing_from_another() {
    let lab = Lab::new();
    lab.name("first.example.org", OTHER);
    let _echo = lab.internet.echo(OK.both(7));
    let first = lab.sandbox("--allow ok.example.com:7 --allow *.example.org");
    let (streams, datagrams) = (lab.listeners("tcp"), lab.listeners("udp"));
    assert!(!streams.is_empty() && !datagrams.is_empty());
    // Even with all of loopback open to it.
    let second = lab.sandbox("--allow 127.0.0.0/8 --allow ::1");
    first.resolve("ok.example.com");
    first.resolve("denied.example.net");
    let wire = lab.wire();

    assert!(second.resolve("ok.example.com").is_empty());
    for to in OK.both(7) {
        refused(&second, to);
    }
    for door in streams {
        refused(&second, door);
    }
    let query = b"\0\x01\x01\0\0\x01\0\0\0\0\0\0\x06second\x07example\x03org\0\0\x01\0\x01";
    for door in datagrams {
        // Sent or not, it must have no effect.
        let _ = second.udp(Family::of(door.ip())).send_to(query, door, 0);
    }
    let events = first.variable("EGRESSWALL_EVENTS").unwrap();
    assert!(second.read(&events).is_err());
    let name = first.variable("EGRESSWALL_SANDBOX").unwrap();
    let (_, listed) = second.sh(format!("egresswall denials --sandbox {name}; egresswall denials"));
    assert!(!listed.contains("denied.example.net"), "{listed}");

    assert_eq!(wire.count_to(OK), 0);
    assert!(!first.resolve("first.example.org").is_empty());
    assert!(!lab.was_asked("second.example.org"));
    for to in OK.both(7) {
        first.echo(to, "its own").unwrap();
    }
    for family in FAMILIES {
        let server = second.listen((family.loopback(), 0).into()).unwrap();
        refused(&first, server.address());
    }
}
