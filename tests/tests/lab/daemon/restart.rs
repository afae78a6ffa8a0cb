//! A daemon that dies, and the one that takes over.

use std::io::Write;
use std::os::unix::net::UnixListener;
use std::sync::atomic::{AtomicBool, Ordering};

use lab::{
    Caller, Errno, FAMILIES, Hello, Lab, OK, OTHER, Probe, Signal, parse_events, wait_until,
};
use serde_json::{Value, json};

use super::stream;

#[test]
fn a_restart_takes_over_sandboxes_pins_and_unread_events() {
    let lab = Lab::with_caller(Caller::User);
    let _echo = lab.internet.echo([OK.both(443), OTHER.both(443)].concat());
    let mut daemon = lab.daemon("");
    let sandbox = lab.sandbox("--name night --events kept.jsonl --allow ok.example.com");
    let old = stream(&sandbox, "ok.example.com");
    let wire = lab.wire();
    let refuse =
        |port| assert_eq!(sandbox.connect(OTHER.both(port)[0]).err(), Some(Errno::REFUSED));
    (0..3).for_each(|_| refuse(1));
    assert_eq!(daemon.sandboxes()[0]["denied"]["address_not_allowed"], 3);
    let programs = || lab.client.sh("bpftool cgroup tree /sys/fs/cgroup").succeeds().stdout;
    let old_programs = programs();

    daemon.stop(Signal::KILL);
    old.echo("with no daemon").unwrap();
    sandbox.echo(OK.both(443)[1], Hello::to("ok.example.com")).unwrap();
    [1, 1, 2, 2].into_iter().for_each(refuse);
    lab.stop_dns();
    daemon.start();

    old.echo("with the next").unwrap();
    sandbox.echo(OK.both(443)[1], Hello::to("ok.example.com")).unwrap();
    assert_eq!(daemon.sandboxes()[0]["pins"], 2);
    sandbox.event(json!({ "port": 2, "process": "probe" }));
    let new_programs = programs();
    assert_eq!(new_programs.lines().count(), old_programs.lines().count());
    let egress =
        |programs: &str| programs.lines().find(|line| line.contains("egress ")).unwrap().to_owned();
    assert_ne!(egress(&new_programs), egress(&old_programs));
    lab.dns("");
    wait_until("names resolve", || !sandbox.resolve("ok.example.com").is_empty());
    assert_eq!(wire.count_to(OTHER), 0);

    drop(old);
    sandbox.finish().succeeded().stderr_has("7 denials");
    let kept = parse_events(&lab.read("kept.jsonl"));
    let count = |port: u16| -> u64 {
        kept.iter()
            .filter(|event| event["port"] == port)
            .map(|event| event["count"].as_u64().unwrap())
            .sum()
    };
    assert_eq!([count(1), count(2)], [5, 2]);
    assert!(daemon.sandboxes().is_empty());
}

/// A daemon cannot open a pinned map of another shape. So one that changes needs a new name.
#[test]
fn pinned_maps_keep_the_shapes_that_earlier_releases_left() {
    let lab = Lab::new();
    let _daemon = lab.daemon("");

    let list =
        "for map in /sys/fs/bpf/egresswall-maps-1/*; do bpftool -j map show pinned $map; done";
    let listed = lab.client.sh(list).succeeds().stdout;

    let maps = serde_json::Deserializer::from_str(&listed).into_iter::<Value>().map(Result::unwrap);
    let fields = ["name", "type", "bytes_key", "bytes_value", "max_entries", "flags"];
    let shapes =
        maps.map(|map| fields.map(|field| map[field].to_string().replace('"', "")).join(" "));
    let known = [
        "ASKERS lru_hash 28 44 32768 0",
        "BUDGETS hash 4 24 4096 1",
        "CALLERS lru_hash 32 4 32768 0",
        "CONFIGS cgroup_storage 8 44 0 0",
        "DEADLINES hash 4 8 4096 1",
        "FLOWS lru_hash 32 8 32768 0",
        "HELLOS sk_storage 4 308 0 1",
        "LOGGED hash 44 8 32768 1",
        "NAMES hash 276 16 2097152 1",
        "PINS hash 20 16 2097152 1",
        "PORTS lpm_trie 12 1 16777216 1",
        "PREFIXES lpm_trie 24 4 16777216 1",
        "RELAYED hash 4 1 4096 1",
        "REPEATS lru_hash 44 8 32768 0",
        "REPORTS ringbuf 0 0 524288 0",
        "SOCKETS sk_storage 4 392 0 513",
    ];
    assert_eq!(Vec::from_iter(shapes), known);
}

