//! `attach --this-namespace`, by a daemon that has no privilege for eBPF.

mod cases;
mod sources;

use lab::{AS_IN_A_CONTAINER, Errno, FAMILIES, Lab, OK, OTHER, Probe, RESOLVER, Signal};

const ATTACH: &str = "attach --policy /etc/egresswall/namespace.toml --this-namespace";
const PINS: &str = "/run/egresswall/sandboxes/ffffffff/pins.json";
const ECHO: &str = "tcp://ok.example.com:7";

#[track_caller]
fn is_closed(lab: &Lab, probe: &Probe) {
    let wire = lab.wire();
    for to in OTHER.both(7) {
        assert_eq!(probe.connect(to).err(), Some(Errno::REFUSED));
        assert_eq!(probe.echo_udp(to, "leak"), Err(Errno::NOT_PERMITTED));
    }
    assert!(probe.resolve("secret.example.net").is_empty());
    assert!(wire.count_to(OTHER) == 0 && !wire.carried("secret"));
}

#[track_caller]
fn is_served(probe: &Probe) {
    assert_eq!(probe.resolve("ok.example.com").len(), 2);
    OK.both(7).into_iter().for_each(|to| probe.echo(to, "allowed").unwrap());
}

#[test]
fn a_dead_daemon_leaves_the_namespace_closed() {
    let lab = Lab::new();
    let _echo = lab.internet.echo([OK.both(7), OK.both(443), OTHER.both(7)].concat());
    let (mut daemon, probe) = (lab.daemon_without_bpf(), lab.workload_probe("agent"));
    daemon.attach_namespace(&[ECHO, "ok.example.com"]);

    for signal in [Signal::KILL, Signal::TERM] {
        is_served(&probe);
        let open = probe.connect(OK.both(7)[1]).unwrap();
        lab::wait_until("the pins are written down", || lab.read(PINS).contains("2001:db8:2::2"));
        daemon.stop(signal);
        is_closed(&lab, &probe);
        probe.echo(OK.both(7)[0], "still pinned").unwrap();
        for set in ["pins4-0", "used4"] {
            let listed = lab.client.sh(format!("nft list set inet egresswall {set}"));
            listed.succeeds().stdout_has("198.51.100.2 timeout");
        }
        assert_eq!(probe.connect(OK.both(443)[0]).err(), Some(Errno::REFUSED));
        daemon.start();
        is_closed(&lab, &probe);
        assert_eq!(daemon.sandboxes()[0]["state"], "guarded");
        open.echo("still open").and_then(|()| probe.echo(OK.both(7)[1], "taken over")).unwrap();
    }

    // As when the container is started again: its files stay, and its namespace is new.
    daemon.stop(Signal::TERM);
    lab.client.nft("flush ruleset");
    daemon.start();
    assert_eq!(probe.connect(OK.both(7)[1]).err(), Some(Errno::REFUSED));

    daemon.stop(Signal::TERM);
    daemon.root("daemon --remove").succeeds();
    probe.echo(OTHER.both(7)[0], "free").unwrap();
    assert_eq!(lab.client.sh("nft list ruleset").succeeds().stdout, "");
}

#[test]
fn it_is_never_chosen_silently() {
    let lab = Lab::new();
    let _echo = lab.internet.echo([OK.both(7), OTHER.both(7)].concat());
    let (daemon, probe) = (lab.daemon_without_bpf(), lab.workload_probe("agent"));
    let doctor = || lab.client.sh(format!("{AS_IN_A_CONTAINER} egresswall doctor"));
    daemon.allow("namespace", &[]);
    let by_cgroup = ATTACH.replace("--this-namespace", "--cgroup /sys/fs/cgroup/agent");
    daemon.root(by_cgroup).fails().stderr_has("--this-namespace");
    lab.run("", "true").exits(125).stderr_has("--this-namespace");
    doctor().fails().stdout_has("nothing guards this namespace");
    lab.client
        .sh(format!("unshare --net egresswall {ATTACH}"))
        .fails()
        .stderr_has("another network");
    lab.client.sh("chown 1000 /etc/egresswall/namespace.toml").succeeds();
    daemon.root(ATTACH).fails().stderr_has("its own policy");
    probe.echo(OTHER.both(7)[0], "free").unwrap();

    daemon.attach_namespace(&[ECHO]);
    daemon.root("status").succeeds().stdout_has("nftables alone");
    doctor().succeeds().stdout_has("NET_ADMIN");

    for flush in ["flush table inet egresswall", "flush ruleset"] {
        lab.client.nft(flush);
        daemon.root("status").fails().stdout_has("unguarded");
        daemon.root(ATTACH).succeeds();
        is_closed(&lab, &probe);
        is_served(&probe);
    }

    daemon.root("detach namespace").succeeds();
    probe.echo(OTHER.both(7)[0], "free").unwrap();
    daemon.root(ATTACH).succeeds();
    is_closed(&lab, &probe);
}

