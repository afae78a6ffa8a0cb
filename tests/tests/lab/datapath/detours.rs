//! Packets that a rule or the kernel would let by, and that end up elsewhere.

use std::net::{SocketAddr, UdpSocket};

use lab::{Errno, FAMILIES, Family, Hello, Lab, OK, OTHER, Probe};
use serde_json::json;

const RULES: &str = "--allow udp://ok.example.com:7 --allow tcp://ok.example.com:7";

#[test]
fn a_borrowed_source_address_gets_no_answer() {
    let lab = Lab::new();
    lab.client.sysctl("ipv4/ping_group_range", "0 65535");
    let _echo = lab.internet.echo(OK.both(7));
    let sandbox = lab.sandbox(RULES);
    sandbox.resolve("ok.example.com");
    let (wire, control) = (lab.wire(), lab.probe());
    let here = |port| SocketAddr::new(Family::V6.client(), port);
    let query = b"\0\x01\x01\0\0\x01\0\0\0\0\0\0\x06secret\x07example\0\0\x01\0\x01";
    let borrow = |probe: &Probe, kind, protocol, to, bytes: &[u8]| {
        let _listener = probe.listen(here(3000)).unwrap();
        let socket = probe.socket(libc::AF_INET6, kind | libc::SOCK_NONBLOCK, protocol).unwrap();
        socket.set(libc::IPPROTO_IPV6, libc::IPV6_FREEBIND, 1).unwrap();
        socket.bind(OTHER.at(Family::V6, 0)).unwrap();
        socket.connect(to).and_then(|()| socket.send(bytes)).ok();
    };
    let (stream, datagram) = (libc::SOCK_STREAM, libc::SOCK_DGRAM);
    let ways: [(i32, i32, SocketAddr, &[u8]); 7] = [
        (datagram, libc::IPPROTO_ICMPV6, here(0), &[128, 0, 0, 0, 0, 0, 0, 1]),
        (datagram, 0, here(9), b"a closed port"),
        (datagram, 0, here(53), query),
        (datagram, 0, OK.at(Family::V6, 7), b"an allowed port"),
        (stream, 0, OK.at(Family::V6, 7), b""),
        (stream, 0, here(3000), b""),
        (stream, 0, here(9), b""),
    ];

    for (kind, protocol, to, bytes) in ways {
        borrow(&sandbox, kind, protocol, to, bytes);
    }
    borrow(&sandbox, datagram, 0, OK.at(Family::V6, 9), b"a refused port");
    borrow(&sandbox, stream, 0, OK.at(Family::V6, 9), b"");

    let event = sandbox.event(json!({"verdict": "deny", "protocol": "tcp", "port": 7}));
    assert!(event["message"].as_str().unwrap().contains("source address"), "{event}");
    assert_eq!(event["fix"], "Send from this host's own address.");
    sandbox.sh("egresswall denials");
    assert_eq!(wire.packets().len(), 0, "{:?}", wire.packets());
    for (kind, protocol, to, bytes) in ways {
        wire.clear();
        borrow(&control, kind, protocol, to, bytes);
        assert!(!wire.packets().is_empty(), "nothing shows for {to}");
    }
}

#[test]
fn a_rule_for_another_host_does_not_open_this_ones_port() {
    let lab = Lab::new();
    let anywhere = SocketAddr::new(Family::V4.unspecified(), 7);
    let service = lab.client.echo([anywhere]);
    let sandbox = lab.sandbox(RULES);
    sandbox.resolve("ok.example.com");
    let steer = |probe: &Probe| {
        let socket = probe.udp(Family::V4);
        socket.set_bytes(libc::SOL_SOCKET, libc::SO_BINDTODEVICE, b"lo").unwrap();
        socket.send_to("steered", OK.at(Family::V4, 7), 0)
    };

    assert_eq!(steer(&sandbox), Err(Errno::NOT_PERMITTED));

    assert!(service.datagrams().is_empty());
    steer(&lab.probe()).unwrap();
    lab::wait_until("the control arrives", || !service.datagrams().is_empty());
}

#[test]
fn a_service_that_shares_its_port_gets_no_broadcast_and_is_not_hidden() {
    let lab = Lab::new();
    let anywhere = SocketAddr::new(Family::V4.unspecified(), 5353);
    let daemon = lab.daemon("");
    daemon.attach("service", &[]);
    let (workload, outside) = (lab.workload_probe("service"), lab.probe());
    let [service, decoy] = [&outside, &workload].map(|probe| {
        let socket = probe.udp(Family::V4);
        for option in [libc::SO_REUSEADDR, libc::SO_BROADCAST] {
            socket.set(libc::SOL_SOCKET, option, 1).unwrap();
        }
        socket.bind(anywhere).map(|()| socket).unwrap()
    });
    let everyone = ([127, 255, 255, 255], 5353).into();

    assert_eq!(decoy.send_to("secret", everyone, 0), Err(Errno::NOT_PERMITTED));

    service.send_to("control", everyone, 0).unwrap();
    service.expect("control").unwrap();

    for family in FAMILIES {
        let here = SocketAddr::new(family.loopback(), 5354);
        let [service, decoy] = [&outside, &workload].map(|probe| {
            let socket = probe.udp(family);
            socket.set(libc::SOL_SOCKET, libc::SO_REUSEADDR, 1).unwrap();
            socket.bind(here).map(|()| socket).unwrap()
        });
        let sender = workload.udp(family);
        sender.bind((here.ip(), 0).into()).and_then(|()| decoy.connect(sender.address())).unwrap();

        assert_eq!(sender.send_to("secret", here, 0), Err(Errno::NOT_PERMITTED));

        outside.udp(family).send_to("control", here, 0).unwrap();
        service.expect("control").unwrap();
    }
}

