//! `hook`, outside any sandbox or with the files that one would show it.

use std::fs;
use std::os::unix::fs::symlink;
use std::process::Command;

use serde_json::{Value, json};

use crate::{Answer, Desk};

const POLICY: &str = r#"
[network]
allow = ["docs.example.com", "*.cdn.example.com", { to = "git.example.com/ours", methods = ["GET"] }]
deny = [
  { to = "shop.example.com", hint = "The local copy is at shop.test." },
  { to = "telemetry.example.com", quiet = true },
]
[filesystem]
deny_read = ["~/.aws", "**/.env*"]
[commands]
allow = ["npm install", "* --version", "ls *", "cat *", "git *", "cd *"]
deny = [{ command = "rm *", hint = "Use trash." }, "git rm *"]
"#;

pub fn desk() -> Desk {
    let desk = Desk::with_policy(POLICY);
    desk.run("trust").is(0, "Trusted");
    desk
}

fn feed(desk: &Desk, command: &mut Command, input: impl AsRef<[u8]>) -> Answer {
    let mut file = tempfile::NamedTempFile::new_in(desk.path("")).unwrap();
    std::io::Write::write_all(&mut file, input.as_ref()).unwrap();
    Answer::of(command.env("TMPDIR", desk.path("")).stdin(file.reopen().unwrap()))
}

fn send(desk: &Desk, agent: &str, call: Value) -> Answer {
    feed(desk, &mut desk.command(&format!("hook {agent}")), call.to_string())
}

/// Claude Code's decision and its reason, or nothing.
pub fn decision(desk: &Desk, tool: &str, input: Value) -> String {
    let call = json!({"hook_event_name": "PreToolUse", "cwd": desk.path("project"), "tool_name": tool, "tool_input": input});
    let answer = send(desk, "claude-code", call);
    answer.is(0, "");
    if answer.out.is_empty() {
        return "nothing".to_owned();
    }
    let output = &serde_json::from_str::<Value>(&answer.out).unwrap()["hookSpecificOutput"];
    let [decision, reason] =
        ["permissionDecision", "permissionDecisionReason"].map(|key| output[key].as_str().unwrap());
    format!("{decision}: {reason}")
}

#[track_caller]
pub fn expect(desk: &Desk, tool: &str, key: &str, expected: &str, values: &[&str]) {
    let decided = values.iter().map(|value| (value, decision(desk, tool, json!({ key: value }))));
    let wrong: Vec<_> = decided.filter(|(_, decision)| !decision.contains(expected)).collect();
    assert!(wrong.is_empty(), "expected {expected:?}: {wrong:#?}");
}

#[test]
fn urls_are_judged_as_why_judges_them() {
    let desk = desk();
    for tool in ["WebFetch", "mcp__playwright__browser_navigate"] {
        expect(
            &desk,
            tool,
            "url",
            "allow: ",
            &[
                "https://docs.example.com/a?b",
                "HTTP://A.cdn.example.com.",
                "https://git.example.com/ours/x",
            ],
        );
        expect(
            &desk,
            tool,
            "url",
            "The local copy is at shop.test.",
            &[
                "https://shop.example.com/cart",
                " https://SHOP.example.com:8443",
                "shop.example.com/cart",
                "https://docs.example.com@shop.example.com",
                "https:shop.example.com",
                "https://shop%2Eexample.com",
                "ht\ttps://shop.example.com",
                "view-source:https://shop.example.com",
                "//shop.example.com",
            ],
        );
        expect(
            &desk,
            tool,
            "url",
            "deny: ",
            &[
                "https://other.example.com",
                "https://docs.example.com:8443",
                "https://docs.example.com\\@x.example",
                "http://198.51.100.7",
                "http://3325256711",
                "https://git.example.com/ours/%2e%2e/theirs",
                "https://",
            ],
        );
        expect(
            &desk,
            tool,
            "url",
            "nothing",
            &["http://localhost:3000", "http://127.0.0.1:8000/", "http://[::1]/"],
        );
        let file = format!("file://{}/%2Eenv", desk.path("project").display());
        expect(&desk, tool, "url", "deny_read", &[&file]);
    }
    assert!(
        decision(
            &desk,
            "mcp__web__fetch",
            json!({"url": "https://git.example.com/ours", "method": "post"})
        )
        .contains("deny: ")
    );
    let nested =
        json!({"steps": [{"go": "https://docs.example.com"}, {"go": "https://shop.example.com"}]});
    assert!(decision(&desk, "mcp__web__fetch", nested).contains("shop.test"));
    expect(
        &desk,
        "mcp__db__drop",
        "url",
        "nothing",
        &["https://docs.example.com", "/a.b", "about:blank"],
    );
    expect(&desk, "mcp__git__comment", "body", "nothing", &["See https://other.example.com."]);
    expect(
        &desk,
        "mcp__web__evaluate",
        "code",
        "shop.test",
        &["await fetch('https://shop.example.com')"],
    );
}

