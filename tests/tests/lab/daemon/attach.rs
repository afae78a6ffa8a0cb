//! Guarding what `run` did not start.

use std::fs;
use std::os::unix::net::UnixListener;

use lab::{Errno, FAMILIES, Lab, OK, OTHER, Probe, Signal, wait_until};

const ATTACH: &str = "attach --policy /etc/egresswall/service.toml --cgroup /sys/fs/cgroup/service";

#[test]
fn a_cgroup_is_guarded_from_attach_to_detach() {
    let lab = Lab::new();
    let _echo = lab.internet.echo([OK.both(443), OTHER.both(443)].concat());
    let daemon = lab.daemon("");
    daemon.attach("service", &["ok.example.com"]);
    let wire = lab.wire();
    let probe = lab.workload_probe("service/deeper");

    super::stream(&probe, "ok.example.com");
    for family in FAMILIES {
        assert_eq!(probe.connect(OTHER.at(family, 443)).err(), Some(Errno::REFUSED));
        // A service answers anyone.
        let listener = probe.listen((family.client(), 8080).into()).unwrap();
        let _caller =
            lab.internet.enter(|| std::net::TcpStream::connect(listener.address())).unwrap();
    }
    assert_eq!(wire.count_to(OTHER), 0);
    let status = &daemon.sandboxes()[0];
    assert_eq!((&status["state"], &status["pins"]), (&"guarded".into(), &2.into()));
    assert_eq!(status["denied"]["address_not_allowed"], 2);
    assert!(probe.sh("egresswall denials").1.contains("198.51.100.3:443"));
    assert!(lab.read("/srv/log/attached-service.jsonl").contains("198.51.100.3"));
    daemon.root(ATTACH).succeeds();
    daemon.root(format!("{ATTACH}/deeper")).fails().stderr_has("overlaps service");

    daemon.root("detach service").succeeds();
    probe.echo(OTHER.both(443)[0], "free").unwrap();
    assert!(daemon.sandboxes().is_empty());
}

#[test]
fn a_workload_cannot_speak_by_joining_groups() {
    joins_no_group(|socket, level, option, value| socket.set_bytes(level, option, value));
}

#[test]
#[ignore = "takes a kernel that loads BPF security programs, so it runs on Linux 6.1"]
fn a_workload_cannot_join_a_group_by_a_32_bit_call() {
    joins_no_group(|socket, level, option, value| socket.set_32(level, option, value));
}

fn joins_no_group(set: fn(&lab::Socket<'_>, i32, i32, &[u8]) -> lab::probe::Result<()>) {
    let lab = Lab::new();
    let daemon = lab.daemon("");
    daemon.attach("service", &[]);
    let (workload, control) = (lab.workload_probe("service"), lab.probe());
    let eth0: i32 =
        lab.sh("ip -o link show eth0 | cut -d: -f1").succeeds().stdout.trim().parse().unwrap();
    let v6 = "ff3e::db8:5ec".parse::<std::net::Ipv6Addr>().unwrap().octets();
    let v4 = [233, 252, 0, 77];
    let join = |socket: &lab::Socket<'_>, family: lab::Family| {
        let (level, option, group) = family.pick(
            (libc::IPPROTO_IP, libc::IP_ADD_MEMBERSHIP, [v4, [0; 4]].concat()),
            (libc::IPPROTO_IPV6, libc::IPV6_ADD_MEMBERSHIP, v6.to_vec()),
        );
        set(socket, level, option, &[&group[..], &eth0.to_ne_bytes()].concat())
    };
    let wire = lab.wire();
    let reported = |group: &[u8]| {
        let mut packets = wire.packets().into_iter();
        packets.any(|it| it.protocol == 2 && it.payload.windows(4).any(|at| at == group))
    };

    for family in FAMILIES {
        let is_joined = || {
            let groups = lab.sh("ip maddress").succeeds().stdout;
            groups.contains(family.pick("233.252.0.77", "db8:5ec"))
        };
        let [inside, outside] = [&workload, &control].map(|probe| probe.udp(family));

        assert_eq!(join(&inside, family), Err(Errno::NOT_PERMITTED));

        assert!(!is_joined());
        assert!(family == lab::Family::V6 || !reported(&v4));
        // Other options reach the kernel, however long their value.
        inside.set_bytes(libc::SOL_SOCKET, libc::SO_BROADCAST, &[1; 9000]).unwrap();
        join(&outside, family).unwrap();
        assert!(is_joined());
        wait_until("the control's IGMP report is on the wire", || reported(&v4));
    }
}

