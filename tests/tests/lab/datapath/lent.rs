//! Hellos in pages that the sender can change after they were checked.

use std::io::Read;
use std::net::TcpListener;

use lab::{Errno, FAMILIES, Hello, Lab, OK, PATIENCE, Probe};
use serde_json::json;

const ALLOWED: &str = "ok.example.com";
/// As long as that, so that one hello can overwrite the other.
const UNLISTED: &str = "no.example.com";

/// Sends an allowed hello from a file, after `copied` bytes of it in the usual way. Then rewrites
/// the file, and gives what the server reads.
fn swap(lab: &Lab, probe: &Probe, listener: &TcpListener, copied: usize) -> Vec<u8> {
    let (to, hello) = (listener.local_addr().unwrap(), Hello::to(ALLOWED));
    lab.write("/srv/hello", &hello[copied..]);
    lab.write("/srv/other", &Hello::to(UNLISTED)[copied..]);
    let socket = probe.connect(to).unwrap();
    socket.send(&hello[..copied]).unwrap();
    socket.send_file("/srv/hello").unwrap();

    let (server, _) = listener.accept().unwrap();
    server.set_read_timeout(Some(PATIENCE)).unwrap();
    server.peek(&mut [0]).ok();
    lab.sh("dd if=/srv/other of=/srv/hello conv=notrunc").succeeds();
    let mut read = Vec::new();
    server.take(hello.len() as u64).read_to_end(&mut read).ok();
    read
}

#[test]
fn a_hello_cannot_be_changed_after_its_check() {
    let lab = Lab::new();
    let (_daemon, control) = (lab.daemon(""), lab.probe());

    for family in FAMILIES {
        for (port, copied) in [(443, 0), (8443, 20)] {
            let (to, hello) = (OK.at(family, port), Hello::to(ALLOWED));
            let server = lab.internet.enter(|| TcpListener::bind(to)).unwrap();
            let sandbox = lab.sandbox("--allow ok.example.com --allow ok.example.com:8443");
            sandbox.resolve(ALLOWED);

            let first = swap(&lab, &sandbox, &server, copied);
            assert!(hello[..copied].starts_with(&first), "{first:?} reached {to}");
            sandbox.event(json!({"reason": "protocol_not_allowed", "host": ALLOWED, "port": port}));
            // The next goes through the relay.
            assert_eq!(swap(&lab, &sandbox, &server, copied), hello);
            assert_eq!(swap(&lab, &control, &server, copied), Hello::to(UNLISTED));
        }
    }
}

#[test]
fn a_zero_copy_send_is_refused_too_and_the_relay_keeps_the_rules() {
    const SO_ZEROCOPY: i32 = 60;
    let lab = Lab::new();
    let _echo = lab.internet.echo([OK.both(443), OK.both(5432)].concat());
    let daemon = lab.daemon("");
    daemon.attach("service", &[ALLOWED, "ok.example.com:5432"]);
    let (probe, wire) = (lab.workload_probe("service"), lab.wire());
    probe.resolve(ALLOWED);
    let (to, hello) = (OK.both(443)[0], Hello::to(ALLOWED));
    let socket = probe.connect(to).unwrap();
    socket.set(libc::SOL_SOCKET, SO_ZEROCOPY, 1).unwrap();

    socket.send_to(&hello, to, libc::MSG_ZEROCOPY).unwrap();

    assert!(socket.expect(&hello).is_err() && !wire.carried(ALLOWED));
    for family in FAMILIES {
        probe.echo(OK.at(family, 443), &hello).unwrap();
        for other in [&b"\0\0\0\x08 not TLS"[..], b"PRI * HTTP/2.0\r\n", b"\x16\0\0\0 a length"] {
            probe.echo(OK.at(family, 5432), other).unwrap();
        }
        let other = probe.connect(OK.at(family, 443)).unwrap();
        other.send(b"\0 a secret").unwrap();
        assert_ne!(other.receive(1), Ok(vec![0]));
        assert!(probe.echo(OK.at(family, 443), Hello::to(UNLISTED)).is_err());
        assert!(probe.echo(OK.at(family, 5432), Hello::to(UNLISTED)).is_err());
    }

    // A flow that the relay has not read must not outlive a rule that needs it read.
    let unread = probe.connect(OK.both(5432)[0]).unwrap();
    unread.echo("GET /a HTTP/1.1\r\n\r\n").unwrap();
    let policy = "network = { allow = ['ok.example.com:5432'], deny = ['ok.example.com:5432/a'] }";
    lab.write("/etc/egresswall/service.toml", policy);
    daemon.root("reload").succeeds();
    assert_eq!(unread.receive(1), Err(Errno(libc::ECONNRESET)));
    assert!(!wire.carried(UNLISTED) && !wire.carried("a secret"));
}

#[test]
fn lent_pages_pass_after_the_opening_and_where_no_name_is_checked() {
    let lab = Lab::new();
    let _echo = lab.internet.echo([OK.both(443), OK.both(9000)].concat());
    let sandbox = lab.sandbox("--allow ok.example.com --allow tcp://ok.example.com:9000");
    sandbox.resolve(ALLOWED);
    lab.write("/srv/upload", "an upload");

    for family in FAMILIES {
        for (port, opening) in [(443, Hello::to(ALLOWED)), (9000, Vec::new())] {
            let socket = sandbox.connect(OK.at(family, port)).unwrap();
            socket.send(&opening).unwrap();
            socket.send_file("/srv/upload").unwrap();
            socket.expect([&opening, &b"an upload"[..]].concat()).unwrap();
        }
    }

    assert!(sandbox.denials().is_empty());
}

#[test]
#[ignore = "takes a kernel that is locked down"]
fn without_bpf_reads_of_the_kernel_the_relay_checks_from_the_start() {
    let lab = Lab::new();
    let server = lab.internet.enter(|| TcpListener::bind(OK.both(443)[0])).unwrap();
    let sandbox = lab.sandbox("--allow ok.example.com");
    sandbox.resolve(ALLOWED);
    let wire = lab.wire();

    assert_eq!(swap(&lab, &sandbox, &server, 0), Hello::to(ALLOWED));

    assert!(sandbox.echo(OK.both(443)[0], Hello::to(UNLISTED)).is_err());
    assert!(wire.carried(ALLOWED) && !wire.carried(UNLISTED));
}
