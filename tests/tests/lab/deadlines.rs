//! Timed grants whose engine dies before they end.

use std::thread::sleep;
use std::time::{Duration, Instant};

use lab::{Errno, FAMILIES, Lab, OK, OTHER, Probe, Signal};

/// Grants [`OTHER`] by name and by address, has `kill` end the engine, and waits for the deadline.
fn outlast(lab: &Lab, probe: &Probe, kill: impl FnOnce()) {
    let _echo = lab.internet.echo([OTHER.both(7), OTHER.both(8)].concat());
    for rule in ["tcp://other.example.com:7", &format!("udp://{}:8", OTHER.v4())] {
        lab.egresswall(format!("allow --for 4s {rule}")).succeeds();
    }
    let granted = Instant::now();
    probe.resolve("other.example.com");
    let streams = OTHER.both(7).map(|to| probe.connect(to).unwrap());
    let flow = probe.udp(lab::Family::V4);
    flow.connect(OTHER.both(8)[0]).unwrap();

    kill();

    streams.iter().chain([&flow]).for_each(|socket| socket.echo("in time").unwrap());
    sleep(Duration::from_millis(7100).saturating_sub(granted.elapsed()));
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
}

#[test]
fn a_timed_grant_ends_though_its_engine_is_dead() {
    let lab = Lab::new();
    let sandbox = lab.sandbox("");

    outlast(&lab, &sandbox, || lab.engines()[1..].iter().for_each(|&pid| lab.kill(pid)));
}

#[test]
fn the_next_daemon_opens_the_rest_of_the_policy_again() {
    for on_nftables in [false, true] {
        let lab = Lab::new();
        let mut daemon = if on_nftables { lab.daemon_without_bpf() } else { lab.daemon("") };
        match on_nftables {
            true => daemon.attach_namespace(&["tcp://ok.example.com:7"]),
            false => daemon.attach("agent", &["tcp://ok.example.com:7"]),
        }
        let probe = lab.workload_probe("agent");

        outlast(&lab, &probe, || drop(daemon.stop(Signal::KILL)));
        daemon.start();

        let _echo = lab.internet.echo([OK.both(7), OTHER.both(8)].concat());
        probe.resolve("ok.example.com");
        lab::wait_until("the policy holds again", || probe.echo(OK.both(7)[0], "back").is_ok());
        assert_eq!(probe.echo_udp(OTHER.both(8)[0], "late"), Err(Errno::NOT_PERMITTED));
    }
}