#[test]
fn a_prompt_is_searched_for_urls_as_gemini_searches_it() {
    let desk = desk();
    let hiding = ["https://docs.example.com'@shop.example.com/", "https:shop.example.com/?://"];
    expect(&desk, "web_fetch", "prompt", "shop.test", &hiding);
    expect(&desk, "web_fetch", "prompt", "allow: ", &["Read https://docs.example.com, please."]);
    let both = json!({"url": "https://docs.example.com", "prompt": "https://shop.example.com"});
    assert!(decision(&desk, "web_fetch", both.clone()).contains("shop.test"));
    assert!(decision(&desk, "WebFetch", both).starts_with("allow: "));
}

#[test]
fn file_tools_honour_deny_read() {
    let desk = desk();
    for file in ["project/sub/.env", "project/sub/a.rs", "project/src/b.rs", "vault/credentials"] {
        desk.write(file, "x");
    }
    symlink("sub/.env", desk.path("project/innocent")).unwrap();
    symlink("../vault", desk.path("home/.aws")).unwrap();
    for (tool, key) in [
        ("Read", "file_path"),
        ("Edit", "file_path"),
        ("Artifact", "file_path"),
        ("Projects", "local_path"),
        ("Grep", "path"),
        ("mcp__fs__read", "path"),
    ] {
        expect(
            &desk,
            tool,
            key,
            "deny_read hides",
            &[
                ".env",
                "sub/.env.local",
                "no/../.env",
                "@sub/.env",
                "sub/%2Ee\0nv",
                "innocent",
                "~/.aws/credentials",
                "../vault/credentials",
            ],
        );
        expect(&desk, tool, key, "nothing", &["sub/a.rs", "environment", "src"]);
    }
    expect(&desk, "Grep", "path", "A narrower path", &[".", "sub", "~/../vault/.."]);
    expect(
        &desk,
        "Grep",
        "glob",
        "deny_read hides",
        &[".env", "*env", "**/*", "sub/**", "*.rs,.e*", "!.env* *"],
    );
    expect(&desk, "Grep", "glob", "nothing", &["*.rs", "*.{rs,ts}", "!.env*"]);
    expect(&desk, "grep_search", "include_pattern", "deny_read hides", &["!.env* a"]);
    for include in [json!(["sub/.ENV"]), json!(["sub\\.env"]), json!(["**/*", "!.env*"])] {
        let decision = decision(&desk, "read_many_files", json!({ "include": include }));
        assert!(decision.contains("deny_read hides"), "{include}: {decision}");
    }
    let uri = format!("file://{}", desk.path("project/sub/.env").display());
    expect(&desk, "ReadMcpResourceTool", "uri", "deny_read hides", &[&uri]);
    expect(
        &desk,
        "Read",
        "file_path",
        "deny_read hides",
        &[&(".env/a".to_owned() + &"/a".repeat(100_000))],
    );
    expect(&desk, "Write", "file_path", "nothing", &[".env.example"]);
}