#[test]
fn earlier_connections_go_on_only_under_an_address_rule() {
    let lab = Lab::new();
    let _echo = lab.internet.echo([OK.both(443), OTHER.both(7)].concat());
    let daemon = lab.daemon("");
    let probe = lab.workload_probe("service");
    let by_name = OK.both(443).map(|to| probe.connect(to).unwrap());
    let by_address = probe.connect(OTHER.both(7)[0]).unwrap();
    let listener = probe.listen(([127, 0, 0, 1], 0).into()).unwrap();
    let (near, far) = (probe.connect(listener.address()).unwrap(), listener.accept().unwrap());

    daemon.attach("service", &["ok.example.com", "198.51.100.3:7"]);

    by_name.iter().for_each(super::was_reset);
    let wire = lab.wire();
    assert!(by_name.iter().all(|socket| socket.send("late").is_err()) && !wire.carried("late"));
    super::cannot_reach_other(&lab, &probe);
    by_address.echo("still here").unwrap();
    near.send("inside").and_then(|()| far.expect("inside")).unwrap();
    far.send("back").and_then(|()| near.expect("back")).unwrap();
    probe.connect(listener.address()).unwrap();
    super::stream(&probe, "ok.example.com");
}

#[test]
fn a_target_that_could_get_round_the_filter_is_refused() {
    let lab = Lab::new();
    let daemon = lab.daemon("");
    daemon.allow("service", &[]);
    let cgroup = lab.cgroup("service");
    let refused = |wrapper: &str, cause: &str| {
        let probe = Probe::start(lab.client.sh(format!("exec {wrapper} probe")).cgroup(&cgroup));
        daemon.root(ATTACH).fails().stderr_has(cause);
        probe.finish();
    };
    let user = "setpriv --reuid 1000 --regid 1000 --clear-groups";
    let confined = &format!("{user} --no-new-privs");

    refused("", "NET_ADMIN, NET_RAW");
    refused(user, "can gain");
    refused(
        &format!("{confined} --inh-caps +net_raw --ambient-caps +net_raw"),
        "capabilities NET_RAW.",
    );
    refused("setpriv --bounding-set -all --no-new-privs", "another cgroup");
    let _docker = lab.client.enter(|| UnixListener::bind("/run/docker.sock")).unwrap();
    lab.sh("chown :1000 /run/docker.sock; chmod 660 /run/docker.sock").succeeds();
    refused(confined, "/run/docker.sock");
    let mounted = |from: &str| {
        let script =
            format!("mount --rbind {from} /mnt; mount -t tmpfs none /run; exec {confined} \"$0\"");
        format!("unshare -m sh -c '{script}'")
    };
    refused(&mounted("/run"), "/mnt/docker.sock");
    refused(&mounted("/"), "/mnt/run/docker.sock");
    lab.sh("chmod 600 /run/docker.sock; mkdir -p /run/user/1000").succeeds();
    let setuid = format!("{confined} --inh-caps +setuid --ambient-caps +setuid");
    for cause in ["/run/docker.sock", "another cgroup", "its own policy"] {
        refused(&setuid, cause);
    }
    let _rootless = lab.client.enter(|| UnixListener::bind("/run/user/1000/docker.sock")).unwrap();
    lab.sh("chown dev /run/user/1000/docker.sock").succeeds();
    refused(confined, "/run/user/1000/docker.sock");
    lab.sh("rm /run/user/1000/docker.sock; chown dev /etc/egresswall").succeeds();
    refused(confined, "its own policy");
    lab.sh("chown root /etc/egresswall").succeeds();

    let moved = Probe::start(lab.client.sh(format!("exec {confined} probe")));
    let listener = moved.listen(([127, 0, 0, 1], 0).into()).unwrap();
    fs::write(cgroup.join("cgroup.procs"), moved.pid().to_string()).unwrap();
    daemon.root(ATTACH).fails().stderr_has("made outside the cgroup");
    drop(listener);
    assert!(daemon.sandboxes().is_empty());

    daemon.root(ATTACH).succeeds();
    let _late = Probe::start(lab.client.command("probe").cgroup(&cgroup));
    daemon.root("status").exits(1).stdout_has("bypassable").stdout_has("NET_RAW");
    daemon
        .root("attach --policy /etc/egresswall/service.toml --cgroup / --name all")
        .fails()
        .stderr_has("root cgroup");
}

