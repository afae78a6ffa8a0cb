//! The logs that outlast their sandboxes.

use lab::{Daemon, Errno, Lab, OTHER, Probe, parse_events};

const LOG: &str = "/srv/log/attached-web.jsonl";

/// Has a denial logged, which is known by its port.
fn refuse(daemon: &Daemon<'_>, probe: &Probe, port: u16) {
    assert_eq!(probe.connect(OTHER.both(port)[0]).err(), Some(Errno::REFUSED));
    daemon.sandboxes();
}

fn ports(lab: &Lab, path: &str) -> Vec<u64> {
    parse_events(&lab.read(path)).iter().map(|event| event["port"].as_u64().unwrap()).collect()
}

/// Leaves `web` a log that the next event rotates.
fn fill(lab: &Lab) {
    let event = r#"{"v":1,"time":"2026-01-01T00:00:00Z","sandbox":"web","verdict":"deny","count":1,"message":"old"}"#;
    lab.sh("mkdir -p /srv/log").succeeds();
    lab.write(LOG, format!("{event}\n").repeat((8 << 20) / event.len()));
}

#[test]
fn a_log_that_is_deleted_moved_or_emptied_starts_afresh() {
    let lab = Lab::new();
    fill(&lab);
    let daemon = lab.daemon("");
    daemon.attach("web", &[]);
    let probe = lab.workload_probe("web");

    for (port, script) in (1..).zip(["rm $log", "mv $log /srv", ": > $log", "rm -r /srv/log"]) {
        lab.sh(format!("log={LOG}; {script}")).succeeds();

        refuse(&daemon, &probe, port);

        assert_eq!(daemon.sandboxes()[0]["lost"], 0, "{script}");
        assert_eq!(ports(&lab, LOG), [u64::from(port)], "{script}");
    }
}

#[test]
fn a_full_log_does_not_replace_that_of_another_attachment() {
    let lab = Lab::new();
    fill(&lab);
    let daemon = lab.daemon("");
    let [web, other] = ["web", "web.1"].map(|name| {
        daemon.attach(name, &[]);
        lab.workload_probe(name)
    });

    refuse(&daemon, &other, 1);
    refuse(&daemon, &web, 2);
    refuse(&daemon, &other, 3);

    lab.sh("! grep -q old /srv/log/attached-web.1.jsonl").succeeds();
    assert_eq!(ports(&lab, "/srv/log/attached-web.1.jsonl"), [1, 3]);
    assert_eq!(ports(&lab, LOG), [2]);
    lab.sh("grep -q old /srv/log/attached-web~1.jsonl").succeeds();
}
