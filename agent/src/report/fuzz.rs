//! Fuzz targets for event files, lock files and Claude Code's settings.

use super::{Digest, Draft, Need, claude, locks};
use crate::events::{Event, Summary};
use crate::fuzz::{Target, seeds};
use crate::policy::fuzz::assert_harmless;
use crate::policy::{Grant, Mode, Policy};

pub const TARGETS: &[Target] = &[
    Target { name: "event", check: event, seeds: || seeds(EVENTS) },
    Target { name: "lock", check: lock, seeds: || seeds(LOCKS) },
    Target { name: "settings", check: settings, seeds: || seeds([SETTINGS]) },
];

const EVENTS: [&str; 4] = [
    r#"{"v":1,"time":"2027-01-02T03:04:05Z","sandbox":"s","verdict":"deny","reason":"private_address","protocol":"dns","host":"a.example","rule_text":"tcp://*.example:52-54","count":1,"message":""}"#,
    r#"{"v":1,"time":"2027-01-02T03:04:05.678Z","sandbox":"s","verdict":"deny","reason":"port_not_allowed","protocol":"tcp","host":"a.example","ip":"192.0.2.1","port":81,"process":"<b>\u001b","count":18446744073709551615,"message":"No."}"#,
    r#"{"v":1,"time":"9999-01-02T03:04:05+01:00","sandbox":"s","verdict":"would_deny","reason":"private_address","protocol":"udp","ip":"::1","port":9,"count":0,"message":"","fix":"egresswall request 'a' --reason '…'"}"#,
    r#"{"v":1,"time":"1969-01-02T03:04:05Z","sandbox":"s","verdict":"ask","tool":"request","asked":"a","purpose":"b","method":"GET","path":"/","rule":"c","hint":"d","count":1,"message":"e"}"#,
];
const LOCKS: [&str; 2] = [
    "  \"resolved\": \"https://a:b@a.example:8443/a.tgz\",\n-e git+ssh://git@[::1]/a\n",
    "source = { registry = \"http://bücher.example\" }",
];
const SETTINGS: &str = r#"{"sandbox": {"excludedCommands": ["docker"], // a
"network": {"allowedDomains": ["*.a.example"], "deniedDomains": ["b\n"]}, "filesystem": {"denyRead": ["//a"]}},
"permissions": {"allow": ["WebFetch(domain:a)", "Bash(ls:*)"], "deny": ["Read(./.env)", "Edit(~/a/**)"]}}"#;

fn event(line: &[u8]) {
    let Ok(event) = serde_json::from_slice::<Event>(line) else { return };
    let written = event.to_line();
    assert_eq!(serde_json::from_slice::<Event>(&written).unwrap().to_line(), written);
    assert_harmless(&format!("{event:#}"));
    // The advice is one rule, whatever the sandbox called its host.
    if let Some(need) = Need::of(&event) {
        let policy = Policy::from_text(&format!("network.allow = [{need}]")).unwrap();
        assert_eq!(policy.network.rule_count(), 1);
    }
    let (mut digest, mut summary) = (Digest::default(), Summary::default());
    for event in [event.clone(), Event { time: jiff::Timestamp::UNIX_EPOCH, ..event }] {
        summary.add(&event);
        digest.add(event);
    }
    assert_harmless(&digest.text(true));
    assert!(!digest.html().contains("<b>\\"));
}

fn lock(bytes: &[u8]) {
    for source in
        locks::sources("uv.lock", &String::from_utf8_lossy(bytes)).filter(|to| !to.is_dns())
    {
        let grant = Grant::new(&source.rule()).unwrap();
        assert_eq!(grant.to_string(), format!("\"{}\"", grant.rule));
        assert!(!grant.rule.contains(['*', '/']) || grant.rule.matches('/').count() == 2);
    }
}

/// Whatever the settings hold, the draft is a policy, and one that enforces.
fn settings(bytes: &[u8]) {
    let mut draft = Draft::default();
    if claude::import(&mut draft, &String::from_utf8_lossy(bytes)).is_ok() {
        let text = draft.text("");
        assert_harmless(&text);
        let policy = Policy::from_text(&text).unwrap();
        assert_eq!((policy.mode, policy.reviewer), (Mode::Enforce, None));
    }
}
