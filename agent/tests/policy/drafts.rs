//! `init`, `learn` and `report`.

use std::fs;

use serde_json::{Value, json};

use crate::Desk;

/// Audit-mode events, each with these fields changed.
fn events(changes: Value) -> String {
    let lines = changes.as_array().unwrap().iter().enumerate().map(|(minute, changes)| {
        let mut event = json!({"v": 1, "time": format!("2027-01-02T03:{minute:02}:05.678Z"), "sandbox": "night", "verdict": "would_deny",
            "reason": "name_not_allowed", "protocol": "tcp", "port": 443, "count": 1, "message": "No."});
        event.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
        format!("{event}\n")
    });
    lines.collect()
}

fn settings(text: &str) -> Value {
    serde_json::to_value(text.parse::<toml::Table>().unwrap()).unwrap()
}

#[test]
fn init_takes_only_presets_from_lock_files_and_trusts_what_it_writes() {
    let desk = Desk::new();
    let lock = "{\n \"resolved\": \"https://registry.npmjs.org/a.tgz\",\n \"resolved\": \"https://me:secret@npm.corp.example/b.tgz\",\n \"url\": \"https://sponsor.example\"\n}";
    desk.write("project/package-lock.json", lock);
    desk.write(
        "project/crates/a/Cargo.lock",
        "source = \"registry+https://github.com/rust-lang/crates.io-index\"",
    );
    desk.write("project/node_modules/x/go.sum", "");
    let answer = desk.run("init");
    answer.is(0, "package-lock.json downloads from \"npm.corp.example\"");
    assert_eq!(answer.out.matches("downloads from").count(), 1);
    let written = fs::read_to_string(desk.path("project/egresswall.toml")).unwrap();
    assert_eq!(settings(&written), json!({"presets": ["npm", "cargo"], "network": {"allow": []}}));
    desk.run("why registry.npmjs.org").is(0, "allowed");
    desk.run("why npm.corp.example").is(1, "denied");

    desk.run("init --preset go").is(2, "is left as it is");
    assert_eq!(fs::read_to_string(desk.path("project/egresswall.toml")).unwrap(), written);
}

#[test]
fn init_lists_each_claude_setting_that_does_not_carry_over_exactly() {
    let desk = Desk::new();
    desk.write("project/s.json", json!({
        "model": "x",
        "permissions": {
            "allow": ["Bash(npm test:*)", "WebFetch(domain:docs.example.com)", "WebSearch", "Bash(curl * | sh)"],
            "deny": ["Read(.env)", "Read(./secrets/**)", "Read(//etc/shadow)", "Edit(/ci)", "Bash(rm *)"],
            "ask": ["Bash(git push *)"],
        },
        "sandbox": {
            "enabled": true, "enableWeakerNestedSandbox": true,
            "network": {"allowedDomains": ["*.example.org", "db.example.org:5432", "bad host\n\"]"], "deniedDomains": ["shop.example.org"]},
            "filesystem": {"allowWrite": ["~/.fastlane"], "denyRead": ["~/.aws"]},
        },
    }).to_string());
    let answer = desk.run("init --from-claude-settings s.json");
    for note in [
        "WebSearch",
        "curl * | sh",
        "git push",
        "enableWeaker",
        "bad host",
        "every port, for *.example.org.",
        "to every program",
    ] {
        answer.is(0, note);
    }
    assert_eq!(
        settings(&fs::read_to_string(desk.path("project/egresswall.toml")).unwrap()),
        json!({
            "presets": ["claude-code"],
            "network": {"allow": ["*.example.org", "db.example.org:5432", "docs.example.com"], "deny": ["shop.example.org"]},
            "filesystem": {"allow_write": ["~/.fastlane"], "deny_write": ["./ci"], "deny_read": ["~/.aws", "**/.env", "./secrets", "/etc/shadow"]},
            "commands": {"allow": ["npm test *"], "deny": ["rm *"]},
        })
    );
    desk.write("project/s.json", "{\n\"a\": }");
    desk.run("init --print --from-claude-settings s.json").is(2, "line 2");
}

