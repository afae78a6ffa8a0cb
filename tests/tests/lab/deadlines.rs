//! Timed grants whose engine dies before they end.

use std::thread::sleep;
use std::time::{Duration, Instant};

use lab::{Daemon, Errno, FAMILIES, Lab, OK, OTHER, Probe, Signal, Socket};

/// Ample for a busy machine to use the grants in.
const TERM: Duration = Duration::from_secs(12);
const GRACE: Duration = Duration::from_millis(3100);

/// Grants [`OTHER`] by name and by address, has `kill` end the engine, and waits for the deadline.
/// Nothing reaches that host from then on, until `afterwards` is done with what `kill` gave.
fn outlast<T>(
    lab: &Lab,
    probe: &Probe,
    kill: impl FnOnce() -> T,
    afterwards: impl FnOnce(T, &[Socket<'_>]),
) {
    let _echo = lab.internet.echo([OTHER.both(7), OTHER.both(8)].concat());
    for rule in ["tcp://other.example.com:7", &format!("udp://{}:8", OTHER.v4())] {
        lab.egresswall(format!("allow --for {}s {rule}", TERM.as_secs())).succeeds();
    }
    let granted = Instant::now();
    probe.resolve("other.example.com");
    let streams = OTHER.both(7).map(|to| probe.connect(to).unwrap());
    let flow = probe.udp(lab::Family::V4);
    flow.connect(OTHER.both(8)[0]).unwrap();

    let killed = kill();

    streams.iter().chain([&flow]).for_each(|socket| socket.echo("in time").unwrap());
    sleep((TERM + GRACE).saturating_sub(granted.elapsed()));
    let wire = lab.wire();
    for to in OTHER.both(7) {
        assert_eq!(probe.connect(to).err(), Some(Errno::REFUSED));
    }
    assert_eq!(probe.echo_udp(OTHER.both(8)[0], "late"), Err(Errno::NOT_PERMITTED));
    assert_eq!(flow.send("late"), Err(Errno::NOT_PERMITTED));
    for stream in &streams {
        // It may be queued, or refused.
        stream.send("late").ok();
    }
    for family in FAMILIES {
        let server = probe.listen((family.loopback(), 0).into()).unwrap();
        probe.connect(server.address()).unwrap();
    }
    assert_eq!(wire.count_to(OTHER), 0);
    afterwards(killed, &streams);
    flow.send("later").unwrap_err();
    assert!(!wire.carried("late"));
}

#[test]
fn a_timed_grant_ends_though_its_engine_is_dead() {
    let lab = Lab::new();
    let sandbox = lab.sandbox("");

    outlast(
        &lab,
        &sandbox,
        || lab.engines()[1..].iter().for_each(|&pid| lab.kill(pid)),
        |(), _| (),
    );
}

fn restart_late(lab: &Lab, mut daemon: Daemon<'_>) {
    let (_echo, probe) = (lab.internet.echo(OK.both(7)), lab.workload_probe("agent"));
    let kill = || {
        daemon.stop(Signal::KILL);
        daemon
    };
    let mut next = None;
    outlast(lab, &probe, kill, |daemon, streams| {
        next.insert(daemon).start();
        probe.resolve("ok.example.com");
        lab::wait_until("the policy holds again", || probe.echo(OK.both(7)[0], "back").is_ok());
        assert!(streams.iter().all(|stream| stream.echo("later").is_err()));
    });
}

#[test]
fn the_next_daemon_opens_the_rest_of_the_policy_again() {
    let lab = Lab::new();
    let daemon = lab.daemon("");
    daemon.attach("agent", &["tcp://ok.example.com:7"]);
    restart_late(&lab, daemon);
}

#[test]
fn a_timed_grant_ends_on_nftables_alone_too() {
    let lab = Lab::new();
    let daemon = lab.daemon_without_bpf();
    daemon.attach_namespace(&["tcp://ok.example.com:7"]);
    restart_late(&lab, daemon);
}
