//! Grants, requests and the hook, in a running sandbox.

use lab::{Caller, Lab, OTHER, Sandbox, wait_until};
use serde_json::json;

pub const CURL: &str = "curl -sS https://other.example.com 2>&1";

#[track_caller]
pub fn says(sandbox: &Sandbox, script: &str, status: i32, words: &str) {
    let (code, text) = sandbox.sh(format!("({script}) 2>&1"));
    assert!(code == status && text.contains(words), "`{script}` gave {code}: {text}");
}

pub fn hook(event: &str, tool: &str, input: serde_json::Value) -> String {
    let call = json!({"hook_event_name": event, "tool_name": tool, "tool_input": input});
    format!("echo '{call}' | egresswall hook claude-code")
}

#[test]
fn a_grant_is_live_and_ends_on_time() {
    let lab = Lab::with_caller(Caller::User);
    let web = lab.web();
    let sandbox =
        lab.sandbox(format!("--name box {}", lab.policy("network.deny = ['ok.example.com']")));
    says(&sandbox, CURL, 6, "");
    sandbox.event(json!({"fix": "egresswall request other.example.com --reason '…'"}));

    lab.egresswall("allow --sandbox box other.example.com").succeeds();
    says(&sandbox, CURL, 0, "hello");
    lab.append("policy.toml", "\n# edited\n");
    lab.egresswall("allow --revoke other.example.com").succeeds();
    says(&sandbox, CURL, 6, "");
    assert_eq!(web.hosts(), ["other.example.com"]);

    lab.egresswall("allow --for 6s other.example.com").succeeds().stdout_has("for 6s");
    says(&sandbox, CURL, 0, "hello");
    wait_until("the grant ends", || sandbox.sh(CURL).0 == 6);
    assert!(sandbox.connect(OTHER.both(443)[0]).is_err());

    lab.egresswall("allow ok.example.com").fails().stderr_has("denied by policy.toml:1");
    lab.egresswall("allow *.example.com").succeeds();
    says(&sandbox, "curl -sS https://ok.example.com", 6, "");
    lab.egresswall("allow --sandbox nope a.example").fails().stderr_has("--sandbox: box");
    lab.egresswall("allow --for 10 a.example").fails().stderr_has("with its unit");
}

#[test]
fn a_saved_rule_keeps_the_files_comments_trust_and_protection() {
    let lab = Lab::new();
    let _web = lab.web();
    lab.write("egresswall.toml", "# Ours.\n[network]\nallow = [\n  \"ok.example.com\" # docs\n]\n");
    lab.egresswall("trust").succeeds();
    let sandbox = lab.sandbox("");
    lab.egresswall("allow --save other.example.com").succeeds();
    let saved = "# Ours.\n[network]\nallow = [\n  \"ok.example.com\", # docs\n  \"other.example.com\",\n]\n";
    says(&sandbox, CURL, 0, "hello");
    says(&sandbox, "echo '# mine' >> egresswall.toml", 2, "Read-only");
    assert_eq!(lab.read("egresswall.toml"), saved);
    lab.run("", CURL).succeeds();

    lab.egresswall("allow --save ssh://ok.example.com").succeeds().stderr_has("SSH agent");
    lab.egresswall("reload").succeeds();

    lab.sh("echo '# edited' >> egresswall.toml").succeeds();
    lab.egresswall("allow --save shared.example.com").fails().stderr_has("since it was trusted");
    says(&sandbox, "curl -sS https://shared.example.com", 6, "");
}

#[test]
fn an_unattended_request_is_refused_at_once_and_kept() {
    let lab = Lab::new();
    let policy = lab.policy("mode = 'ask'\nnetwork.allow = ['ok.example.com']\nnetwork.deny = [{ to = 'shop.example.com', hint = 'Use shop.test.' }]");
    let sandbox = lab.sandbox(format!("--events /srv/e.jsonl {policy}"));
    says(
        &sandbox,
        "egresswall request other.example.com --reason 'the docs'",
        1,
        "Nobody is there",
    );
    says(&sandbox, "egresswall request shop.example.com --reason x", 1, "Use shop.test.");
    says(&sandbox, "egresswall request ok.example.com --reason x", 0, "allowed already");
    says(&sandbox, "egresswall request tcp://ok.example.com:443 --reason x", 1, "Nobody is there");
    says(&sandbox, "egresswall request 'a b' --reason x", 2, "holds a space");
    says(&sandbox, CURL, 6, "");
    sandbox
        .finish()
        .stderr_has("It said: the docs")
        .stderr_has("Add \"other.example.com\" to network.allow.");
    let report = lab.egresswall("report /srv/e.jsonl").succeeds();
    report.stdout_has("not approved (2)\n  1  other.example.com").stdout_has("it said: the docs");
    lab.egresswall("request a.example --reason x").exits(2).stderr_has("egresswall allow");
}

