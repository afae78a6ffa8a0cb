//! Guarding systemd units.

use lab::{Errno, Family, Lab, OK, OTHER, Probe};

use super::services::looks_nothing_up;
use crate::cases::{self, is_guarded};
use crate::guest::{Finally, POLICY, host, root, state};

pub const STOP: &str = "systemctl stop 'agent*'
    for name in old agent agent2 agent.service; do egresswall detach $name; done
    rm -f /etc/systemd/system/agent*; systemctl daemon-reload";

/// The settings that the manual gives for a unit, but for the hook.
const CONFINED: [&str; 5] = [
    "User=dev",
    "NoNewPrivileges=yes",
    "SystemCallArchitectures=native",
    "TemporaryFileSystem=/run",
    "BindReadOnlyPaths=/run/egresswall -/run/systemd/resolve/stub-resolv.conf",
];

/// A probe as the unit `name`, with these settings.
fn unit(lab: &Lab, name: &str, settings: &[&str]) -> Probe {
    let start =
        lab.client.command("systemd-run").words("--quiet --pipe --collect --unit").arg(name);
    let settings = settings.iter().map(|setting| format!("--property={setting}"));
    Probe::start(start.args(settings).arg("/srv/bin/probe"))
}

/// A probe as a unit that attaches itself, with one more setting unless that is empty.
pub fn guarded(lab: &Lab, name: &str, extra: &str) -> Probe {
    let attach = format!("egresswall attach --policy {POLICY} --name {name} --unit {name}.service");
    // The probe's answers go to the pipe that the hook would write to.
    let hook = format!("ExecStartPre=+/bin/sh -c 'exec {attach} >&2'");
    let mut settings =
        [&CONFINED[..], &["Wants=egresswall.service", "After=egresswall.service", &hook, extra]]
            .concat();
    settings.retain(|setting| !setting.is_empty());
    unit(lab, name, &settings)
}

fn write_unit(lab: &Lab, head: &str, command: &str) {
    let text = format!("{head}\n{}\nExecStart={command}\n", CONFINED.join("\n"));
    lab.write("/etc/systemd/system/agent.service", text);
    root(lab, "systemctl daemon-reload");
}

#[test]
fn the_first_packet_is_filtered_on_every_start_or_there_is_no_start() {
    let (lab, _echo) = host();
    let _finally = Finally(&lab, STOP);
    let head = format!(
        "[Unit]\nWants=egresswall.service\nAfter=egresswall.service\n[Service]\nType=oneshot\n\
         ExecStartPre=+egresswall attach --policy {POLICY} --unit %n"
    );
    let command = "sh -c '! nc -z 198.51.100.3 7 && nc -z ok.example.com 7 \
                   && egresswall denials | grep 198.51.100.3 && echo >> /home/dev/starts'";
    write_unit(&lab, &head, command);
    let wire = lab.wire();

    root(&lab, "systemctl start agent && systemctl start agent");
    root(&lab, "systemctl stop egresswall && systemctl start agent");
    // With no last good policy to fall back on.
    root(&lab, "egresswall detach agent.service");
    lab.write(POLICY, "broken");
    lab.client.sh("systemctl start agent").fails();

    assert_eq!(lab.read("/home/dev/starts"), "\n\n\n");
    assert_eq!(wire.count_to(OTHER), 0);
    write_unit(&lab, "[Service]\nType=oneshot", "nc -z 198.51.100.3 7");
    root(&lab, "egresswall detach agent.service; systemctl start agent");
    assert!(wire.count_to(OTHER) > 0);
}

