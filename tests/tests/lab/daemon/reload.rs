//! A policy that changes under a running sandbox.

use lab::{Caller, Errno, Hello, Lab, OK, OTHER, Signal, wait_until};

use super::{cannot_reach_other, cannot_use, stream, was_reset};

#[test]
fn a_removed_rule_takes_its_flows_and_pins_and_no_others() {
    let lab = Lab::new();
    let _echo =
        lab.internet.echo([OK.both(443), OK.both(22), OTHER.both(22), OTHER.both(7)].concat());
    let daemon = lab.daemon("");
    let kept = ["ok.example.com", "ssh://ok.example.com"];
    let removed =
        ["shared.example.com", "ssh://other.example.com", "198.51.100.3:7", "udp://198.51.100.3:7"];
    daemon.attach("service", &[&kept[..], &removed].concat());
    let probe = lab.workload_probe("service");
    probe.resolve("other.example.com");
    let open = |to| {
        let socket = probe.connect(to).unwrap();
        socket.echo("SSH-2.0").map(|()| socket).unwrap()
    };
    let staying = [stream(&probe, "ok.example.com"), open(OK.both(22)[1])];
    let going =
        [stream(&probe, "shared.example.com"), open(OTHER.both(22)[1]), open(OTHER.both(7)[0])];
    let datagrams = probe.udp(lab::Family::V4);
    datagrams.connect(OTHER.both(7)[0]).and_then(|()| datagrams.echo("before")).unwrap();

    daemon.allow("service", &kept);
    daemon.root("reload").succeeds().stdout_has("Connections reset: 3");

    going.iter().for_each(was_reset);
    let wire = lab.wire();
    assert_eq!(datagrams.send("after"), Err(Errno::NOT_PERMITTED));
    assert_eq!(probe.connect(OTHER.both(22)[0]).err(), Some(Errno::REFUSED));
    assert!(probe.echo(OK.both(443)[0], Hello::to("shared.example.com")).is_err());
    assert!(wire.count_to(OTHER) == 0 && !wire.carried("shared.example.com"));
    staying.iter().for_each(|socket| socket.echo("goes on").unwrap());
    assert_eq!(daemon.sandboxes()[0]["pins"], 2);
}

#[test]
fn a_bad_file_changes_nothing_and_says_why() {
    let lab = Lab::new();
    let _echo = lab.internet.echo(OK.both(443));
    let mut daemon = lab.daemon("");
    daemon.attach("first", &["ok.example.com"]);
    daemon.attach("second", &["ok.example.com"]);
    let probes = ["first", "second"].map(|name| lab.workload_probe(name));
    let streams = probes.each_ref().map(|probe| stream(probe, "ok.example.com"));
    let is_unchanged = || {
        streams.iter().for_each(|stream| stream.echo("goes on").unwrap());
        probes.iter().for_each(|probe| cannot_use(&lab, probe, "other.example.com"));
    };

    daemon.allow("first", &["other.example.com"]);
    lab.write("/etc/egresswall/second.toml", "[network]\nalow = [\"*\"]");
    daemon
        .root("reload")
        .fails()
        .stderr_has("/etc/egresswall/second.toml:2")
        .stderr_has("stay in force");
    daemon.process().signal(Signal::HUP);
    wait_until("it says why", || lab.read(lab::DAEMON_LOG).contains("second.toml:2"));
    is_unchanged();

    daemon.configure("nonsense");
    daemon.stop(Signal::KILL);
    daemon.start();
    is_unchanged();

    daemon.configure("");
    daemon.allow("second", &["ok.example.com"]);
    daemon.process().signal(Signal::HUP);
    was_reset(&streams[0]);
    streams[1].echo("goes on").unwrap();
}

