//! What the configuration declares, when all is not well. Scripts stand in for systemctl and docker.

use std::os::unix::net::UnixDatagram;

use lab::{BIN, Lab, OK, OTHER, Signal, wait_until};

use super::{cannot_reach_other, cannot_use, declare, stream};

fn stand_in(lab: &Lab, program: &str, script: &str) {
    lab.write(format!("{BIN}/{program}"), format!("#!/bin/sh\n{script}\n"));
    lab.sh(format!("chmod +x {BIN}/{program}")).succeeds();
}

#[test]
fn a_bad_policy_at_boot_closes_its_target_and_no_other() {
    let lab = Lab::new();
    let _echo = lab.internet.echo([OK.both(443), OTHER.both(443)].concat());
    lab.write("/etc/egresswall/good.toml", "network.allow = ['ok.example.com']");
    lab.write("/etc/egresswall/bad.toml", "network.alow = ['ok.example.com']");
    let [bad, good] = ["bad", "good"].map(|name| lab.workload_probe(name));
    let tables = declare("cgroup", "/bad", "bad") + &declare("cgroup", "/good", "good");

    let daemon = lab.daemon(&format!("host_policy = 'host.toml'\n{tables}"));

    let sandbox = lab.sandbox("--name run --allow ok.example.com");
    for probe in [&bad, &*sandbox] {
        cannot_reach_other(&lab, probe);
        cannot_use(&lab, probe, "ok.example.com");
    }
    stream(&good, "ok.example.com");
    assert_eq!(daemon.sandboxes()[0]["state"], "closed");
    daemon.root("status").exits(1).stdout_has("bad.toml:1").stdout_has("host.toml");

    ["bad", "host"].iter().for_each(|name| daemon.allow(name, &["ok.example.com"]));
    daemon.root("reload").succeeds();
    daemon.root("status").succeeds();
    stream(&bad, "ok.example.com");
    stream(&sandbox, "ok.example.com");
}

#[test]
fn a_bad_configuration_at_boot_leaves_the_last_good_one_in_force() {
    let lab = Lab::new();
    lab.write("/etc/egresswall/none.toml", "");
    lab.sh("mkdir /srv/state").succeeds();
    let mut daemon = lab.daemon("");
    daemon.stop(Signal::TERM);
    daemon.env("STATE_DIRECTORY", "/srv/state");
    daemon.start();
    let tables = declare("cgroup", "/service", "none");
    daemon.configure(&tables);
    daemon.root("reload").succeeds();
    let probe = lab.workload_probe("service");

    for bad in ["nonsense", &tables.repeat(2)] {
        daemon.stop(Signal::TERM);
        // A reboot leaves as little.
        daemon.root("daemon --remove").succeeds();
        daemon.configure(bad);
        daemon.start();

        cannot_reach_other(&lab, &probe);
        daemon.root("status").exits(1).stdout_has("the last good one is in force");
    }
    daemon.configure(&tables);
    daemon.root("reload").succeeds();
    assert_eq!(daemon.sandboxes().len(), 1);
}

#[test]
fn a_unit_must_forbid_32_bit_calls_where_the_kernel_cannot() {
    let lab = Lab::new();
    lab.write("/etc/egresswall/none.toml", "");
    lab.sh("mount -t tmpfs none /sys/kernel/security && echo landlock > /sys/kernel/security/lsm")
        .succeeds();
    let daemon = lab.daemon("");
    let unit = "Id=agent.service LoadState=loaded Slice=system.slice User=dev NoNewPrivileges=yes";
    let attach = |more: &str| {
        stand_in(&lab, "systemctl", &format!("printf '%s\\n' {unit} {more}"));
        daemon.root("attach --policy /etc/egresswall/none.toml --unit agent.service")
    };

    attach("").fails().stderr_has("SystemCallArchitectures=native");
    attach("SystemCallArchitectures=native").succeeds();
}