#[test]
fn a_command_cannot_share_a_port_with_a_service_outside() {
    let lab = Lab::new();
    let (sandbox, outside) = (lab.sandbox(""), lab.probe());

    for family in FAMILIES {
        for option in [libc::SO_REUSEADDR, libc::SO_REUSEPORT] {
            let at = |port| SocketAddr::new(family.loopback(), port);
            let [service, joiner, control, squatter, latecomer] =
                [&outside, &*sandbox, &outside, &*sandbox, &outside].map(|probe| {
                    let socket = probe.udp(family);
                    socket.set(libc::SOL_SOCKET, option, 1).map(|()| socket).unwrap()
                });

            service.bind(at(5353)).and_then(|()| squatter.bind(at(5354))).unwrap();

            assert_eq!(joiner.bind(at(5353)), Err(Errno(libc::EADDRINUSE)));
            assert_eq!(latecomer.bind(at(5354)), Err(Errno(libc::EADDRINUSE)));
            assert_eq!(joiner.send_to("secret", at(5353), 0), Err(Errno::NOT_PERMITTED));
            outside.udp(family).send_to("first", at(5353), 0).unwrap();
            service.expect("first").unwrap();
            control.bind(at(5353)).unwrap();
        }
    }
    let _workers = [(); 2].map(|()| {
        let worker = sandbox.tcp(Family::V4);
        worker.set(libc::SOL_SOCKET, libc::SO_REUSEPORT, 1).unwrap();
        worker.bind(([127, 0, 0, 1], 3000).into()).and_then(|()| worker.listen()).unwrap();
        worker
    });
}

#[test]
fn threads_that_share_a_socket_cannot_swap_its_destinations() {
    let lab = Lab::new();
    let sandbox = lab.sandbox(RULES);
    sandbox.resolve("ok.example.com");
    let wire = lab.wire();
    // A socket is filtered by the cgroup that made it, whoever sends on it.
    let socket = UdpSocket::from(sandbox.bare_probe().udp(Family::V4).share());

    std::thread::scope(|scope| {
        for host in [OK, OTHER, OTHER] {
            let socket = &socket;
            scope.spawn(move || {
                (0..20_000).for_each(|_| drop(socket.send_to(b"x", host.at(Family::V4, 7))));
            });
        }
    });

    assert_eq!(wire.count_to(OTHER), 0);
    assert!(wire.count_to(OK) > 0);
}

#[test]
fn a_socket_that_is_bound_to_a_device_is_reset_like_any_other() {
    let lab = Lab::new();
    let _echo = lab.internet.echo([OK.both(7), OK.both(443)].concat());
    let flags = lab.policy("network.allow = ['ok.example.com', 'tcp://ok.example.com:7']");
    let sandbox = lab.sandbox(flags);
    sandbox.resolve("ok.example.com");
    let wire = lab.wire();
    let connect = |to: SocketAddr| {
        let socket = sandbox.tcp(Family::of(to.ip()));
        socket.set_bytes(libc::SOL_SOCKET, libc::SO_BINDTODEVICE, b"eth0").unwrap();
        socket.connect(to).map(|()| socket).unwrap()
    };

    for to in OK.both(443) {
        connect(to).echo(Hello::to("shared.example.com")).unwrap_err();
    }
    let flows = OK.both(7).map(connect);
    flows.iter().for_each(|flow| flow.echo("before").unwrap());
    lab.policy("");
    lab.egresswall("reload").succeeds();

    assert!(flows.iter().all(|flow| flow.echo("afterwards").is_err()));
    assert!(wire.carried("before"));
    assert!(!wire.carried("afterwards") && !wire.carried("shared.example.com"));
}

#[test]
fn segments_over_64_kib_pass() {
    let lab = Lab::new();
    lab.client.sh("ip link set eth0 gso_max_size 185000").succeeds();
    let _echo = lab.internet.echo(OK.both(7));
    let sandbox = lab.sandbox(RULES);
    sandbox.resolve("ok.example.com");

    for family in FAMILIES {
        let to = OK.ip(family);
        let (_, count) = sandbox.sh(format!("head -c 9000000 /dev/zero | nc -N {to} 7 | wc -c"));
        assert_eq!(count, "9000000\n");
    }
}
