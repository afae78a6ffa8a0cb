//! What `run` starts outside the sandbox: the reviewer, and unsandboxed commands.

use lab::{Caller, Lab, wait_until};
use serde_json::json;

use crate::approval::{CURL, hook, says};

fn program(lab: &Lab, name: &str, script: &str) {
    lab.write(lab.home().join("bin").join(name), format!("#!/bin/sh\n{script}\n"));
    lab.sh(format!("chmod +x ~/bin/{name}")).succeeds();
}

#[test]
fn a_reviewer_answers_outside_and_only_once() {
    let lab = Lab::with_caller(Caller::User);
    let web = lab.web();
    program(
        &lab,
        "review",
        r#"
        question=$(tee -a ~/asked)
        [ -z "$EGRESSWALL_SANDBOX$PYTHONPATH" ] || exit 9
        case $question in
            *other.example.com*|*example.net*|*'"make"'*) echo 'Allow. It is ours.' ;;
            *crash*) echo allow; exit 3 ;;
            *slow*) sleep 60; echo allow ;;
            *mumble*) echo allowed ;;
            *unsure*) echo ask ;;
            *) echo 'deny Unknown.' ;;
        esac"#,
    );
    let policy = lab.policy("mode = 'ask'\nnetwork.deny = ['shop.example.net']\ncommands.deny = ['rm *']\n[reviewer]\ncommand = '~/bin/review'\ntools = ['Bash']");
    let sandbox = lab.sandbox(policy);
    let request = |rule: &str| format!("egresswall request '{rule}' --reason 'for tests'");
    for _ in 0..2 {
        says(&sandbox, &request("other.example.com"), 0, "is open");
        says(&sandbox, &request("evil.example"), 1, "The reviewer denied it. Unknown.");
        says(&sandbox, &request("shop.example.net"), 1, "no approval overrides");
        says(&sandbox, &hook("PreToolUse", "Bash", json!({"command": "make"})), 0, "\"allow\"");
        says(
            &sandbox,
            &hook("PreToolUse", "Bash", json!({"command": "rm other.example.com"})),
            0,
            "denies this",
        );
    }
    let asked = lab::parse_events(&lab.read(lab.home().join("asked")));
    assert_eq!(asked.len(), 3, "{asked:?}");
    assert_eq!(
        [&asked[0]["kind"], &asked[0]["rule"], &asked[0]["reason"]],
        ["network", "other.example.com", "for tests"]
    );
    says(&sandbox, CURL, 0, "hello");

    for (rule, words) in [
        ("crash", "exit status: 3"),
        ("mumble", "does not start with"),
        ("unsure", "Nobody is there"),
    ] {
        says(&sandbox, &request(&format!("{rule}.example")), 1, words);
    }
    lab.write("hasty.toml", "[reviewer]\ncommand = '~/bin/review'\ntimeout = '1s'");
    says(&lab.sandbox("--policy hasty.toml"), &request("slow.example"), 1, "no answer in 1s");
    says(&sandbox, &hook("PreToolUse", "Bash", json!({"command": "crash"})), 0, "\"deny\"");
    says(
        &sandbox,
        &hook("PreToolUse", "WebFetch", json!({"url": "https://a.example.net"})),
        0,
        "\"allow\"",
    );
    says(&sandbox, &request("other.example.com@x.example"), 2, "");
    says(&sandbox, &request("ssh://other.example.com@x.example"), 1, "denied it");
    says(&sandbox, &request("x.example/example.net"), 1, "Nobody is there");
    says(&sandbox, &request("*.example.net"), 0, "is open");
    says(&sandbox, "egresswall denials >/dev/null; getent hosts shop.example.net", 2, "");
    sandbox.event(json!({"host": "shop.example.net", "reason": "denied_by_rule"}));
    assert_eq!(web.hosts(), ["other.example.com"]);
}

#[test]
fn a_lookup_waits_for_the_reviewer_in_ask_mode_only() {
    let lab = Lab::new();
    let web = lab.web();
    program(
        &lab,
        "review",
        "tee -a ~/asked | grep -q other.example.com && echo allow || echo deny",
    );
    let policy = lab.policy("reviewer.command = '~/bin/review'");
    lab.run(policy, CURL).exits(6);
    assert!(!lab.exists("/root/asked"));
    let both = format!("curl -s https://ok.example.com; curl -s https://ok.example.com; {CURL}");
    lab.run(format!("--mode ask {policy}"), both).succeeds().stderr_has("ok.example.com is not in");
    assert_eq!(web.hosts(), ["other.example.com"]);
    assert_eq!(lab.read("/root/asked").lines().count(), 2);
}

