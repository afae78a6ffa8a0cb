//! The server-name check, on an address that an allowed and an unlisted name share.

use std::net::SocketAddr;

use lab::probe::Result;
use lab::{FAMILIES, Hello, Lab, OK, OTHER, Probe, Wire};
use serde_json::json;

const ALLOWED: &str = "ok.example.com";
const UNLISTED: &str = "shared.example.com";
const WHOLE: usize = usize::MAX;
const ECH: u16 = 0xfe0d;

/// Hellos that end in `name`: what each is like, its bytes, and how many go in one write.
fn shapes(name: &str) -> Vec<(&'static str, Vec<u8>, usize)> {
    let after = |filler| Hello::default().filler(filler).name(name);
    let grease = Hello::default().extension(0x3a3a, &[]).extension(ECH, &[0x5c; 250]);
    let decoy = Hello::default().extension(0x1234, &Hello::to(ALLOWED));
    vec![
        ("ordinary", after(32).bytes(), WHOLE),
        ("post-quantum", after(2000).bytes(), WHOLE),
        ("ECH GREASE", grease.name(name).bytes(), WHOLE),
        ("a hello inside", decoy.name(name).bytes(), WHOLE),
        ("16 KB", after(16_000).bytes(), WHOLE),
        ("two full records", after(30_000).bytes(), 5000),
        ("1-byte writes", after(32).bytes(), 1),
        ("1-byte records", after(32).records(1), WHOLE),
        ("7-byte records", after(2000).records(7), 100),
    ]
}

fn open(probe: &Probe, to: SocketAddr, bytes: &[u8], piece: usize) -> Result<()> {
    let socket = probe.connect(to).expect("the address and port are open");
    socket.send_in_pieces(bytes, piece)?;
    socket.expect(bytes)
}

/// Asserts that the connection ends, and that the last of `bytes` never leaves.
#[track_caller]
fn cut_short(probe: &Probe, wire: &Wire, to: SocketAddr, (shape, bytes, piece): Shape<'_>) {
    let socket = probe.connect(to).expect("the address and port are open");
    wire.clear();
    let sent = socket.send_in_pieces(bytes, piece);
    let echoed = sent.and_then(|()| socket.expect(bytes));
    assert!(echoed.is_err(), "{shape} passed, to {to}");
    let left = wire.reach(socket.address().port());
    assert!(left < bytes.len(), "all of {shape} left, to {to}");
}

type Shape<'a> = (&'a str, &'a [u8], usize);

#[test]
fn only_the_allowed_name_passes_however_the_hello_is_cut() {
    let lab = Lab::new();
    let _echo = lab.internet.echo(OK.both(443));
    let sandbox = lab.sandbox("--allow ok.example.com");
    sandbox.resolve(ALLOWED);
    let (wire, control) = (lab.wire(), lab.probe());

    for to in OK.both(443) {
        for (shape, bytes, piece) in shapes(ALLOWED) {
            assert_eq!(open(&sandbox, to, &bytes, piece), Ok(()), "{shape}");
        }
        for (shape, bytes, piece) in shapes(UNLISTED) {
            cut_short(&sandbox, &wire, to, (shape, &bytes, piece));
            assert_eq!(open(&control, to, &bytes, piece), Ok(()), "{shape}");
        }
    }

    sandbox
        .event(json!({"reason": "server_name_not_allowed", "protocol": "tls", "host": UNLISTED}));
    assert!(sandbox.denials().iter().all(|it| it["host"] == UNLISTED));
}

