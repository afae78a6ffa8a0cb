//! How a refusal is explained: to the command, to its caller, and in a file.

use lab::{Caller, Errno, Family, Hello, Lab, OK, OTHER, parse_events};
use serde_json::{Value, json};

fn total(events: &[Value]) -> u64 {
    let counts = events.iter().map(|event| event["count"].as_u64().unwrap());
    counts.sum()
}

#[test]
fn the_readme_example() {
    for caller in Caller::BOTH {
        let lab = Lab::with_caller(caller);
        let (_web, wire) = (lab.web(), lab.wire());
        let script = "curl -sS https://ok.example.com; nc -v 198.51.100.3 443; egresswall denials";

        let output = lab.run("--allow ok.example.com", script).succeeds();

        output
            .stdout_has("hello from ok.example.com")
            .stdout_has("nc: 198.51.100.3:443 is not allowed")
            .stderr_has("Connection refused")
            .stderr_has("198.51.100.3:443 is not allowed");
        assert_eq!(wire.count_to(OTHER), 0);
        lab.wait_until_clean();
    }
}

#[test]
fn an_event_names_the_process_and_the_rule() {
    let lab = Lab::new();
    let _echo = lab.internet.echo(OK.both(443));
    let policy = lab.policy(
        r#"[network]
        allow = ["ok.example.com"]
        deny = [{ to = "198.51.100.3", hint = "Use the mirror." }]"#,
    );
    let sandbox = lab.sandbox(format!("{policy} --name night-loop"));

    sandbox.sh("nc -z 198.51.100.3 443");
    sandbox.resolve("ok.example.com");
    for _ in 0..3 {
        let hello = Hello::to("ok.example.com");
        sandbox.echo(OK.at(Family::V4, 443), hello).unwrap();
    }

    let denial = sandbox.event(json!({
        "v": 1, "sandbox": "night-loop", "verdict": "deny", "reason": "denied_by_rule",
        "protocol": "tcp", "ip": OTHER.v4(), "port": 443, "process": "nc", "count": 1,
        "hint": "Use the mirror.",
    }));
    assert!(denial["rule"].as_str().unwrap().ends_with("policy.toml:3"));
    assert!(denial["pid"].as_u64().unwrap() > 0);
    let first_use = json!({"verdict": "allow", "host": "ok.example.com", "port": 443});
    let first_use = sandbox.event(first_use);
    assert!(first_use["rule"].as_str().unwrap().ends_with("policy.toml:2"));
    assert_eq!(first_use["process"], "probe");
    let events = sandbox.events();
    let uses = events.iter().filter(|event| event["ip"] == json!(OK.v4()) && event["port"] == 443);
    assert_eq!(uses.count(), 1);
}

#[test]
fn a_denial_can_be_read_as_soon_as_the_program_has_exited() {
    let lab = Lab::new();
    let script = r#"for port in $(seq 1001 1100); do
        nc -z 198.51.100.3 $port
        grep -q "\"port\":$port" "$EGRESSWALL_EVENTS" || echo "$port was late"
    done"#;

    assert_eq!(lab.run("", script).succeeds().stdout, "");
}

#[test]
fn repeats_are_folded_and_all_counted() {
    let lab = Lab::new();
    let sandbox = lab.sandbox("--events events");

    for _ in 0..300 {
        let refusal = sandbox.connect(OTHER.at(Family::V6, 443)).err();
        assert_eq!(refusal, Some(Errno::REFUSED));
    }

    let (_, listed) = sandbox.sh("egresswall denials");
    assert!(listed.contains("(300 times)"), "{listed}");
    let (_, listed) = sandbox.sh("egresswall denials --json");
    assert_eq!(total(&parse_events(&listed)), 300);
    sandbox.finish().succeeded().stderr_has("300");
    let events = parse_events(&lab.read("events"));
    assert!(events.len() < 10, "{events:#?}");
    assert_eq!(total(&events), 300);
}

#[test]
fn a_flood_of_denials_is_enforced_and_counted_to_the_last() {
    let lab = Lab::new();
    let wire = lab.wire();

    let output = lab.run("--events events", "nc -z 198.51.100.3 1001-11000");

    let summary = output.fails().stderr;
    assert!(summary.lines().count() < 30, "{summary}");
    assert_eq!(wire.count_to(OTHER), 0);
    assert_eq!(total(&parse_events(&lab.read("events"))), 10_000);
}

#[test]
fn a_quiet_denial_is_logged_and_not_shown_to_the_command() {
    let lab = Lab::new();
    let policy = lab.policy(r#"network.deny = [{ to = "198.51.100.3", quiet = true }]"#);

    let script = "nc -z 198.51.100.3 443; egresswall denials --json";
    let output = lab.run(format!("{policy} --events events"), script);

    assert_eq!(output.succeeds().stdout, "");
    let events = parse_events(&lab.read("events"));
    assert_eq!((events.len(), &events[0]["quiet"]), (1, &json!(true)));
}

#[test]
fn the_caller_can_list_and_follow_denials_from_outside() {
    let lab = Lab::with_caller(Caller::User);
    let (first, second) = (lab.sandbox("--name first"), lab.sandbox("--name second"));
    first.resolve("first.example.net");
    second.resolve("second.example.net");

    let all = lab.egresswall("denials").succeeds();
    all.stdout_has("first.example.net").stdout_has("second.example.net");
    let one = lab.egresswall("denials --sandbox first").succeeds().stdout;
    assert!(one.contains("first.example.net") && !one.contains("second.example.net"));

    let follow = lab.egresswall("denials --sandbox second --json --follow");
    let mut follow = follow.spawn();
    assert!(follow.read_line().contains("second.example.net"));
    second.resolve("later.example.net");
    while !follow.read_line().contains("later.example.net") {}
}

#[test]
fn a_process_name_cannot_write_to_the_terminal() {
    let lab = Lab::new();
    let script = r#"name=$(printf './\033[2J\nx'); cp "$(command -v nc)" "$name"
        "$name" -z 198.51.100.3 443; egresswall denials"#;

    let output = lab.run("", script).succeeds().stdout_has("198.51.100.3");

    assert!(!output.stdout.contains('\x1b') && !output.stderr.contains('\x1b'));
}

#[test]
fn the_summary_at_exit_says_each_thing_once() {
    let lab = Lab::new();
    let _web = lab.web();

    let run = lab.run("--mode audit", "curl -4 -sS https://ok.example.com").succeeds();

    assert_eq!(run.stderr.matches("ok.example.com is not in").count(), 1, "{run}");
    run.stderr_has("egresswall: 2 denials").stderr_has("(2 times)");
}

/// The address appears only in answers. Nothing is sent to it.
#[test]
fn what_is_learnt_of_a_private_name_lets_it_resolve() {
    let lab = Lab::new();
    lab.dns("host-record=db.example.com,10.1.2.3");
    let ask = "dig +short db.example.com";
    for (log, flags, to) in [
        ("audit.jsonl", "--mode audit", "db.example.com"),
        ("enforce.jsonl", "--allow db.example.com:5432", "db.example.com:5432"),
    ] {
        lab.run(format!("{flags} --events {log}"), ask).succeeds();
        let draft = lab.egresswall(format!("learn {log}")).succeeds();
        let draft = draft.stdout_has(&format!("{{ to = \"{to}\", private = true }}"));
        lab.run(lab.policy(&draft.stdout), ask).succeeds().stdout_has("10.1.2.3");
    }
}