#[test]
fn what_ended_with_no_daemon_is_cleared_by_the_next() {
    let lab = Lab::new();
    let mut daemon = lab.daemon("");
    let sandbox = lab.sandbox("");
    daemon.stop(Signal::KILL);
    sandbox.finish().succeeded();

    daemon.start();

    wait_until("it is cleared", || daemon.sandboxes().is_empty());
    daemon.stop(Signal::TERM);
    lab.wait_until_clean();
}

#[test]
fn a_stopped_daemon_opens_nothing_until_it_is_removed() {
    let lab = Lab::new();
    let _echo = lab.internet.echo(OTHER.both(443));
    let mut daemon = lab.daemon("");
    daemon.attach("service", &[]);
    let probe = lab.workload_probe("service");
    let mut run = lab.run("", "echo started; sleep 600").spawn();
    run.read_line();
    daemon.root("daemon --remove").fails().stderr_has("running already");

    daemon.stop(Signal::TERM);
    // A private engine sweeps, and must leave the daemon's sandboxes alone.
    lab.run("", "true").succeeds();
    super::cannot_reach_other(&lab, &probe);

    daemon.root("daemon --remove").succeeds();
    assert_eq!(run.wait().code, 128 + 9);
    super::reaches_other(&probe);
    probe.finish();
    std::fs::remove_dir(lab.cgroup("service")).unwrap();
    lab.wait_until_clean();
}

#[test]
fn a_sandbox_that_cannot_be_taken_over_stays_closed() {
    let lab = Lab::new();
    let mut daemon = lab.daemon("");
    let sandbox = lab.sandbox("--mode audit");
    daemon.stop(Signal::KILL);
    lab.sh("sed -i 's/\"v\":1/\"v\":99/' /run/egresswall/sandboxes/*.json").succeeds();

    daemon.start();

    daemon.root("status").exits(1).stdout_has("closed").stdout_has("later release");
    let wire = lab.wire();
    assert_eq!(sandbox.connect(OTHER.both(443)[0]).err(), Some(Errno::REFUSED));
    assert_eq!(wire.count_to(OTHER), 0);
    sandbox.finish();
    wait_until("it is cleared", || daemon.sandboxes().is_empty());
}

#[test]
fn a_full_disk_costs_no_enforcement_and_its_losses_are_counted() {
    let lab = Lab::new();
    lab.sh("mkdir /srv/log && mount -t tmpfs -o size=4k none /srv/log").succeeds();
    lab.sh("head -c 4096 /dev/zero > /srv/log/filler").succeeds();
    let daemon = lab.daemon("");
    daemon.attach("service", &[]);
    let (probe, wire) = (lab.workload_probe("service"), lab.wire());

    for port in 1..=20 {
        assert_eq!(probe.connect(OTHER.both(port)[0]).err(), Some(Errno::REFUSED));
    }

    assert_eq!((wire.count_to(OTHER), &daemon.sandboxes()[0]["lost"]), (0, &json!(20)));
    lab.sh("rm /srv/log/filler").succeeds();
    daemon.sandboxes();
    let logged = parse_events(&lab.read("/srv/log/attached-service.jsonl"));
    assert_eq!((&logged[0]["reason"], &logged[0]["count"]), (&json!("overloaded"), &json!(20)));
}

/// Every way out that a policy without `other` and `shared` must keep shut.
fn try_to_leak(probe: &Probe) {
    for family in FAMILIES {
        assert!(probe.connect(OTHER.at(family, 443)).is_err());
        assert!(probe.udp(family).send_to("secret", OTHER.at(family, 443), 0).is_err());
        probe.udp(family).send_to(QUERY, lab::RESOLVER.at(family, 53), 0).ok();
        if let Ok(stream) = probe.connect(OK.at(family, 443)) {
            stream.send(Hello::to("shared.example.com")).ok();
        }
    }
}

const QUERY: &[u8] = b"\0\x01\x01\0\0\x01\0\0\0\0\0\0\x06secret\x07example\x03com\0\0\x01\0\x01";