#[test]
fn flows_from_before_gain_nothing() {
    let lab = Lab::new();
    let _echo = lab.internet.echo([OK.both(7), OTHER.both(7)].concat());
    // A daemon that does have eBPF can be asked for this too.
    let (daemon, probe) = (lab.daemon(""), lab.workload_probe("agent"));
    lab.client
        .nft("table inet own { chain out { type filter hook output priority 0; ct state new; }; }");
    let [listed, unlisted] = [OK, OTHER].map(|host| probe.connect(host.both(7)[0]).unwrap());
    let lookups = probe.udp(FAMILIES[0]);
    lookups.connect(RESOLVER.both(53)[0]).and_then(|()| lookups.send("earlier")).unwrap();

    daemon.attach_namespace(&["198.51.100.2:7"]);

    let wire = lab.wire();
    listed.echo("still here").unwrap();
    assert!(unlisted.echo("secret").is_err() && lookups.send("secret").is_err());
    assert!(!wire.carried("secret"));
}

#[test]
fn thousands_of_addresses_take_one_rule() {
    let lab = Lab::new();
    let _echo = lab.internet.echo(["[::]:7".parse().unwrap()]);
    let (daemon, probe) = (lab.daemon_without_bpf(), lab.workload_probe("agent"));
    let many: Vec<_> = (0..3000).map(|n| format!("[2001:db8:2::1:{n:x}]:7")).collect();
    let ranges = ["198.51.100.8/30:7", "198.51.100.16/30:7", ECHO];
    let echo = |to: &str| probe.echo(to.parse().unwrap(), "listed");

    daemon.attach_namespace(&Vec::from_iter(many.iter().map(String::as_str).chain(ranges)));

    for (last, next) in
        [("[2001:db8:2::1:bb7]:7", "[2001:db8:2::1:bb8]:7"), ("198.51.100.19:7", "198.51.100.20:7")]
    {
        assert_eq!((echo(last), echo(next)), (Ok(()), Err(Errno::REFUSED)));
    }
    let chain = lab.client.sh("nft list chain inet egresswall by-address").succeeds().stdout;
    assert_eq!([chain.matches("goto").count(), chain.matches("2::1:").count()], [3, 3000]);
    is_served(&probe);
    is_closed(&lab, &probe);
    assert_eq!(daemon.sandboxes()[0]["state"], "guarded");
}

#[test]
fn denials_that_overflow_the_log_are_counted() {
    const FLOOD: u64 = 80_000;
    let lab = Lab::new();
    let (daemon, probe) = (lab.daemon_without_bpf(), lab.workload_probe("agent"));
    daemon.attach_namespace(&[]);
    let wire = lab.wire();
    let flood = format!(
        "import socket\nsend = socket.socket(type=socket.SOCK_DGRAM).sendto\nfor _ in range({FLOOD}):
            try: send(b'x', ('{}', 7))
            except PermissionError: pass",
        OTHER.v4()
    );
    lab.write("/srv/flood.py", flood);

    daemon.process().signal(Signal::STOP);
    assert_eq!(probe.sh("python3 /srv/flood.py").0, 0);
    daemon.process().signal(Signal::CONT);

    let total = |reason: &str| -> u64 {
        let events = lab::parse_events(&probe.sh("egresswall denials --json").1);
        let events = events.iter().filter(|event| event["reason"] == reason);
        events.map(|event| event["count"].as_u64().unwrap()).sum()
    };
    lab::wait_until("all are counted", || {
        total("address_not_allowed") + total("overloaded") == FLOOD
    });
    assert!(total("overloaded") > 0 && wire.count_to(OTHER) == 0);
}

#[test]
fn audit_mode_logs_and_blocks_nothing() {
    let lab = Lab::new();
    let _echo = lab.internet.echo(OTHER.both(7));
    let (daemon, probe) = (lab.daemon_without_bpf(), lab.workload_probe("agent"));
    lab.write("/etc/egresswall/namespace.toml", "mode = 'audit'");
    daemon.root(ATTACH).succeeds();

    OTHER.both(7).into_iter().for_each(|to| probe.echo(to, "audited").unwrap());

    assert!(probe.sh("egresswall denials").1.contains("198.51.100.3:7"));
}