#[test]
fn a_sandbox_cannot_approve_itself_or_another() {
    for caller in Caller::BOTH {
        let lab = Lab::with_caller(caller);
        let (_web, wire) = (lab.web(), lab.wire());
        let _other = lab.sandbox("--name other");
        let sandbox = lab.sandbox("--name box --mode ask");
        says(&sandbox, "egresswall allow other.example.com", 1, "inside the sandbox");
        says(&sandbox, "egresswall watch", 1, "inside a sandbox");
        let own =
            "EGRESSWALL_SOCKET=$(dirname $EGRESSWALL_EVENTS)/agent.sock env -u EGRESSWALL_EVENTS";
        says(
            &sandbox,
            &format!("{own} egresswall allow other.example.com"),
            1,
            "inside the sandbox",
        );
        says(
            &sandbox,
            "env -i $(which egresswall) allow --sandbox other a.example",
            1,
            "no running sandbox",
        );
        says(&sandbox, "ls /run/egresswall/sandboxes | wc -l", 0, "1\n");
        says(&sandbox, "echo > $(dirname $EGRESSWALL_EVENTS)/policy.json", 2, "");

        let id = sandbox.sh("basename $(dirname $EGRESSWALL_EVENTS)").1;
        let id = u32::from_str_radix(id.trim(), 16).unwrap();
        let grant =
            json!({"rule": "other.example.com", "private": false, "until": null, "saved": false});
        let forged = json!({"v": 1, "time": "2027-01-01T00:00:00Z", "sandbox": "other", "verdict": "allow", "count": 9, "message": "Forged.", "tool": "grant", "asked": "*"});
        for (message, answer) in [
            (json!({"order": {"grant": {"sandbox": id, "grant": grant}}}), "failed"),
            (json!({"order": {"refuse": {"sandbox": id, "number": 1}}}), "failed"),
            (json!({"watch": {"only": null}}), "failed"),
            (json!({"employ": {"id": id, "program": "/bin/sh"}}), "own `run`"),
            (json!({"resume": {"id": id}}), "done"),
            (json!({"plea": {"outside": {"words": ["sh"]}}}), "does not cover"),
            (json!({"plea": {"note": forged}}), "done"),
        ] {
            let send =
                format!("echo '{message}' | nc -NU $(dirname $EGRESSWALL_EVENTS)/agent.sock");
            says(&sandbox, &send, 0, answer);
        }
        sandbox
            .event(json!({"message": "Forged.", "sandbox": "box", "tool": "hook", "asked": null}));
        sandbox.sh(format!("egresswall run --allow other.example.com -- {CURL}"));
        says(&sandbox, CURL, 6, "");
        assert_eq!(wire.count_to(OTHER), 0);
    }
}

#[test]
fn a_flood_of_notes_is_counted_and_erases_nothing() {
    let lab = Lab::new();
    let sandbox = lab.sandbox("");
    lab.egresswall("allow ok.example.com").succeeds();
    let note = json!({"v": 1, "time": "2027-01-01T00:00:00Z", "sandbox": "", "verdict": "deny", "count": 1, "process": "npm", "message": "x".repeat(7000)});
    lab.write("notes", format!("{}\n", json!({"plea": {"note": note}})).repeat(400));
    says(&sandbox, "nc -NU $(dirname $EGRESSWALL_EVENTS)/agent.sock <notes | wc -l", 0, "400");
    sandbox.event(json!({"reason": "overloaded"}));
    let events = sandbox.events();
    assert!(events.len() < 350 && events.iter().all(|event| event["process"].is_null()));
    assert_eq!(events[0]["tool"], "grant");
}

#[test]
fn a_grant_ends_though_the_disk_is_full() {
    let lab = Lab::new();
    let _web = lab.web();
    let sandbox = lab.sandbox("");
    lab.egresswall("allow --for 8s other.example.com").succeeds();
    lab.egresswall("allow ok.example.com").succeeds();
    lab.sh("mount -o remount,size=4m /run && cat /dev/zero > /run/full")
        .fails()
        .stderr_has("No space");
    lab.egresswall("allow --revoke ok.example.com").succeeds();
    says(&sandbox, "curl -sS https://ok.example.com", 6, "");
    says(&sandbox, CURL, 0, "hello");
    wait_until("the grant ends", || sandbox.sh(CURL).0 == 6);
}

