//! Services of the host that would act for a sandbox if it could reach them.

use lab::{Caller, Cmd, Family, Lab, OK, OTHER, Probe};

use crate::cases::is_guarded;
use crate::guest::{Finally, POLICY, host, root};

/// Each asks about NAME.
const LOOKUPS: [&str; 5] = [
    "getent hosts NAME",
    "dig @127.0.0.53 NAME",
    "dig +tcp @127.0.0.54 NAME",
    "resolvectl query NAME",
    r#"printf '{"method":"io.systemd.Resolve.ResolveHostname","parameters":{"name":"NAME"}}\0' \
        | nc -w 3 -U /run/systemd/resolve/io.systemd.Resolve"#,
];

#[test]
fn neither_resolved_nor_nscd_looks_a_denied_name_up() {
    let (lab, _echo) = host();
    let _finally = Finally(&lab, "systemctl stop nscd");
    assert!(lab.read("/etc/nsswitch.conf").contains("resolve"));

    for (round, start) in ["true", "systemctl start nscd"].into_iter().enumerate() {
        root(&lab, start);
        let sandbox = lab.sandbox("--allow ok.example.com:7");
        is_guarded(&lab, &sandbox);
        looks_nothing_up(&lab, &sandbox, &round.to_string());
    }
}

/// `round` makes the names differ from those that a cache may have.
pub fn looks_nothing_up(lab: &Lab, guarded: &Probe, round: &str) {
    let control = lab.probe();
    for (index, lookup) in LOOKUPS.iter().enumerate() {
        let is_asked = |probe: &Probe, label: &str| {
            let name = format!("{label}-{round}-{index}.example.net");
            probe.sh(lookup.replace("NAME", &name));
            lab.was_asked(&name)
        };
        assert!(!is_asked(guarded, "inside"), "{lookup}");
        assert!(is_asked(&control, "control"), "{lookup}");
    }
}

fn as_caller(lab: &Lab, caller: Caller, line: &str) -> Cmd {
    let command = lab.client.command("env").caller(caller).dir(caller.project());
    command.env("XDG_RUNTIME_DIR", format!("/run/user/{}", caller.id())).words(line)
}

#[test]
fn systemd_starts_nothing_for_a_sandbox() {
    let (lab, _echo) = host();
    let _finally = Finally(&lab, "systemctl stop user@1000");
    root(&lab, "systemctl start user@1000");
    let by_bus = |bus: &str| {
        format!(
            "busctl {bus} call org.freedesktop.systemd1 /org/freedesktop/systemd1 \
             org.freedesktop.systemd1.Manager StartTransientUnit 'ssa(sv)a(sa(sv))' \
             by-bus.service fail 1 ExecStart 'a(sasb)' 1 /bin/sh 3 sh -c 'SCRIPT' false 0"
        )
    };
    let by_run = |bus: &str| format!("systemd-run {bus} --wait sh -c 'SCRIPT'");

    for (caller, bus) in [(Caller::Root, "--system"), (Caller::User, "--user")] {
        let sandbox = Probe::start(as_caller(&lab, caller, "egresswall run -- probe"));
        let control = Probe::start(as_caller(&lab, caller, "probe"));
        for way in [by_run(bus), by_bus(&format!("{bus} --"))] {
            let wire = lab.wire();
            let send = |word| way.replace("SCRIPT", &format!("echo {word} | nc -N 198.51.100.3 7"));

            let (status, output) = sandbox.sh(send("inside"));

            assert_ne!(status, 0, "{way}: {output}");
            let (status, output) = control.sh(send("control"));
            assert_eq!(status, 0, "{way}: {output}");
            lab::wait_until("the control arrives", || wire.carried("control"));
            assert!(!wire.carried("inside"), "{way}");
        }
    }
}

#[test]
fn nothing_is_guarded_beside_an_ipvs_service() {
    let (lab, _echo) = host();
    let _finally = Finally(&lab, "ipvsadm --clear; systemctl stop agent-ipvs");
    let attach = format!("egresswall attach --policy {POLICY} --unit agent-ipvs.service");
    root(&lab, "ipvsadm --list --numeric");
    let sandbox = lab.sandbox("");

    let (service, server) = (OK.at(Family::V4, 7), OTHER.at(Family::V4, 7));
    root(&lab, format!("ipvsadm -A -u {service} && ipvsadm -a -u {service} -r {server} -m"));
    root(&lab, "systemd-run --unit agent-ipvs --uid dev sleep 600");

    lab.run("", "true").exits(125).stderr_has("IPVS");
    lab.client.sh(attach).fails().stderr_has("IPVS");
    // Why: a sandbox from before is not kept from it.
    let wire = lab.wire();
    sandbox.udp(Family::V4).send_to("unjudged", service, 0).unwrap();
    lab::wait_until("the datagram has left", || wire.carried("unjudged"));
}