#[test]
fn a_recreated_cgroup_is_never_shown_as_healthy() {
    let lab = Lab::new();
    let mut daemon = lab.daemon("");
    daemon.attach("service", &[]);
    fs::remove_dir(lab.cgroup("service")).unwrap();
    assert_eq!(daemon.sandboxes()[0]["state"], "waiting");

    daemon.stop(Signal::KILL);
    let probe = lab.workload_probe("service");
    daemon.start();
    daemon.root("status").exits(1).stdout_has("recreated");

    wait_until("it is guarded again", || daemon.sandboxes()[0]["state"] == "late");
    let wire = lab.wire();
    assert_eq!(probe.connect(OTHER.both(443)[0]).err(), Some(Errno::REFUSED));
    assert_eq!(wire.count_to(OTHER), 0);
}

#[test]
fn declared_attachments_follow_the_configuration() {
    let lab = Lab::new();
    let _echo = lab.internet.echo(OTHER.both(443));
    let declare = |name: &str| {
        format!("[[attach]]\nname = \"{name}\"\ncgroup = \"/service\"\npolicy = \"none.toml\"")
    };
    lab.write("/etc/egresswall/none.toml", "");
    let probe = lab.workload_probe("service");
    let daemon = lab.daemon(&declare("first"));

    super::cannot_reach_other(&lab, &probe);
    daemon.root("detach first").fails().stderr_has("configuration");
    daemon.configure(&declare("second"));
    daemon.root("reload").succeeds();
    super::cannot_reach_other(&lab, &probe);
    daemon.root("denials --sandbox second").succeeds().stdout_has("198.51.100.3");
    assert_eq!(daemon.sandboxes().len(), 1);
    daemon.configure("");
    daemon.root("reload").succeeds().stdout_has("detached");
    super::reaches_other(&probe);
}

