//! What a sandbox does that lives through the whole soak.

use std::time::{Duration, Instant};

use lab::{Errno, FAMILIES, Family, Hello, OK, Probe, Socket};

use crate::denied::PROBES;
use crate::internet::{ECHO_PORT, ROTATING};
use crate::journal::{Journal, Outcome};

const PAUSE: Duration = Duration::from_millis(200);
/// It only ends hangs, on however busy a machine.
const SECONDS: i64 = 30;

const FETCHES: [(&str, &str); 4] = [
    ("direct TLS", "https://ok.example.com/"),
    ("plain HTTP", "http://ok.example.com/"),
    ("HTTPS under an HTTP rule", "https://api.example.com/org/"),
    ("TLS to a rotating name", "https://r0.example.net/"),
];

pub fn drive(journal: &Journal, name: &str, probe: &Probe) {
    let note = |kind, since, family: Family, outcome: Outcome| {
        journal.record(kind, since, outcome.map_err(|why| format!("{name}, {family:?}: {why}")));
    };
    probe.resolve("ok.example.com");
    let streams = FAMILIES.map(|family| open(probe, family).expect("open a stream"));
    let mut relayed = None;

    journal.repeat_steps(PAUSE, |round| {
        let (family, turn) = (FAMILIES[round % 2], round / 2);
        let (kind, url) = FETCHES[turn % FETCHES.len()];
        let start = Instant::now();
        let (_, output) =
            probe.sh(format!("curl -sS --max-time {SECONDS} {} {url}", family.flag()));
        note(kind, Some(start), family, output.starts_with("hello from").ok_or(output));

        for name in ROTATING {
            let start = Instant::now();
            note(
                "a lookup, and a connection by it",
                Some(start),
                family,
                follow(probe, name, family),
            );
        }

        // These are the kernel's alone, so they have to go on with no daemon.
        let echoed = streams[round % 2].echo(round.to_be_bytes().repeat(32));
        note("a long-lived stream", None, family, described(echoed));
        note("TLS to a pinned address", None, family, described(open(probe, family).map(drop)));
        note("UDP to a pinned address", None, family, described(echo_udp(probe, family)));

        let start = relayed.as_ref().map_or_else(Instant::now, |(_, last_used)| *last_used);
        note("a kept connection through the relay", Some(start), family, {
            described(request(probe, family, &mut relayed))
        });

        for (_, _, send) in
            [0, PROBES.len() / 2].map(|offset| PROBES[(turn + offset) % PROBES.len()])
        {
            send(probe, family);
            journal.record("denied probes sent", None, Ok(()));
        }
    });
}

fn described(result: Result<(), Errno>) -> Outcome {
    result.map_err(|error| format!("{error:?}"))
}

fn limited(socket: Socket<'_>) -> Result<Socket<'_>, Errno> {
    let limit = [SECONDS, 0].map(i64::to_ne_bytes).concat();
    socket.set_bytes(libc::SOL_SOCKET, libc::SO_RCVTIMEO, &limit).map(|()| socket)
}

fn open(probe: &Probe, family: Family) -> Result<Socket<'_>, Errno> {
    let stream = limited(probe.connect(OK.at(family, ECHO_PORT))?)?;
    stream.echo(Hello::to("ok.example.com")).map(|()| stream)
}

fn echo_udp(probe: &Probe, family: Family) -> Result<(), Errno> {
    let socket = limited(probe.udp(family))?;
    socket.send_to("ping", OK.at(family, ECHO_PORT), 0)?;
    socket.expect("ping")
}

fn follow(probe: &Probe, name: &str, family: Family) -> Outcome {
    let address = probe.resolve(name).into_iter().find(|&it| Family::of(it) == family);
    let address = address.ok_or(format!("{name} has no address"))?;
    described(probe.connect((address, 443).into()).map(drop))
}

/// Plain HTTP on the connection that is kept, with the time at which it last began to work.
fn request<'a>(
    probe: &'a Probe,
    family: Family,
    kept: &mut Option<(Socket<'a>, Instant)>,
) -> Result<(), Errno> {
    let start = Instant::now();
    let stream = match kept.take() {
        Some((stream, _)) => stream,
        None => limited(probe.connect(OK.at(family, 80))?)?,
    };
    stream.send("GET / HTTP/1.1\r\nHost: ok.example.com\r\n\r\n")?;
    let mut reply = Vec::new();
    while !reply.ends_with(b"hello from ok.example.com\n") {
        let more = stream.receive(4096)?;
        if more.is_empty() {
            return Err(Errno(libc::ECONNRESET));
        }
        reply.extend(more);
    }
    *kept = Some((stream, start));
    Ok(())
}