#[test]
fn a_reviewer_that_the_sandbox_could_edit_is_refused() {
    let lab = Lab::new();
    lab.sh("echo 'echo deny' > review; chmod +x review; ln -s $PWD/review ~/link").succeeds();
    lab.sh("echo \"#!$PWD/review\" > ~/script; chmod +x ~/script").succeeds();
    for command in ["./review", "sh review", "sh ./review", "sh ./later", "~/link", "~/script"] {
        let policy = lab.policy(format!("reviewer.command = '{command}'"));
        lab.run(policy, "true").exits(125).stderr_has("the sandbox could change");
    }

    program(&lab, "sound", "echo deny");
    lab.sh("ln -s $PWD/review ~/bin/linked; ln -s $PWD/later ~/bin/dangling").succeeds();
    let path = format!("{}/bin:{}:/usr/bin:/bin", lab.home().display(), lab::BIN);
    let run = |command: &str| {
        lab.run(lab.policy(format!("reviewer.command = '{command}'")), "true").env("PATH", &path)
    };
    for name in ["linked", "dangling", "-S A=1 linked -u", "/root/link"] {
        lab.write(lab.home().join("script"), format!("#!/usr/bin/env {name}\n"));
        run("~/script").exits(125).stderr_has("the sandbox could change");
    }
    run("env linked").exits(125).stderr_has("the sandbox could change");
    lab.write(lab.home().join("script"), "#!/usr/bin/env sound\n");
    run("~/script").succeeds();
    lab.run(lab.policy("reviewer.command = 'absent'"), "true")
        .exits(125)
        .stderr_has("no executable");
}

#[test]
fn an_unsandboxed_command_runs_outside_as_the_policy_chose_it() {
    let lab = Lab::with_caller(Caller::User);
    let web = lab.web();
    program(
        &lab,
        "deploy",
        &format!(
            r#"
        echo "$(id -un) in $PWD with [$2] [$EVIL$PYTHONPATH] [$KEPT] $(cat)"
        echo noise >&2
        [ "$2" = wait ] && echo $$ > waiting && exec sleep 100
        {CURL}; exit 42"#
        ),
    );
    let policy = lab.policy(
        "commands.unsandboxed = ['deploy now *', 'absent *']\ncommands.deny = ['deploy now prod']",
    );
    lab.egresswall("check policy.toml").succeeds().stderr_has("runs outside the sandbox");
    let run = |script: &str| {
        let path = format!(
            "{0}/sub:{1}/bin:{2}:/usr/bin:/bin",
            lab.project().display(),
            lab.home().display(),
            lab::BIN
        );
        let run = lab.run(format!("--events e.jsonl {policy}"), script);
        run.env("PATH", path).env("KEPT", "yes").env("PYTHONPATH", lab.project())
    };
    let plant = "mkdir sub; cd sub; for name in deploy id; do echo 'echo planted' > $name; chmod +x $name; done";
    let output = run(&format!("{plant}; echo in | EVIL=1 KEPT=no deploy now 'a b'")).exits(42);
    let expected = format!(
        "dev in {}/sub with [a b] [] [yes] in\nhello from other.example.com\n",
        lab.project().display()
    );
    assert_eq!((output.stdout, output.stderr.as_str()), (expected, "noise\n"));
    assert!(lab.read("e.jsonl").contains(r#""tool":"unsandboxed","command":"deploy now 'a b'""#));

    run("rm -r sub; deploy later; deploy now prod").exits(42).stdout_has("Could not resolve");
    run("cd /etc; deploy now").exits(126).stderr_has("not in the project");
    run("absent").exits(127);
    assert_eq!(web.hosts(), ["other.example.com"]);

    run("deploy now wait </dev/null & until [ -s waiting ]; do sleep 0.05; done").succeeds();
    let is_running =
        || lab.sh("grep -q '^State:.[RS]' /proc/$(cat waiting)/status").output().code == 0;
    wait_until("the command has ended with its sandbox", || !is_running());
}

#[test]
fn a_deny_rule_keeps_git_inside_whatever_its_options() {
    let lab = Lab::new();
    program(&lab, "git", r#"[ -n "$EGRESSWALL_SANDBOX" ] && echo inside || echo outside"#);
    let policy = lab.policy("commands.unsandboxed = ['git *']\ncommands.deny = ['git push *']");
    let path = format!("{}/bin:{}:/usr/bin:/bin", lab.home().display(), lab::BIN);
    let run = lab.run(policy, "git -C . fetch; git push; git -C . --no-pager push");
    assert_eq!(run.env("PATH", path).succeeds().stdout, "outside\ninside\ninside\n");
}

#[test]
fn no_variable_leads_outside_into_a_directory_with_a_space_in_its_name() {
    let lab = Lab::new();
    program(&lab, "show", "env | grep ^OURS_");
    lab.sh("mkdir ~/'My Work'").succeeds();
    let policy =
        lab.policy("commands.unsandboxed = ['show']\nfilesystem.allow_write = ['~/My Work']");
    let home = lab.home().display().to_string();
    let mut run =
        lab.run(policy, "show").env("PATH", format!("{home}/bin:{}:/usr/bin:/bin", lab::BIN));
    for (name, value) in [
        ("OURS_WHOLE", format!("{home}/My Work/.docker")),
        ("OURS_LIST", format!("/etc/a:{home}/My Work:/etc/b")),
        ("OURS_QUOTED", format!("ssh -F '{home}/My Work/config' -v")),
        ("OURS_ESCAPED", format!("-I{home}/My\\ Work -O2")),
        ("OURS_KEPT", format!("{home}/My Works")),
    ] {
        run = run.env(name, value);
    }
    assert_eq!(run.succeeds().stdout, format!("OURS_KEPT={home}/My Works\n"));
}