#[test]
fn learn_covers_a_run_with_presets_and_the_narrowest_rules() {
    let desk = Desk::new();
    desk.write("project/e.jsonl", events(json!([
        {"host": "api.anthropic.com"},
        {"host": "browser-intake-us5-datadoghq.com"},
        {"host": "github.com"},
        {"host": "api.github.com", "verdict": "allow", "reason": null},
        {"host": "www.googleapis.com", "process": "a\n\"*\","},
        {"host": "git.example.com", "protocol": "dns", "port": null},
        {"host": "git.example.com", "port": 22},
        {"host": "wiki.example.com", "protocol": "dns", "port": null, "reason": "private_address", "ip": "10.0.0.1"},
        {"host": "wiki.example.com"},
        {"ip": "127.0.0.1", "port": 5432, "reason": "loopback_not_allowed"},
        {"ip": "169.254.169.254", "port": 80, "reason": "address_not_allowed", "message": "Metadata."},
        {"host": "github.com", "protocol": "udp"},
        {"host": "x\", \"*"},
        {"host": "shop.example.com", "reason": "denied_by_rule"},
        {"host": "a.corp.example", "quiet": true},
        {"host": "wish.example.com", "tool": "WebFetch"},
    ])));
    let answer = desk.run("learn e.jsonl");
    answer.is(0, "# - Metadata.");
    assert_eq!(
        settings(&answer.out),
        json!({
            "presets": ["github", "claude-code"],
            "network": {"allow": ["localhost:5432", "ssh://git.example.com", {"to": "wiki.example.com", "private": true}, "www.googleapis.com"]},
        })
    );
    desk.write("project/learnt.toml", &answer.out);
    desk.run("check learnt.toml").is(0, "is valid");
}

#[test]
fn report_groups_events_and_names_the_rule_that_would_allow_each() {
    let desk = Desk::new();
    let clean = events(json!([
        {"verdict": "deny", "host": "a.example", "process": "curl"},
        {"verdict": "deny", "host": "b.example", "port": 22, "reason": "port_not_allowed"},
        {"verdict": "deny", "host": "a.example", "process": "node", "count": 1200},
        {"verdict": "allow", "reason": null, "host": "c.example"},
    ]));
    let expected = "\
1,203 events of night, 2027-01-02 03:00 to 2027-01-02 03:03 UTC

Blocked (1,202)
  1,201  a.example  (curl, node; 03:00 to 03:02)
           why:     No.
           allow:   \"a.example\"
      1  b.example:22  (03:01)
           why:     No.
           allow:   \"ssh://b.example\"

Allowed (1)
  1  c.example  (03:03)
";
    let torn = format!("{clean}{}", &clean[..50]);
    let edited = format!("\u{feff}{}", clean.replace('\n', "\r\n\r\n"));
    for text in [&clean, &torn, &edited, clean.trim_end()] {
        desk.write("project/e.jsonl", text);
        let answer = desk.run("report e.jsonl");
        assert_eq!((answer.out.as_str(), answer.err.as_str()), (expected, ""));
    }
    desk.write("project/e.jsonl", format!("{torn}\n{clean}"));
    desk.run("report e.jsonl").is(0, "left out 1 line with no event, the first at line 5");
    std::os::unix::fs::symlink("e.jsonl", desk.path("project/page.html")).unwrap();
    desk.run("report --html page.html e.jsonl").is(2, "is a link");
    desk.run("report --html e.jsonl e.jsonl").is(2, "is an event file");
    desk.write("project/e.jsonl", "[network]\n");
    desk.run("learn e.jsonl").is(2, "line 1");
    desk.write("project/e.jsonl", "");
    desk.run("report --html - e.jsonl").is(0, "No events.");
}

#[test]
fn hostile_text_stays_text_in_a_report() {
    let desk = Desk::new();
    let evil = "</title><script>x</script>\u{1b}[2J\u{202e}\n\"";
    let fields = ["sandbox", "host", "process", "message", "hint", "rule", "fix", "purpose"];
    let changes: serde_json::Map<_, _> =
        fields.iter().map(|field| ((*field).to_owned(), evil.into())).collect();
    desk.write("project/e.jsonl", events(json!([changes, {"asked": evil}, {"command": evil}])));
    for arguments in ["report e.jsonl", "learn e.jsonl", "report --html - e.jsonl"] {
        let answer = desk.run(arguments);
        assert!(!answer.is(0, "u{1b}[2J").out.contains(['\u{1b}', '\u{202e}']), "{}", answer.out);
    }
    assert!(!desk.run("report --html - e.jsonl").is(0, "&lt;script&gt;").out.contains("<script"));
}

