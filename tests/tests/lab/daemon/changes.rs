//! Changes that fail half way or meet a restart, and must not bring an older state back.

use lab::{Caller, Daemon, Lab, OK, OTHER, Signal, wait_until};

use super::{cannot_reach_other, cannot_use, declare, reaches_other, stream};

/// Its first HTTP rule has a sandbox save a key.
const DECRYPTING: &str = "shared.example.com/docs/";
const RECORDS: &str = "/run/egresswall/sandboxes/*.json";

/// Does something while no sandbox can save a key.
fn with_no_room_for_keys(lab: &Lab, work: impl FnOnce()) {
    let each = |verb| format!("for it in {RECORDS}; do {verb} ${{it%json}}key; done");
    lab.client.sh(each("mkdir")).succeeds();
    work();
    lab.client.sh(each("rmdir")).succeeds();
}

fn recreate(lab: &Lab, daemon: &Daemon<'_>, name: &str) {
    let events = || {
        let mut all = daemon.sandboxes().into_iter();
        all.find(|it| it["name"] == name).map(|it| it["events"].clone()).unwrap()
    };
    let old = events();
    std::fs::remove_dir(lab.cgroup(name)).unwrap();
    lab.cgroup(name);
    wait_until("it is guarded again", || ![old.clone(), ().into()].contains(&events()));
}

#[test]
fn a_revoked_grant_does_not_come_back_with_a_new_cgroup() {
    let lab = Lab::new();
    let _echo = lab.internet.echo(OK.both(443));
    let mut daemon = lab.daemon("");
    daemon.attach("service", &["shared.example.com"]);
    daemon.root("allow ok.example.com").succeeds();
    daemon.stop(Signal::KILL);
    daemon.start();
    daemon.root("allow --revoke ok.example.com").succeeds();

    recreate(&lab, &daemon, "service");

    let probe = lab.workload_probe("service");
    stream(&probe, "shared.example.com");
    cannot_use(&lab, &probe, "ok.example.com");
}

#[test]
fn a_target_stays_guarded_until_its_replacement_is() {
    let lab = Lab::new();
    let _echo = lab.internet.echo(OTHER.both(443));
    lab.write("/etc/egresswall/none.toml", "");
    let named = |cgroup| declare("cgroup", cgroup, "none") + "name = 'agent'\n";
    let [old, new] = ["old", "new"].map(|name| lab.workload_probe(name));
    let mut daemon = lab.daemon(&named("/old"));
    lab.cgroup("new/inner");
    daemon.root("attach --policy /etc/egresswall/none.toml --cgroup /new/inner").succeeds();
    daemon.configure(&named("/new"));

    for round in 0..3 {
        if round == 2 {
            daemon.stop(Signal::KILL);
            daemon.start();
        }
        let reload = daemon.root("reload").output();

        cannot_reach_other(&lab, &old);
        assert_ne!(reload.stderr_has("overlaps inner").code, 0);
        let rows = daemon.sandboxes();
        let row = |index: usize| ["target", "state"].map(|key| rows[index][key].clone());
        assert_eq!([row(0), row(1)], [["cgroup /new", "unguarded"], ["cgroup /old", "guarded"]]);
    }
    let rows = daemon.sandboxes();
    assert_ne!(rows[0]["name"], rows[1]["name"]);

    daemon.root("detach inner").succeeds();
    daemon.root("reload").succeeds().stdout_has("detached");
    cannot_reach_other(&lab, &new);
    reaches_other(&old);
    assert_eq!(daemon.sandboxes().len(), 1);
}