/// `EGRESSWALL_FAULTS` sets how many, for a longer run.
#[test]
fn nothing_leaks_through_kills_restarts_and_reloads() {
    let faults = std::env::var("EGRESSWALL_FAULTS").map_or(16, |count| count.parse().unwrap());
    let lab = Lab::new();
    let _echo = lab.internet.echo([OK.both(443), OTHER.both(443)].concat());
    let mut daemon = lab.daemon("");
    daemon.attach("service", &["ok.example.com"]);
    let probes = [lab.workload_probe("service"), lab.workload_probe("service")];
    let sandbox = lab.sandbox("--allow ok.example.com");
    sandbox.resolve("ok.example.com");
    let transfer = stream(&probes[0], "ok.example.com");
    let (wire, done) = (lab.wire(), AtomicBool::new(false));
    let until_done = |work: &dyn Fn(u32)| {
        let rounds = (0..1_000_000).take_while(|_| !done.load(Ordering::Relaxed));
        rounds
            .inspect(|&round| work(round))
            .inspect(|_| std::thread::sleep(std::time::Duration::from_millis(2)))
            .count()
    };

    let rounds = std::thread::scope(|scope| {
        let threads = [
            scope.spawn(|| {
                until_done(&|round| transfer.echo(round.to_be_bytes().repeat(256)).unwrap())
            }),
            scope.spawn(|| until_done(&|_| try_to_leak(&probes[1]))),
            scope.spawn(|| until_done(&|_| try_to_leak(&sandbox))),
        ];
        let injected = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| {
            for fault in 0..faults {
                daemon.allow("service", &["ok.example.com", &format!("n{fault}.example.com")]);
                match fault % 8 {
                    0 | 4 => drop(daemon.root("reload").succeeds()),
                    1 => {
                        lab.write("/etc/egresswall/service.toml", "network.allow = [\"*\"");
                        daemon.root("reload").fails();
                    }
                    2 => lab.client.nft("flush ruleset"),
                    way => {
                        // In the middle of a reload, as often as not.
                        daemon.process().signal(Signal::HUP);
                        std::thread::sleep(std::time::Duration::from_micros(fault * 137 % 3000));
                        daemon.stop(if way == 3 { Signal::TERM } else { Signal::KILL });
                        if way == 7 {
                            let delay = format!("0.{:03}", 10 + fault * 37 % 150);
                            lab.sh(format!("timeout -s KILL {delay} egresswall daemon")).output();
                        }
                        daemon.start();
                    }
                }
            }
        }));
        done.store(true, Ordering::Relaxed);
        let rounds = threads.map(|thread| thread.join().unwrap());
        injected.map(|()| rounds).unwrap()
    });

    println!("{faults} faults; rounds of the transfer and of two probers: {rounds:?}");
    assert!(rounds.iter().all(|&rounds| rounds > 0));
    assert!(
        wire.count_to(OTHER) == 0 && !wire.carried("shared.example.com") && !wire.carried("secret")
    );
    assert!(daemon.sandboxes().iter().all(|sandbox| sandbox["state"] == "guarded"));
    stream(&sandbox, "ok.example.com");
    lab.sh("nft list tables").succeeds().stdout_has("egresswall");
}

#[test]
fn a_host_policy_that_comes_with_a_restart_ends_audit_mode() {
    let lab = Lab::new();
    let _echo = lab.internet.echo(OTHER.both(443));
    let mut daemon = lab.daemon("");
    let sandbox = lab.sandbox("--mode audit");
    let open = sandbox.connect(OTHER.both(443)[0]).unwrap();

    daemon.stop(Signal::KILL);
    daemon.allow("host", &[]);
    daemon.configure("host_policy = \"host.toml\"");
    daemon.start();

    super::was_reset(&open);
    let wire = lab.wire();
    assert_eq!(sandbox.connect(OTHER.both(443)[0]).err(), Some(Errno::REFUSED));
    assert_eq!(wire.count_to(OTHER), 0);
}

#[test]
fn a_command_whose_daemon_dies_does_not_report_success() {
    let lab = Lab::new();
    let listener = lab.client.enter(|| UnixListener::bind("/run/dying.sock")).unwrap();
    let detach = lab.egresswall("detach service").env("EGRESSWALL_SOCKET", "/run/dying.sock");
    let detach = detach.spawn();

    // It answers the greeting, and dies with that unread.
    let (mut stream, _) = listener.accept().unwrap();
    rustix::net::recv(&stream, &mut [0], rustix::net::RecvFlags::PEEK).unwrap();
    stream.shutdown(std::net::Shutdown::Read).unwrap();
    stream.write_all(b"{\"done\":[]}\n").unwrap();
    drop(stream);

    assert_eq!(detach.wait().stderr_has("cannot talk to the engine").code, 1);
}

#[test]
fn a_reader_that_has_had_enough_does_not_change_the_exit_status() {
    let lab = Lab::new();
    lab.sh("mkdir /srv/log && mount -t tmpfs -o ro none /srv/log").succeeds();
    let daemon = lab.daemon("");
    let (reader, writer) = std::io::pipe().unwrap();
    drop(reader);

    let status = daemon.root("status").into_std().stdout(writer).output().unwrap();

    assert_eq!((status.status.code(), &status.stderr[..]), (Some(1), &b""[..]));
}