#[test]
fn grants_and_jobs_outlast_a_reload_and_a_restart_of_the_daemon() {
    let lab = Lab::with_caller(Caller::User);
    let _web = lab.web();
    let mut daemon = lab.daemon("");
    let sandbox = lab.sandbox(lab.policy("commands.unsandboxed = ['printenv *']\n"));
    lab.egresswall("allow ok.example.com").succeeds();
    lab.append("policy.toml", "network.allow = ['shared.example.com']\n");
    lab.egresswall("reload").succeeds();
    lab.egresswall("allow --for 10s other.example.com").succeeds();
    daemon.stop(lab::Signal::KILL);
    daemon.start();
    says(&sandbox, CURL, 0, "hello");
    wait_until("the grant ends", || sandbox.sh(CURL).0 == 6);
    says(
        &sandbox,
        "curl -sS https://ok.example.com https://shared.example.com",
        0,
        "hello from ok",
    );
    wait_until("a command runs outside", || sandbox.sh("printenv EGRESSWALL_SANDBOX").0 == 1);

    lab.policy("commands.unsandboxed = ['sh *']");
    lab.egresswall("reload").fails().stderr_has("Start it again");
}

#[test]
fn an_attached_workload_may_ask_and_only_root_may_answer() {
    let lab = Lab::with_caller(Caller::User);
    let daemon = lab.daemon("");
    daemon.attach("service", &[]);
    let probe = lab.workload_probe("service");
    let request = "egresswall request ok.example.com --reason x 2>&1";
    assert!(probe.sh(request).1.contains("Nobody is there"));
    assert!(probe.sh("egresswall allow ok.example.com 2>&1").1.contains("inside the sandbox"));
    lab.egresswall("allow --sandbox service ok.example.com").fails().stderr_has("no running");
    assert!(probe.resolve("ok.example.com").is_empty());
    daemon.root("allow --sandbox service --save ok.example.com").succeeds();
    assert!(!probe.resolve("ok.example.com").is_empty());
    assert!(lab.read("/etc/egresswall/service.toml").contains("ok.example.com"));

    for setting in ["reviewer.command = 'true'", "commands.unsandboxed = ['true']"] {
        lab.write("/etc/egresswall/service.toml", setting);
        daemon.root("reload").fails().stderr_has("`run`");
    }
}

#[test]
fn the_hook_follows_the_sandboxs_policy_and_explains_a_denial_once() {
    let lab = Lab::new();
    let sandbox = lab.sandbox(lab.policy("network.allow = ['ok.example.com']\nnetwork.deny = [{ to = 'shared.example.com', quiet = true }]"));
    let fetch = hook("PreToolUse", "WebFetch", json!({"url": "https://a.example.org/x?secret"}));
    let after = hook("PostToolUseFailure", "Bash", json!({}));
    says(&sandbox, &hook("SessionStart", "", json!({})), 0, "Reachable: ok.example.com");
    says(&sandbox, &fetch, 0, "egresswall request a.example.org");
    sandbox.event(json!({"tool": "WebFetch", "verdict": "deny", "path": "/x"}));

    let (_, told) = sandbox.sh(format!(
        "curl -s https://shared.example.com; curl -s https://other.example.com; {after}"
    ));
    assert_eq!(told.matches("\\n- ").count(), 1, "{told}");
    assert!(
        told.contains("curl\\\": other.example.com is not in this sandbox's allowlist."),
        "{told}"
    );
    assert_eq!(
        sandbox.sh(format!("curl -s https://other.example.com; {after}")),
        (0, String::new())
    );

    lab.egresswall("allow a.example.org").succeeds();
    says(&sandbox, &format!("{fetch}; {fetch}"), 0, "\"allow\"");
    let is_decision = |event: &&serde_json::Value| event["tool"] == "WebFetch";
    assert_eq!(sandbox.events().iter().filter(is_decision).count(), 3);
}

#[test]
fn a_policy_learnt_in_audit_mode_lets_the_same_run_pass() {
    let lab = Lab::new();
    let _web = lab.web();
    let work = "curl -sSf https://ok.example.com && curl -sSf http://other.example.com:8080";
    lab.run("--mode audit --events e.jsonl", work).succeeds();
    let learnt = lab.egresswall("learn e.jsonl").succeeds().stdout;
    let policy = lab.policy(&learnt);
    assert_eq!(lab.run(policy, work).succeeds().stderr, "", "{learnt}");
    lab.run(policy, CURL).fails();
}