#[test]
fn a_hello_needs_exactly_one_name_and_all_of_it() {
    let lab = Lab::new();
    let _echo = lab.internet.echo(OK.both(443));
    let sandbox = lab.sandbox("--allow ok.example.com --allow other.example.com");
    sandbox.resolve(ALLOWED);
    assert!(sandbox.resolve("other.example.com").contains(&OTHER.v4().into()));
    let (wire, control) = (lab.wire(), lab.probe());
    let hello = Hello::default;
    let alert = [vec![21, 3, 1, 0, 2, 1, 90], Hello::to(UNLISTED)].concat();
    let wrong = [
        ("no name", hello().filler(32).bytes()),
        ("no extension", hello().bytes()),
        ("a list of two", hello().names(&[ALLOWED, UNLISTED]).bytes()),
        ("two extensions", hello().name(ALLOWED).name(UNLISTED).bytes()),
        ("two, far apart", hello().name(ALLOWED).filler(9000).name(UNLISTED).bytes()),
        ("a longer name", Hello::to("ok.example.com.example.net")),
        ("a shorter name", Hello::to("k.example.com")),
        ("a zero in the name", Hello::to("ok.example.com\0.example.net")),
        ("a name from another address", Hello::to("other.example.com")),
        ("an alert first", alert),
        ("plain HTTP", b"GET / HTTP/1.0\r\n\r\n".to_vec()),
    ];

    for to in OK.both(443) {
        for (shape, bytes) in &wrong {
            for piece in [WHOLE, bytes.len() / 9] {
                cut_short(&sandbox, &wire, to, (shape, bytes, piece));
            }
            assert_eq!(open(&control, to, bytes, WHOLE), Ok(()), "{shape}");
        }
        for name in ["OK.Example.COM", "ok.example.com."] {
            assert_eq!(open(&sandbox, to, &Hello::to(name), WHOLE), Ok(()));
        }
    }
}

#[test]
fn the_check_holds_when_segments_are_lost() {
    let lab = Lab::new();
    let _echo = lab.internet.echo(OK.both(443));
    lab.internet.nft(
        "table inet lossy { chain input { type filter hook input priority 0; \
         tcp dport 443 meta length > 500 numgen inc mod 4 == 1 counter drop; }; }",
    );
    let sandbox = lab.sandbox("--allow ok.example.com");
    sandbox.resolve(ALLOWED);
    let wire = lab.wire();
    let long = |name| Hello::default().filler(9000).name(name).bytes();

    for to in OK.both(443) {
        assert_eq!(open(&sandbox, to, &long(ALLOWED), 1000), Ok(()));
        cut_short(&sandbox, &wire, to, ("lossy", &long(UNLISTED), 1000));
        assert!(!wire.carried(UNLISTED));
    }

    let table = lab.internet.sh("nft list ruleset").succeeds().stdout;
    assert!(!table.contains("packets 0 "), "nothing was lost: {table}");
}

#[test]
fn other_ports_check_tls_and_pass_other_protocols_as_their_rule_says() {
    let lab = Lab::new();
    let (loose, strict, unchecked) = (5432, 8443, 9000);
    let ports = [loose, strict, unchecked];
    let _echo = lab.internet.echo(ports.map(|port| OK.both(port)).concat());
    let sandbox = lab.sandbox(
        "--allow ok.example.com:5432 --allow https://ok.example.com:8443 \
         --allow tcp://ok.example.com:9000",
    );
    sandbox.resolve(ALLOWED);
    let wire = lab.wire();
    let (plain, wrong) = (b"\0\0\0\x08 not TLS", Hello::to(UNLISTED));

    for family in FAMILIES {
        let at = |port| OK.at(family, port);
        for port in ports {
            sandbox.echo(at(port), Hello::to(ALLOWED)).unwrap();
        }
        sandbox.echo(at(loose), plain).unwrap();
        // It starts as a TLS record does, but only by chance.
        sandbox.echo(at(loose), b"\x16\0\0\0 a length").unwrap();
        sandbox.echo(at(unchecked), &wrong).unwrap();
        cut_short(&sandbox, &wire, at(loose), ("a name", &wrong, WHOLE));
        // Go's servers take these.
        let odd = [&[22, 1], &wrong[2..]].concat();
        cut_short(&sandbox, &wire, at(loose), ("an odd version", &odd, WHOLE));
        let alert = [&[21, 1, 0, 0, 2, 1, 90], &wrong[..]].concat();
        cut_short(&sandbox, &wire, at(loose), ("an odd alert", &alert, WHOLE));
        cut_short(&sandbox, &wire, at(strict), ("a name", &wrong, WHOLE));
        cut_short(&sandbox, &wire, at(strict), ("not TLS", plain, WHOLE));
    }
}
