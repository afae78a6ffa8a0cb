//! Pins and cached answers under a daemon, as policies, hosts and neighbours change.

use lab::{Errno, FAMILIES, Host, Lab, OK, OTHER, Probe, RESOLVER, Signal, wait_until};

use super::dig;

const LISTED: Host = Host(9);

/// Whether the port is open in both families, which must agree.
#[track_caller]
fn is_open(probe: &Probe, host: Host, port: u16) -> bool {
    let [v4, v6] = host.both(port).map(|address| probe.echo(address, "hello"));
    assert!(v4 == v6 && matches!(v4, Ok(()) | Err(Errno::REFUSED)), "{v4:?} and {v6:?}");
    v4.is_ok()
}

fn list(lab: &Lab, host: Host) {
    let lines = FAMILIES.map(|family| format!("{} listed.example.com\n", host.ip(family)));
    lab.write("/etc/hosts", lines.concat());
}

#[test]
fn pins_are_judged_by_each_new_policy_with_no_new_lookup() {
    let lab = Lab::new();
    list(&lab, LISTED);
    lab.dns("cname=www.example.com,other.example.com");
    let _echo = lab.internet.echo([OK.both(7), OK.both(8), OTHER.both(7), LISTED.both(7)].concat());
    let mut daemon = lab.daemon("");
    daemon.attach("service", &["ok.example.com:7-8", "www.example.com:7"]);
    let probe = lab.workload_probe("service");
    let open = || {
        [(OK, 7), (OK, 8), (OTHER, 7), (LISTED, 7)].map(|(host, port)| is_open(&probe, host, port))
    };
    assert_eq!(["ok.example.com", "www.example.com"].map(|name| probe.resolve(name).len()), [2; 2]);
    lab.stop_dns();
    assert_eq!(open(), [true, true, true, false]);

    let policy = "[network]\nallow = ['ok.example.com:7', 'www.example.com:7', 'listed.example.com:7']\n\
                  deny = ['other.example.com']";
    lab.write("/etc/egresswall/service.toml", policy);
    daemon.root("reload").succeeds();
    assert_eq!(open(), [true, false, false, true]);
    assert!(dig(&probe, "www.example.com").contains("status: NXDOMAIN"));

    // The next daemon finds a pin of a line that has left the hosts file.
    daemon.stop(Signal::KILL);
    lab.write("/etc/hosts", "");
    assert_eq!(open(), [true, false, false, true]);
    daemon.start();
    assert_eq!(open(), [true, false, false, false]);
    daemon.allow("service", &["ok.example.com:8"]);
    daemon.root("reload").succeeds();
    assert_eq!(open(), [false, true, false, false]);
}

#[test]
fn a_pin_keeps_its_aliases_through_a_restart() {
    let lab = Lab::new();
    lab.dns("cname=www.example.com,other.example.com");
    let _echo = lab.internet.echo(OTHER.both(7));
    let mut daemon = lab.daemon("");
    daemon.attach("service", &["www.example.com:7"]);
    let probe = lab.workload_probe("service");
    assert_eq!(probe.resolve("www.example.com").len(), 2);
    wait_until("both pins' aliases are written down", || {
        let kept = lab.client.sh("find /run/egresswall -name aliases.json | xargs -r cat").output();
        kept.stdout.matches("other.example.com").count() == 2
    });
    daemon.stop(Signal::KILL);
    daemon.start();
    assert!(is_open(&probe, OTHER, 7));

    let policy = "network = { allow = ['www.example.com:7'], deny = ['other.example.com'] }";
    lab.write("/etc/egresswall/service.toml", policy);
    daemon.root("reload").succeeds();

    let wire = lab.wire();
    assert!(!is_open(&probe, OTHER, 7));
    assert_eq!(wire.count_to(OTHER), 0);
}

#[test]
fn what_both_policies_allow_never_fails_between_them() {
    const SCRIPT: &str = "
import select, socket, sys
for round in range(1_000_000):
    for found in socket.getaddrinfo('ok.example.com', 7, type=socket.SOCK_DGRAM):
        with socket.socket(found[0], socket.SOCK_DGRAM) as udp:
            udp.sendto(b'hello', found[4])
    if round == 0: print('going', flush=True)
    if select.select([sys.stdin], [], [], 0)[0]: break
";
    let lab = Lab::new();
    let _echo = lab.internet.echo(OK.both(7));
    let daemon = lab.daemon("");
    let policies =
        [&["udp://ok.example.com:7"][..], &["udp://*.example.com:1-9", "ok.example.com"]];
    daemon.attach("service", policies[0]);
    let mut client = lab.workload("service", "python3").args(["-I", "-c", SCRIPT]).spawn();
    assert_eq!(client.read_line(), "going");
    for round in 1..20 {
        daemon.allow("service", policies[round % 2]);
        daemon.root("reload").succeeds();
    }
    assert!(client.is_running());
    client.wait().succeeded();
}

#[test]
fn pins_follow_the_hosts_file() {
    let lab = Lab::new();
    list(&lab, LISTED);
    let _echo = lab.internet.echo([LISTED.both(7), OTHER.both(7)].concat());
    let sandbox = lab.sandbox("--allow listed.example.com:7");
    assert!(is_open(&sandbox, LISTED, 7) && !is_open(&sandbox, OTHER, 7));

    list(&lab, OTHER);
    wait_until("the new address is open", || {
        OTHER.both(7).iter().all(|&address| sandbox.echo(address, "hello").is_ok())
    });
    wait_until("the old one is closed", || {
        LISTED.both(7).iter().all(|&address| sandbox.connect(address).is_err())
    });
}

#[test]
fn lookups_that_hang_hold_up_no_other_sandbox() {
    const FLOOD: &str = r"
import socket, sys
udp = socket.socket(socket.AF_INET, socket.SOCK_DGRAM)
for n in range(200_000):
    udp.sendto(b'\0\1\1\0\0\1\0\0\0\0\0\0\6%06d\7example\3net\0\0\1\0\1' % n, (sys.argv[1], 53))
    if n == 5000: print('going', flush=True)
";
    let lab = Lab::new();
    // Upstream drops questions whose first label has six bytes, as the flood's have.
    lab.internet.nft(
        "table inet mute { chain input { type filter hook input priority 0; udp dport 53 @th,160,8 6 drop; }; }",
    );
    let daemon = lab.daemon("");
    daemon.attach("noisy", &["*.example.net"]);
    let quiet = lab.sandbox("--allow *.example.com");
    let before = daemon.memory();

    let mut flood = lab
        .workload("noisy", "python3")
        .args(["-I", "-c", FLOOD])
        .arg(RESOLVER.v4().to_string())
        .spawn();
    assert_eq!(flood.read_line(), "going");
    for name in ["ok.example.com", "other.example.com"] {
        assert_eq!(dig(&quiet, format!("+short {name} A {name} AAAA")).lines().count(), 2);
    }
    flood.wait().succeeded();

    assert!(
        daemon.sandboxes().iter().any(|sandbox| sandbox["denied"]["overloaded"].as_u64() > Some(0))
    );
    let growth = daemon.memory().saturating_sub(before);
    assert!(growth < 32 << 20, "it grew by {growth} bytes");
}