/// A kernel may list the security module, and yet refuse our program.
#[test]
fn a_unit_may_keep_32_bit_calls_only_where_our_program_is_attached() {
    let lab = Lab::new();
    let daemon = lab.daemon("");
    ["first", "second"].iter().for_each(|name| daemon.attach(name, &[]));
    let is_attached = lab.sh("ls /sys/fs/bpf/*/any_setsockopt").output().code == 0;
    let unit = "Id=agent.service LoadState=loaded Slice=system.slice User=dev NoNewPrivileges=yes";
    stand_in(&lab, "systemctl", &format!("printf '%s\\n' {unit}"));

    let attach = daemon.root("attach --policy /etc/egresswall/first.toml --unit agent.service");

    let attach = attach.output();
    assert_eq!(attach.code == 0, is_attached, "{attach}");
    assert_eq!(attach.stderr.contains("SystemCallArchitectures=native"), !is_attached);
    assert!(lab.read(lab::DAEMON_LOG).matches("32-bit").count() <= 1);
}

#[test]
fn a_stop_with_nothing_running_keeps_the_last_good_configuration() {
    let lab = Lab::new();
    lab.write("/etc/egresswall/none.toml", "");
    let mut daemon = lab.daemon(&declare("cgroup", "/service", "none"));
    daemon.stop(Signal::TERM);
    daemon.configure("nonsense");

    daemon.start();

    daemon.root("status").exits(1).stdout_has("the last good one is in force");
    let probe = lab.workload_probe("service");
    wait_until("it is guarded", || daemon.sandboxes()[1]["events"].is_string());
    cannot_reach_other(&lab, &probe);
}

#[test]
fn a_unit_is_followed_into_another_slice_while_docker_hangs() {
    let lab = Lab::new();
    lab.write("/etc/egresswall/none.toml", "");
    let unit = "Id=memory.service LoadState=loaded Slice=system.slice PAMName=login";
    stand_in(&lab, "systemctl", &format!("printf '%s\\n' {unit}"));
    stand_in(&lab, "docker", "trap '' TERM; exec sleep 600");
    let tables = declare("container", "slow", "none") + &declare("unit", "memory.service", "none");
    let daemon = lab.daemon(&tables);
    daemon.root("status").exits(1).stdout_has("has not yet said");

    let probe = lab.workload_probe("agents.slice/_memory.service");

    let notes = |index: usize| daemon.sandboxes()[index]["notes"].to_string();
    wait_until("it is guarded", || daemon.sandboxes()[0]["events"].is_string());
    cannot_reach_other(&lab, &probe);
    wait_until("its settings are known", || notes(0).contains("PAMName"));
    assert!(notes(1).contains("has not yet said"), "{}", notes(1));
}

#[test]
fn a_read_only_log_directory_is_not_called_healthy() {
    let lab = Lab::new();
    lab.sh("mkdir /srv/log && mount -t tmpfs -o ro none /srv/log").succeeds();

    lab.daemon("").root("status").exits(1).stdout_has("/srv/log is read-only");
}

#[test]
fn systemd_is_given_the_listeners_of_fifty_sandboxes_at_most() {
    let lab = Lab::new();
    lab.write("/etc/egresswall/none.toml", "");
    let systemd = lab.client.enter(|| UnixDatagram::bind("/run/notify")).unwrap();
    systemd.set_read_timeout(Some(lab::PATIENCE)).unwrap();
    let stored = std::thread::spawn(move || {
        let mut bytes = [0; 256];
        let messages = std::iter::repeat_with(|| {
            let length = systemd.recv(&mut bytes).unwrap();
            String::from_utf8_lossy(&bytes[..length]).into_owned()
        });
        let early = messages.take_while(|message| !message.contains("READY=1"));
        early.filter(|it| it.contains("FDSTORE=1") && !it.contains("control")).count()
    });
    let mut daemon = lab.daemon("");
    daemon.stop(Signal::TERM);
    let tables = (0..52).map(|n| {
        lab.cgroup(&format!("n{n}"));
        declare("cgroup", &format!("/n{n}"), "none")
    });
    daemon.configure(&tables.collect::<String>());
    daemon.env("NOTIFY_SOCKET", "/run/notify");

    daemon.start();

    assert_eq!(stored.join().unwrap(), 50);
    assert!(daemon.sandboxes().iter().all(|sandbox| sandbox["state"] == "guarded"));
}