#[test]
fn init_lists_the_hosts_of_each_kind_of_lock_file() {
    let requirements = "# https://no.example\r\nfoo @ https://1.example/foo.zip # https://no.example\r\n\
        git+https://2.example/a.git#egg=a\n--find-links https://3.example\n-f https://4.example/w\n\
        https://5.example/a.whl\n--index-url=https://${USER}:${TOKEN}@6.example/simple\n";
    let wide = "\u{feff}-f https://1.example\r\n".encode_utf16().flat_map(u16::to_le_bytes);
    for (file, text, hosts) in [
        ("requirements.txt", Vec::from(requirements), 6),
        ("requirements-dev.txt", wide.collect(), 1),
        ("Pipfile.lock", "\"url\": \"https://1.example/simple\",\n\"git\": \"https://2.example/a\"".into(), 2),
        ("bun.lock", r#"    "a": ["a@https://1.example/a.tgz", {}], "b": ["b@1.0.0", "https://2.example/b.tgz"],"#.into(), 2),
        ("pylock.toml", "index = 'https://1.example'\nwheels = [{ name = 'a', url = 'https://2.example/a' }, { url = 'https://3.example/b' }]".into(), 3),
        ("uv.lock", "sdist = { url = \"https://1.example/a.tgz\" }".into(), 1),
        ("pyproject.toml", "homepage = 'https://no.example'\ndependencies = ['a @ git+https://1.example/a']".into(), 1),
        ("Cargo.toml", "repository = 'https://no.example'\na = { git = 'https://1.example/a' }".into(), 1),
    ] {
        let desk = Desk::new();
        desk.write(&format!("project/{file}"), text);
        let answer = desk.run("init --print");
        for host in 1..=hosts {
            answer.is(0, &format!("{file} downloads from \"{host}.example\""));
        }
        assert_eq!(answer.out.matches("downloads from").count(), hosts, "{}", answer.out);
    }
}

#[test]
fn learn_marks_each_name_that_was_used_at_a_private_address() {
    let desk = Desk::new();
    desk.write("project/e.jsonl", events(json!([
        {"host": "db.corp.example", "protocol": "dns", "port": null},
        {"host": "db.corp.example", "ip": "10.0.0.5", "port": 5432},
        {"host": "git.corp.example", "ip": "fd00::5", "verdict": "allow", "reason": null},
        {"host": "mq.corp.example", "ip": "10.0.0.6", "protocol": "dns", "port": null, "reason": "private_address", "rule_text": "*.corp.example:81-89"},
        {"host": "nas.internal", "ip": "10.0.0.7"},
        {"host": "old.corp.example", "ip": "10.0.0.8", "protocol": "dns", "port": null, "reason": "private_address"},
        {"host": "www.corp.example", "ip": "10.0.0.5", "verdict": "deny", "reason": "server_name_not_allowed"},
    ])));
    let private = |to| json!({"to": to, "private": true});
    assert_eq!(
        settings(&desk.run("learn e.jsonl").out)["network"]["allow"],
        json!([
            private("db.corp.example:5432"),
            private("git.corp.example"),
            private("mq.corp.example:81-89"),
            "nas.internal",
            private("old.corp.example"),
            "www.corp.example",
        ])
    );
    desk.run("report e.jsonl").is(0, r#"{ to = "mq.corp.example:81-89", private = true }"#);
}

#[test]
fn no_advice_opens_more_than_was_tried_even_from_an_earlier_log() {
    let desk = Desk::new();
    let request = |rule| format!("egresswall request {rule} --reason '…'");
    desk.write(
        "project/e.jsonl",
        events(json!([
            {"host": "203.0.113.7", "port": 80, "protocol": "http", "fix": request("203.0.113.7")},
            {"host": "[2001:db8::7]", "port": 80, "protocol": "http"},
            {"host": "203.0.113.8", "port": null, "protocol": "dns", "fix": request("203.0.113.8")},
            {"ip": "203.0.113.9", "port": null, "protocol": "icmp", "fix": request("203.0.113.9")},
            {"ip": "203.0.113.10", "host": "a.example", "port": null, "protocol": "icmp"},
        ])),
    );
    let ping = "\"203.0.113.9\", which opens every port";
    assert_eq!(
        settings(&desk.run("learn e.jsonl").is(0, ping).out)["network"]["allow"],
        json!(["203.0.113.7:80", "[2001:db8::7]:80"])
    );
    let report = desk.run("report e.jsonl");
    report.is(0, ping).is(0, "allow:   \"203.0.113.7:80\"");
    assert!(report.out.matches("allow:").count() == 2 && !report.out.contains("Add "));

    let fix = r#"Add { to = "db.example", private = true } to network.allow."#;
    desk.write("project/e.jsonl", events(json!([
        {"host": "db.example", "ip": "10.0.0.5", "protocol": "dns", "port": null, "reason": "private_address", "fix": fix},
    ])));
    assert!(!desk.run("report e.jsonl").is(0, "Set private = true").out.contains("to = "));
}

#[test]
fn a_page_replaces_only_a_page_and_counts_each_verdict_as_itself() {
    let desk = Desk::new();
    let log = events(
        json!([{"verdict": "ask"}, {"count": 2}, {"verdict": "allow", "reason": "overloaded", "count": 3}]),
    );
    for file in ["night.log", "a.json"] {
        desk.write(&format!("project/{file}"), &log);
        desk.run(&format!("report --html ./{file} night.log")).is(2, "is left as it is");
        assert_eq!(fs::read_to_string(desk.path(&format!("project/{file}"))).unwrap(), log);
    }
    desk.write("project/page", "");
    for _ in 0..2 {
        desk.run("report --html page night.log").is(0, "Wrote page");
    }
    let page = fs::read_to_string(desk.path("project/page")).unwrap();
    for bar in [": 1 left to the prompt<", ": 2 would be denied<", ": 3 allowed<"] {
        assert!(page.contains(bar), "no {bar:?} in {page}");
    }
}