/// The workload stands on the lab's other machine, whose loopback has a resolver of its own.
#[test]
fn a_workload_is_served_in_its_own_network_namespace() {
    let lab = Lab::new();
    let _echo = lab.internet.echo([OK.both(443), OTHER.both(443)].concat());
    let resolver = "--keep-in-foreground --conf-file=/dev/null --pid-file= --no-resolv --no-hosts --user=root \
        --bind-interfaces --listen-address=127.0.0.11 \
        --host-record=db.test,denied.test,198.51.100.2 --log-queries --log-facility=/srv/own.log";
    let _resolver = lab.internet.command("dnsmasq").words(resolver).spawn();
    wait_until("it answers", || {
        lab.internet.sh("dig +time=1 +tries=1 @127.0.0.11 db.test").output().code == 0
    });
    lab.write("/srv/resolv.conf", "nameserver 127.0.0.11\n");
    let script = "mount --bind /srv/resolv.conf /etc/resolv.conf && \
        exec setpriv --reuid 1000 --regid 1000 --clear-groups --no-new-privs probe";
    let probe = Probe::start(
        lab.internet
            .command("unshare")
            .args(["-m", "sh", "-c", script])
            .cgroup(&lab.cgroup("service")),
    );
    // Its packets never cross the veth.
    lab.internet.nft(&format!(
        "table inet seen {{ chain input {{ type filter hook input priority 0; \
         ip daddr {} tcp dport 443 counter; ip6 daddr {} tcp dport 443 counter; }}; }}",
        OTHER.v4(),
        OTHER.v6()
    ));
    let untouched = || {
        let table = lab.internet.sh("nft list table inet seen").succeeds();
        table.stdout.matches("packets 0 ").count()
    };
    let mut daemon = lab.daemon("");
    daemon.attach("service", &["db.test"]);

    for _ in 0..2 {
        super::stream(&probe, "db.test");
        assert!(probe.resolve("denied.test").is_empty());
        for to in OTHER.both(443) {
            assert_eq!(probe.connect(to).err(), Some(Errno::REFUSED));
        }
        lab.internet.sh("nft list tables").succeeds().stdout_has("egresswall");
        // What it writes there now has no say in where names are looked up.
        lab.write("/srv/resolv.conf", "nameserver 127.0.0.12\n");
        daemon.stop(Signal::KILL);
        daemon.start();
    }
    let asked = lab.read("/srv/own.log");
    assert!(asked.contains("db.test") && !asked.contains("denied.test") && !lab.was_asked(".test"));
    assert_eq!(untouched(), 2);
    daemon.root("detach service").succeeds();
    super::reaches_other(&probe);
    assert_eq!(untouched(), 0);
}

/// Else it could answer the engine's questions, and so choose the addresses that its names open.
#[test]
fn a_workload_cannot_be_its_own_upstream() {
    let lab = Lab::new();
    lab.client.sysctl("ipv4/ip_unprivileged_port_start", "0");
    let daemon = lab.daemon("");
    let probe = lab.workload_probe("service");
    let socket = probe.udp(lab::Family::V4);
    socket.bind(([127, 0, 0, 11], 53).into()).unwrap();
    let asker = lab.client.enter(|| std::net::UdpSocket::bind("127.0.0.1:0")).unwrap();
    let ask = |text: &str| asker.send_to(text.as_bytes(), "127.0.0.11:53").unwrap();
    ask("before");
    daemon.attach("service", &[]);
    ask("during");
    daemon.root("detach service").succeeds();
    ask("after");

    assert_eq!(
        [socket.receive(16), socket.receive(16)].map(Result::unwrap),
        [&b"before"[..], b"after"]
    );
}

/// There it could answer the engine's lookups itself, and use the pins on a socket from before.
#[test]
fn a_workload_is_not_followed_into_a_network_of_its_own_making() {
    let lab = Lab::new();
    let daemon = lab.daemon("");
    daemon.attach("service", &[]);
    let probe = Probe::start(
        lab.workload("service", "unshare").words("-Urn sh -c").arg("ip link set lo up; exec probe"),
    );

    // The daemon finds this one in its next round, and looks at the first on the way.
    daemon.attach("marker", &[]);
    fs::remove_dir(lab.cgroup("marker")).unwrap();
    lab.cgroup("marker");
    wait_until("the daemon has looked", || daemon.sandboxes()[0]["state"] == "guarded");

    assert_eq!(probe.sh("ss -Hlun"), (0, String::new()));
}

#[test]
fn a_declared_target_is_guarded_even_if_it_could_get_round() {
    let lab = Lab::new();
    lab.write("/etc/egresswall/none.toml", "");
    let probe = lab.workload_probe("elsewhere");
    let _listener = probe.listen(([127, 0, 0, 1], 0).into()).unwrap();
    fs::write(lab.cgroup("service").join("cgroup.procs"), probe.pid().to_string()).unwrap();

    let daemon = lab.daemon("[[attach]]\ncgroup = \"/service\"\npolicy = \"none.toml\"");

    daemon.root("status").exits(1).stdout_has("bypassable").stdout_has("made outside");
    let wire = lab.wire();
    assert_eq!(probe.connect(OTHER.both(443)[0]).err(), Some(Errno::REFUSED));
    assert_eq!(wire.count_to(OTHER), 0);
}