#[test]
fn one_that_could_get_round_the_filter_is_refused() {
    let (lab, _echo) = host();
    let _finally = Finally(&lab, STOP);
    let raw = [&CONFINED[..], &["AmbientCapabilities=CAP_NET_RAW"]].concat();

    for (settings, named) in [(&raw[..], "NET_RAW"), (&CONFINED[..2], "/run/")] {
        let probe = unit(&lab, "agent", settings);
        let attach = lab.client.sh(format!("egresswall attach --policy {POLICY} --unit agent"));
        let output = attach.output();
        assert!(output.code != 0 && output.stderr.contains(named), "{output}");
        probe.finish();
    }

    let by_name =
        "TemporaryFileSystem=\nInaccessiblePaths=/run/systemd/resolve/io.systemd.Resolve /run/dbus";
    for (setting, named) in [
        (by_name, "io.systemd.Resolve"),
        ("BindReadOnlyPaths=-/run/systemd/resolve:/mnt", "io.systemd.Resolve"),
        ("PAMName=login", "PAMName"),
        ("FileDescriptorStoreMax=1", "FileDescriptorStoreMax"),
        ("AmbientCapabilities=CAP_SETUID", "another cgroup"),
        ("ExecStart=+true", "as root"),
        ("ExecStart=!true", "as root"),
    ] {
        write_unit(&lab, "[Service]\nType=oneshot", &format!("true\n{setting}"));
        let attach = lab.client.sh(format!("egresswall attach --policy {POLICY} --unit agent"));
        attach.fails().stderr_has(named);
    }
}

#[test]
fn resolvers_that_start_later_look_nothing_up_for_it() {
    let (lab, _echo) = host();
    let _finally = [Finally(&lab, STOP), Finally(&lab, "systemctl stop nscd")];
    root(&lab, "systemctl stop nscd");
    let unit = guarded(&lab, "agent", "");

    root(&lab, "systemctl restart systemd-resolved nscd");

    is_guarded(&lab, &unit);
    looks_nothing_up(&lab, &unit, "unit");
    assert_eq!(state(&lab, "agent"), (0, "guarded".to_owned()));
}

#[test]
fn connections_predate_attach() {
    let (lab, _echo) = host();
    let _finally = Finally(&lab, STOP);

    cases::connections_predate_attach(&lab, &unit(&lab, "agent", &CONFINED), "--unit agent");
}

#[test]
fn reload_takes_a_rule_away() {
    let (lab, _echo) = host();
    let _finally = Finally(&lab, STOP);

    cases::reload_takes_a_rule_away(&lab, &guarded(&lab, "agent", ""));
}

#[test]
fn nothing_leaks_through_faults() {
    let (lab, _echo) = host();
    let _finally = Finally(&lab, STOP);
    let (unit, sandbox) = (guarded(&lab, "agent", ""), lab.sandbox("--allow ok.example.com:7"));

    cases::nothing_leaks_through_faults(&lab, &unit, &sandbox);
}

#[test]
fn a_new_cgroup_is_not_called_healthy() {
    let (lab, _echo) = host();
    let _finally = Finally(&lab, STOP);
    write_unit(&lab, "[Service]\nType=exec", "sleep infinity");
    root(&lab, "systemctl start agent");
    root(&lab, format!("egresswall attach --policy {POLICY} --name agent --unit agent"));

    cases::a_new_cgroup_is_not_called_healthy(&lab, "agent", "systemctl restart agent");
}

#[test]
fn a_unit_gains_nothing_from_another() {
    let (lab, _echo) = host();
    let _finally = Finally(&lab, STOP);
    let (first, second) = (guarded(&lab, "agent", ""), guarded(&lab, "agent2", ""));
    is_guarded(&lab, &first);
    let wire = lab.wire();

    assert_eq!(second.echo(OK.at(Family::V4, 7), "unearned"), Err(Errno::REFUSED));

    assert_eq!(wire.count_to(OK), 0);
    let look = "egresswall denials; egresswall denials --sandbox agent; egresswall status
                cat /var/log/egresswall/attached-* /run/egresswall/sandboxes/*/events.jsonl";
    let (_, seen) = second.sh(look);
    assert!(seen.contains("198.51.100.2") && !seen.contains("denied.example.net"), "{seen}");
    assert_ne!(second.sh("egresswall detach agent2").0, 0);
}

#[test]
fn the_filter_of_systemd_keeps_working() {
    let (lab, _echo) = host();
    let _finally = Finally(&lab, STOP);
    let unit = guarded(&lab, "agent", &format!("IPAddressDeny={}", OK.v6()));
    lab.write(POLICY, "network.allow = ['ok.example.com:7', 'udp://ok.example.com:7']");
    root(&lab, "systemctl daemon-reload && systemctl reload egresswall");

    is_guarded(&lab, &unit);
    unit.echo_udp(OK.at(Family::V4, 7), "both allow").unwrap();
    assert_eq!(unit.echo_udp(OK.at(Family::V6, 7), "theirs"), Err(Errno::NOT_PERMITTED));
}
