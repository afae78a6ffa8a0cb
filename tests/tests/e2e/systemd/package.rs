//! What the package installs, and what removing it leaves.

use lab::{Family, OTHER, wait_until};

use super::units::{STOP, guarded};
use crate::cases::is_guarded;
use crate::guest::{Finally, host, load_profile, property, root, wait_for_successor};

#[test]
fn it_starts_a_hardened_service_and_has_manuals() {
    let (lab, _echo) = host();

    assert_eq!(property(&lab, "egresswall", "UnitFileState"), "enabled");
    assert_eq!(root(&lab, "dpkg --verify egresswall").stdout, "");
    assert_eq!(root(&lab, "systemd-analyze verify --man=no egresswall.service").stderr, "");
    root(&lab, "systemd-analyze security --threshold 50 egresswall.service");
    root(&lab, "journalctl --unit egresswall --identifier egresswall | grep -v '^--'");
    root(&lab, "zcat /usr/share/man/man1/egresswall-daemon.1.gz").stdout_has("config");
    let complete = ". /usr/share/bash-completion/completions/egresswall
        COMP_WORDS=(egresswall deni) COMP_CWORD=1; _egresswall egresswall deni egresswall
        echo $COMPREPLY";
    lab.command("bash").args(["-c", complete]).succeeds().stdout_has("denials");
}

#[test]
fn a_user_with_no_sudo_can_run() {
    let (lab, _echo) = host();
    let _web = lab.web();
    lab.sh("sudo -n true").fails();

    lab.egresswall("doctor").succeeds();
    is_guarded(&lab, &lab.sandbox("--allow ok.example.com:7"));
    let script = "curl -sS https://ok.example.com http://ok.example.com; id -un";
    let output = lab.run("--allow ok.example.com", script).succeeds();

    assert_eq!(output.stdout, "hello from ok.example.com\n".repeat(2) + "dev\n");
    lab.sh("grep -q denied.example.net /var/log/egresswall/user-1000.jsonl").succeeds();
}

#[test]
fn logs_go_where_they_are_told_and_a_stop_keeps_the_last_good_configuration() {
    let (lab, _echo) = host();
    let _finally = Finally(&lab, "rm /etc/egresswall/daemon.toml; systemctl restart egresswall");
    lab.write("/etc/egresswall/daemon.toml", "log_directory = '/srv/events'");
    root(&lab, "systemctl restart egresswall && systemctl stop egresswall");
    lab.write("/etc/egresswall/daemon.toml", "broken");
    root(&lab, "systemctl start egresswall");

    is_guarded(&lab, &lab.sandbox("--allow ok.example.com:7"));

    assert!(lab.read("/srv/events/user-1000.jsonl").contains("denied.example.net"));
}

#[test]
fn the_watchdog_replaces_a_daemon_that_hangs() {
    let (lab, _echo) = host();
    let sandbox = lab.sandbox("--allow ok.example.com:7");
    let old = property(&lab, "egresswall", "MainPID");
    // Longer than the watchdog's 30 s, which a healthy daemon must get through.
    std::thread::sleep(std::time::Duration::from_secs(35));
    assert_eq!(property(&lab, "egresswall", "MainPID"), old);

    root(&lab, format!("kill -STOP {old}"));

    wait_for_successor(&lab, &old);
    is_guarded(&lab, &sandbox);
}

#[test]
fn the_apparmor_profile_lets_run_work_and_grants_the_command_nothing() {
    let (lab, _echo) = host();
    let script = "unshare --map-root-user --net ip link set lo up";
    lab.sh(script).succeeds();
    let _profile = load_profile(&lab);

    let sandbox = lab.sandbox("--allow ok.example.com:7");

    is_guarded(&lab, &sandbox);
    assert!(sandbox.read("/proc/self/attr/current").unwrap().contains("egresswall-command"));
    assert_ne!(sandbox.sh(script).0, 0);
    lab.egresswall("doctor").succeeds();
    root(&lab, "systemctl restart egresswall");
    let daemon = property(&lab, "egresswall", "MainPID");
    assert_eq!(lab.read(format!("/proc/{daemon}/attr/current")).trim(), "unconfined");
    is_guarded(&lab, &sandbox);
    drop(sandbox);

    let _sudo = Finally(&lab, "rm /etc/sudoers.d/dev");
    root(&lab, "systemctl stop egresswall; echo 'dev ALL=NOPASSWD: ALL' > /etc/sudoers.d/dev");
    is_guarded(&lab, &lab.sandbox("--allow ok.example.com:7"));
}

#[test]
fn removing_it_leaves_nothing_attached() {
    let (lab, _echo) = host();
    let _finally = Finally(&lab, STOP);
    let (unit, sandbox) = (guarded(&lab, "agent", ""), lab.sandbox(""));
    let links = || root(&lab, "bpftool link list").stdout;
    assert!(links().contains("cgroup"));

    root(&lab, "dpkg --purge egresswall");

    assert_ne!(sandbox.finish().code, 0);
    wait_until("the links are gone", || !links().contains("cgroup"));
    let find = "find /sys/fs/bpf /sys/fs/cgroup /run /usr /var/log /etc/systemd -xdev \
                -name '*egresswall*' ! -path '/run/systemd/*'; nft list tables | grep egresswall; true";
    assert_eq!(root(&lab, find).stdout, "");
    unit.echo(OTHER.at(Family::V4, 7), "free again").unwrap();
}