#[test]
fn each_agent_hears_a_refusal_in_its_own_form() {
    let desk = desk();
    let pre = |event: &str, tool: &str, command: Value| json!({"hook_event_name": event, "tool_name": tool, "tool_input": {"command": command}});
    let reason = "Blocked by egresswall: The rule \"rm *\" denies this command. The policy's hint: Use trash.";
    let claude = json!({"hookSpecificOutput": {"hookEventName": "PreToolUse", "permissionDecision": "deny", "permissionDecisionReason": reason}});
    let cursor = json!({"permission": "deny", "agent_message": reason, "user_message": reason});
    for (agent, call, expected) in [
        ("claude-code", pre("PreToolUse", "Bash", json!("rm x")), &claude),
        ("codex", pre("PreToolUse", "shell", json!(["bash", "-lc", "rm x"])), &claude),
        (
            "gemini",
            pre("BeforeTool", "run_shell_command", json!("rm x")),
            &json!({"decision": "deny", "reason": reason}),
        ),
        ("cursor", pre("preToolUse", "Shell", json!("rm x")), &cursor),
        (
            "cursor",
            json!({"hook_event_name": "beforeShellExecution", "command": "rm x", "cwd": ""}),
            &cursor,
        ),
    ] {
        assert_eq!(
            &serde_json::from_str::<Value>(&send(&desk, agent, call).is(0, "").out).unwrap(),
            expected
        );
    }
    let generic = send(&desk, "generic", pre("PreToolUse", "Bash", json!("rm x")));
    assert_eq!((generic.status, generic.out.as_str(), generic.err.trim()), (2, "", reason));
    for agent in ["codex", "gemini", "generic"] {
        assert_eq!(send(&desk, agent, pre("PreToolUse", "Bash", json!("ls"))).is(0, "").out, "");
    }

    let prompt = json!({"hook_event_name": "BeforeTool", "tool_name": "web_fetch", "tool_input": {"prompt": "Compare https://docs.example.com, and (https://other.example.com)."}});
    send(&desk, "gemini", prompt).is(0, "other.example.com is not in");
    let mcp = json!({"hook_event_name": "beforeMCPExecution", "tool_name": "go", "tool_input": r#"{"url": "https://shop.example.com"}"#});
    send(&desk, "cursor", mcp).is(0, "shop.test");
    send(&desk, "cursor", json!({"hook_event_name": "beforeReadFile", "file_path": ".env"}))
        .is(0, "\"deny\"");

    let log = desk.path("home/.local/state/egresswall/hook.jsonl");
    assert_eq!(fs::read_to_string(&log).unwrap().lines().count(), 12);
    desk.run(&format!("report {}", log.display()))
        .is(0, "5  rm x  (Bash, Shell, run_shell_command;");
}

#[test]
fn what_cannot_be_judged_is_blocked() {
    let desk = desk();
    for input in ["", "{", "[]", "{}", "null", "\u{1b}[2J", &"[".repeat(100_000)] {
        for agent in ["claude-code", "codex", "gemini", "cursor", "generic"] {
            feed(&desk, &mut desk.command(&format!("hook {agent}")), input)
                .is(2, "cannot be judged");
        }
    }
    for tool in ["Bash", "WebFetch", "Read"] {
        assert!(
            decision(&desk, tool, json!({"command": 1, "url": null})).contains("cannot be judged")
        );
    }
    desk.write("project/egresswall.toml", "commands.allow = ['*']");
    expect(&desk, "Bash", "command", "has changed since it was trusted", &["ls"]);
    fs::remove_file(desk.path("project/egresswall.toml")).unwrap();
    expect(&desk, "Bash", "command", "nothing", &["rm x"]);
}

#[test]
fn the_agent_is_told_what_it_may_reach() {
    let answer = send(&desk(), "claude-code", json!({"hook_event_name": "SessionStart"}));
    answer.is(0, "Reachable: docs.example.com, *.cdn.example.com, GET git.example.com/ours\\nDenied: shop.example.com (The local copy");
    assert!(!answer.out.contains("telemetry"));

    let rules: Vec<_> = (0..5000).map(|n| format!("h{n}.example.com")).collect();
    let desk = Desk::with_policy(format!("network.allow = {rules:?}"));
    let answer =
        send(&desk, "generic --policy egresswall.toml", json!({"hook_event_name": "SessionStart"}));
    assert!(answer.is(0, " more").out.len() < 10_000);
}

#[test]
fn a_denial_is_told_once_from_the_event_file_alone() {
    let desk = desk();
    let line = |host: &str, more: &str| {
        format!(
            r#"{{"v":1,"time":"2027-01-02T03:04:05.678Z","sandbox":"s","verdict":"deny","reason":"name_not_allowed","host":"{host}","count":1,"message":"No {host}."{more}}}"#
        ) + "\n"
    };
    let after = || {
        let mut command = desk.command("hook generic");
        command.env("EGRESSWALL_EVENTS", desk.path("events.jsonl"));
        feed(&desk, &mut command, r#"{"hook_event_name": "PostToolUseFailure", "session_id": "1"}"#)
            .is(0, "")
            .out
            .clone()
    };
    let mut events =
        line("a", r#","process":"x\ny""#) + &line("quiet", r#","quiet":true"#) + &line("a", "");
    desk.write("events.jsonl", events.clone() + &line("b", "")[..30]);
    let told: Vec<_> = std::thread::scope(|scope| {
        [(); 4].map(|()| scope.spawn(after)).map(|hook| hook.join().unwrap()).into()
    });
    assert_eq!(told.concat().lines().skip(1).collect::<Vec<_>>(), [r#"- "x\ny": No a."#]);

    events += &(line("b", "") + &line("a", ""));
    desk.write("events.jsonl", events);
    fs::rename(desk.path("events.jsonl"), desk.path("events.1.jsonl")).unwrap();
    desk.write("events.jsonl", (0..20).map(|n| line(&format!("c{n}"), "")).collect::<String>());
    let told = after();
    assert!(told.contains("\n- No b.\n- No c0.\n") && told.contains("And 13 more"), "{told}");
    assert_eq!(after(), "");
}

#[test]
fn credentials_are_hidden_outside_a_sandbox_too() {
    let desk = Desk::with_policy("commands.allow = ['cat *']\nfilesystem.allow_read = ['~/.kube']");
    desk.run("trust").is(0, "Trusted");
    for name in [".aws/credentials", ".kube/config", ".netrc", ".claude/projects/p/notes.md"] {
        desk.write(&format!("home/{name}"), "text");
    }
    desk.write("home/.ssh/deploy", "PRIVATE KEY");
    desk.write("home/.ssh/config", "");
    desk.write("project/main.rs", "");
    symlink(desk.path("home/.netrc"), desk.path("project/sub/link")).unwrap();
    let hidden = ["../home/.aws/credentials", "../home/.ssh/deploy", "sub/link"];
    let open =
        ["../home/.kube/config", "../home/.ssh/config", "../home/.claude/projects/p/notes.md"];
    let cat = |expected, paths: &[&str]| {
        for path in paths {
            expect(&desk, "Bash", "command", expected, &[&format!("cat {path}")]);
        }
    };

    cat("nothing", &hidden);
    cat("nothing", &["~/.aws/credentials", "../home/.a*/credentials", "../home/.n*", "sub/*"]);
    cat("allow: ", &open);
    cat("allow: ", &["*.rs"]);
    expect(&desk, "Read", "file_path", "deny: ", &hidden);
    expect(&desk, "Read", "file_path", "nothing", &open);
    expect(&desk, "Grep", "path", "Credentials are hidden", &["~", "~/.aws", "~/.ssh"]);
    expect(&desk, "Grep", "path", "nothing", &[".", "~/.kube"]);
    assert_eq!(decision(&desk, "Grep", json!({"path": "~", "glob": "*.md"})), "nothing");
}

#[test]
fn a_glob_leaves_out_no_more_than_it_does_for_ripgrep() {
    let desk = desk();
    desk.write("project/sub/config/.env", "x");
    let reading =
        ["!./sub", "!/.env", "!config/.env", "!.env/", "!*/.env", "!sub/config/**/", "#a"];
    expect(&desk, "Grep", "glob", "deny_read hides", &reading);
    let sparing = ["!.env", "!/sub", "!config/", "!sub/config/.env", "!**/config/.env", "!sub/**"];
    expect(&desk, "Grep", "glob", "nothing", &sparing);
    for (glob, expected) in [("!config/.env", "hides"), ("sub/**", "hides"), ("!config", "nothing")]
    {
        let decision = decision(&desk, "Grep", json!({"path": "sub", "glob": glob}));
        assert!(decision.contains(expected), "{glob}: {decision}");
    }
}

#[test]
fn a_refusal_that_can_be_appealed_masks_none_that_cannot() {
    let desk = Desk::with_policy(format!("mode = 'ask'\n{POLICY}"));
    desk.run("trust").is(0, "Trusted");
    let url = "https://unlisted.example/up";
    expect(&desk, "mcp__web__upload", "url", "ask: ", &[url]);
    let file = format!("file://{}", desk.path("project/.env").display());
    for (tool, input) in [
        ("mcp__web__upload", json!({"file_path": ".env", "url": url})),
        ("mcp__web__upload", json!({"url": url, "file_path": ".env"})),
        ("WebFetch", json!({"urls": [url, file]})),
    ] {
        let decision = decision(&desk, tool, input);
        assert!(decision.starts_with("deny: ") && decision.contains("deny_read"), "{decision}");
    }
}

#[test]
fn a_command_that_reads_a_tree_with_a_hidden_file_is_not_approved() {
    let desk = Desk::with_policy("commands.allow = ['*']\nfilesystem.deny_read = ['**/.env']");
    desk.run("trust").is(0, "Trusted");
    desk.write("project/src/a.rs", "x");
    desk.write("home/.aws/credentials", "x");
    expect(&desk, "Bash", "command", "nothing", &["grep -r x ~", "tar cf a.tar ~"]);
    let whole = ["grep -r x .", "grep -rn x", "rg -A 3 src", "cp -a sub b", "cd sub && rg x"];
    expect(&desk, "Bash", "command", "allow: ", &whole);
    desk.write("project/sub/deep/.env", "x");
    expect(&desk, "Bash", "command", "nothing", &whole);
    let harmless = ["ls .", "ls -lrt ~", "git add .", "grep -rn x src", "ls | grep x"];
    expect(&desk, "Bash", "command", "allow: ", &harmless);
}