#[test]
fn a_run_reads_its_own_policy_again() {
    for with_daemon in [true, false] {
        let lab = Lab::with_caller(Caller::User);
        let _echo = lab.internet.echo(OK.both(443));
        let _daemon = with_daemon.then(|| lab.daemon(""));
        let write = |rest: &str| lab.write("egresswall.toml", format!("[network]\nallow = {rest}"));
        write("[\"ok.example.com\"]");
        lab.egresswall("trust").succeeds();
        let sandbox = lab.sandbox("");
        let old = stream(&sandbox, "ok.example.com");

        write("[\"shared.example.com\"]");
        lab.egresswall("reload").fails().stderr_has("trust");
        write("[\"shared.example.com\"]\n[filesystem]\ndeny_read = [\".env\"]");
        lab.egresswall("trust").succeeds();
        lab.egresswall("reload").fails().stderr_has("Start it again");
        old.echo("goes on").unwrap();
        cannot_use(&lab, &sandbox, "shared.example.com");

        write("[\"shared.example.com\"]");
        lab.egresswall("trust").succeeds();
        lab.egresswall("reload").succeeds().stdout_has("Connections reset: 1");
        was_reset(&old);
        stream(&sandbox, "shared.example.com");
        cannot_use(&lab, &sandbox, "ok.example.com");
    }
}

#[test]
fn a_named_policy_that_the_command_could_have_opened_is_not_read_again() {
    let lab = Lab::new();
    lab.write("named.toml", "");
    let sandbox = lab.sandbox("--policy named.toml");

    lab.write("next.toml", "network.allow = [\"ok.example.com\"]");
    lab.sh("mv next.toml named.toml").succeeds();

    lab.egresswall("reload").fails().stderr_has("was replaced");
    cannot_use(&lab, &sandbox, "ok.example.com");
}

#[test]
fn a_full_disk_keeps_no_rule_in_force() {
    let lab = Lab::new();
    lab.sh("mkdir /run/egresswall && mount -t tmpfs -o size=256k,mode=755 none /run/egresswall")
        .succeeds();
    let _echo = lab.internet.echo(OK.both(443));
    let mut daemon = lab.daemon("");
    daemon.attach("service", &["ok.example.com"]);
    let probe = lab.workload_probe("service");
    let old = stream(&probe, "ok.example.com");
    lab.sh("head -c 1M /dev/zero > /run/egresswall/filler").fails();

    daemon.allow("service", &[]);
    daemon.root("reload").output();

    was_reset(&old);
    cannot_use(&lab, &probe, "ok.example.com");
    daemon.stop(Signal::KILL);
    daemon.start();
    cannot_use(&lab, &probe, "ok.example.com");
}

#[test]
fn leaving_audit_mode_ends_what_only_it_let_through() {
    let lab = Lab::new();
    let _echo = lab.internet.echo([OK.both(443), OTHER.both(443)].concat());
    let daemon = lab.daemon("");
    daemon.attach("service", &[]);
    lab.write(
        "/etc/egresswall/service.toml",
        "mode = \"audit\"\nnetwork.allow = [\"ok.example.com\"]",
    );
    daemon.root("reload").succeeds();
    let probe = lab.workload_probe("service");
    let allowed = stream(&probe, "ok.example.com");
    let [v4, v6] = OTHER.both(443).map(|to| probe.connect(to).unwrap());
    let unlisted = [stream(&probe, "shared.example.com"), v4, v6];

    daemon.allow("service", &["ok.example.com"]);
    daemon.root("reload").succeeds();

    unlisted.iter().for_each(was_reset);
    let wire = lab.wire();
    assert!(unlisted.iter().all(|socket| socket.send("late").is_err()) && !wire.carried("late"));
    cannot_reach_other(&lab, &probe);
    cannot_use(&lab, &probe, "shared.example.com");
    allowed.echo("goes on").unwrap();
}

#[test]
fn a_new_resolver_on_the_host_is_taken_up() {
    let lab = Lab::new();
    lab.write("/etc/resolv.conf", "nameserver 198.51.100.54\n");
    let sandbox = lab.sandbox("--allow ok.example.com");

    lab.write("/etc/resolv.conf", format!("nameserver {}\n", lab::RESOLVER.v4()));

    wait_until("the name resolves", || !sandbox.resolve("ok.example.com").is_empty());
}