#[test]
fn a_stopped_target_is_not_forgotten_by_a_reload_that_fails() {
    let lab = Lab::new();
    let _echo = lab.internet.echo(OTHER.both(443));
    lab.write("/etc/egresswall/none.toml", "");
    let named = |cgroup| declare("cgroup", cgroup, "none") + "name = 'agent'\n";
    let cgroup = lab.cgroup("old");
    let mut daemon = lab.daemon(&named("/old"));
    std::fs::remove_dir(cgroup).unwrap();
    wait_until("it is let go", || daemon.sandboxes()[0]["events"].is_null());
    daemon.configure(&named("/"));
    daemon.root("reload").fails().stderr_has("root cgroup");

    let old = lab.workload_probe("old");

    let is_guarded = |daemon: &Daemon<'_>| {
        let mut rows = daemon.sandboxes().into_iter();
        rows.any(|row| row["name"] == "agent~" && row["events"].is_string())
    };
    wait_until("it is guarded again", || is_guarded(&daemon));
    cannot_reach_other(&lab, &old);
    daemon.stop(Signal::KILL);
    daemon.start();
    assert!(is_guarded(&daemon));
    cannot_reach_other(&lab, &old);
    daemon.configure("");
    daemon.root("reload").succeeds().stdout_has("detached");
    reaches_other(&old);
}

#[test]
fn a_policy_that_is_in_force_stays_though_one_of_its_effects_failed() {
    let lab = Lab::new();
    let _echo = lab.internet.echo(OK.both(443));
    let daemon = lab.daemon("");
    daemon.attach("service", &["ok.example.com"]);
    daemon.allow("service", &[DECRYPTING]);
    lab.policy("");
    let _run = lab.sandbox("--name night --policy policy.toml");
    lab.policy(format!("network.allow = ['{DECRYPTING}']"));
    daemon.configure(&(declare("cgroup", "/", "service") + "name = 'all'"));

    with_no_room_for_keys(&lab, || {
        let reload = daemon.root("reload").fails().stderr_has("root cgroup");
        let reload = reload.stderr_has("service: the new policy is in force");
        reload.stderr_has("night: the new policy is in force");
    });

    recreate(&lab, &daemon, "service");
    cannot_use(&lab, &lab.workload_probe("service"), "ok.example.com");
}

#[test]
fn so_does_the_file_that_it_came_from() {
    let lab = Lab::new();
    let _echo = lab.internet.echo(OK.both(443));
    let daemon = lab.daemon("");
    daemon.attach("service", &["ok.example.com"]);
    daemon.allow("tight", &[DECRYPTING]);

    with_no_room_for_keys(&lab, || {
        let attach = daemon.root("attach --policy /etc/egresswall/tight.toml --cgroup /service");
        attach.fails().stderr_has("the new policy is in force");
    });

    daemon.root("reload").succeeds();
    cannot_use(&lab, &lab.workload_probe("service"), "ok.example.com");
}

#[test]
fn a_user_over_a_lowered_quota_can_still_take_rules_away() {
    let lab = Lab::with_caller(Caller::User);
    let _echo = lab.internet.echo(OK.both(443));
    let daemon = lab.daemon("");
    let sandbox = lab.sandbox("");
    lab.egresswall("allow ok.example.com").succeeds();
    daemon.configure("quotas.policy_bytes = 1");
    daemon.root("reload").succeeds();

    lab.egresswall("allow --revoke ok.example.com").succeeds();

    cannot_use(&lab, &sandbox, "ok.example.com");
    lab.egresswall("allow ok.example.com").fails().stderr_has("your quota is 1");
}

#[test]
fn a_change_on_the_host_that_could_not_be_taken_in_is_tried_again() {
    let lab = Lab::new();
    lab.write("/etc/resolv.conf", "nameserver 198.51.100.54\n");
    let daemon = lab.daemon("");
    daemon.attach("service", &["ok.example.com"]);
    let probe = lab.workload_probe("service");
    let complaints = || lab.read(lab::DAEMON_LOG).matches("cannot read /etc/hosts").count();
    // A link to itself cannot be read, and looks the same as no file.
    lab.sh("rm /etc/hosts && ln -s hosts /etc/hosts").succeeds();
    lab.write("/etc/resolv.conf", format!("nameserver {}\n", lab::RESOLVER.v4()));
    wait_until("it has failed", || complaints() != 0);

    lab.sh("rm /etc/hosts").succeeds();

    wait_until("the name resolves", || !probe.resolve("ok.example.com").is_empty());
    assert_eq!(complaints(), 1);
}
