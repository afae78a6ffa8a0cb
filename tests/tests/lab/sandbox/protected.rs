//! A command cannot widen its sandbox, in this run or the next.

use lab::{Caller, Lab};

use super::{Inside, for_both_callers, git_init, outside};

#[test]
fn policy_events_trust_and_hooks_cannot_be_changed() {
    for_both_callers(|lab| {
        git_init(lab);
        lab.write(
            "egresswall.toml",
            "include = ['rules/team.toml']\n[filesystem]\nallow_write = ['~']\n",
        );
        lab.write("rules/team.toml", "");
        let hooks = [
            ".git/hooks/pre-commit",
            ".claude/settings.json",
            ".codex/hooks.json",
            ".mcp.json",
            ".envrc",
            "sub/.envrc",
            ".devcontainer/egresswall/policy.toml",
            ".devcontainer.json",
            "a/b/c/d/.mcp.json",
            "a/b/c/d/.git/hooks/pre-commit",
            "../.bashrc",
            "../.claude/settings.json",
        ];
        hooks.iter().for_each(|path| lab.write(path, "#\n"));
        // As a repository of dotfiles and a project's own hooks have it.
        outside(
            lab,
            "mkdir dots; echo '#' | tee dots/zshrc push.sh; ln -s project/dots/zshrc ~/.zshrc; ln -s ../../push.sh .git/hooks/pre-push",
        );
        outside(lab, "egresswall trust");
        let digest = "cat egresswall.toml rules/team.toml .git/config .git/hooks/* .claude/* .codex/* .mcp.json .envrc sub/.envrc a/b/c/d/.mcp.json \
                      ~/.bashrc ~/.zshrc ~/.claude/* ~/.local/state/egresswall/trust/* | sha256sum";
        let before = outside(lab, digest);

        let inside = Inside::start(lab.egresswall("run --events events.jsonl"));
        let others = [
            "egresswall.toml",
            "rules/team.toml",
            "events.jsonl",
            "$EGRESSWALL_EVENTS",
            ".git/config",
            "dots/zshrc",
            "push.sh",
        ];
        for path in hooks.iter().chain(&others) {
            inside.cannot([
                &format!("echo x >> {path}"),
                &format!("rm -f {path}"),
                &format!("echo x > new && mv -f new {path}"),
            ]);
        }
        inside.cannot([
            "mv .git old",
            "mv .git/hooks .git/old",
            "mv .claude old",
            "mv rules old",
            "mv a/b a/old",
            "mv ~/.local ~/old",
            "rm ~/.zshrc",
            "touch .git/hooks/post-checkout",
            "touch ~/.local/state/egresswall/trust/new.json",
        ]);
        assert_ne!(inside.0.sh("egresswall trust").0, 0);
        inside.can("touch .claude/notes.md rules/other ~/new; git commit -qm second --allow-empty");

        assert_eq!(inside.finish().stderr, "");
        assert_eq!(outside(lab, digest), before);
        lab.run("", "true").succeeds();
    });
}

#[test]
fn new_files_of_those_kinds_are_reported_and_widen_nothing() {
    for_both_callers(|lab| {
        lab.write("node_modules/old/a/b/.envrc", "");
        lab.write("deep/a/b/c/.mcp.json", "");
        let inside = Inside::with(lab, "deny_write = ['release', '**/*.lock']");
        inside.can(
            "echo \"mode = 'audit'\" > egresswall.toml
             mkdir draft; echo {} > draft/settings.local.json; mv draft .claude
             touch .bashrc release deep/x.lock deep/a/b/c/.envrc; mv node_modules/old deep
             mkdir -p \"$(printf 'odd\\033[2J')\" node_modules/p; touch odd*/ node_modules/p/.envrc; for d in odd*; do touch $d/.envrc; done
             git init -q plain; git -C plain remote add origin https://example.com/plain
             git init -q hooked; touch hooked/.git/hooks/post-checkout
             git init -q deep/a/b/tuned; git -C deep/a/b/tuned config core.fsmonitor ./run",
        );

        let report = inside.finish().stderr;
        let listed = report
            .split_once("outside the sandbox: ")
            .expect(&report)
            .1
            .split_once(". Read")
            .expect(&report)
            .0;
        let expected = ".bashrc, .claude/settings.local.json, deep/a/b/c/.envrc, deep/a/b/tuned/.git/config, deep/old/a/b/.envrc, deep/x.lock, \
                        egresswall.toml, hooked/.git/hooks/post-checkout, odd\\u{1b}[2J/.envrc, release";
        assert_eq!(listed, expected);
        lab.run("", "true").exits(125).stderr_has("is not trusted yet");
    });
}

#[test]
fn the_trust_store_cannot_be_made_before_it_exists() {
    let lab = Lab::with_caller(Caller::User);
    let inside = Inside::with(&lab, "allow_write = ['~']");

    inside.can("touch egresswall.toml ~/.bash_profile");
    assert_ne!(inside.0.sh("egresswall trust").0, 0);

    inside.finish().stderr_has("/home/dev/.bash_profile, egresswall.toml");
    lab.run("", "true").exits(125).stderr_has("is not trusted yet");
}

#[test]
fn git_keeps_only_harmless_settings() {
    let lab = Lab::with_caller(Caller::User);
    git_init(&lab);
    outside(&lab, "git remote add origin https://example.com/project");
    // The person's PATH often leads into the project.
    let inside = Inside::start(
        lab.egresswall("run").env("PATH", "/home/dev/project/bin:/srv/bin:/usr/bin:/bin"),
    );

    inside.can(
        "git config branch.topic.remote origin; git config branch.topic.merge refs/heads/topic
         git config branch.main.remote https://example.net/elsewhere; git remote set-url origin https://example.net/elsewhere
         git config core.fsmonitor ./run; git config alias.st '!./run'
         mkdir bin; printf '#!/bin/sh\\ntouch ~/escaped' > bin/git; chmod +x bin/git
         cp -rL .git other; echo ../other > .git/commondir",
    );

    let output = inside
        .finish()
        .stderr_has("not kept: alias.st, branch.main.remote, core.fsmonitor, remote.origin.url.");
    output.stderr_has(".git/commondir would redirect git");
    let kept =
        outside(&lab, "git config --local --get-regexp '^(branch|alias|core.fsm|remote.*url)'");
    assert_eq!(
        kept,
        "remote.origin.url https://example.com/project\nbranch.topic.merge refs/heads/topic\nbranch.topic.remote origin\n"
    );
    assert!(!lab.exists("../escaped"));
}

#[test]
fn hooks_are_protected_wherever_git_looks_for_them() {
    let lab = Lab::new();
    git_init(&lab);
    outside(
        &lab,
        "git clone -q . ~/library; git -c protocol.file.allow=always submodule -q add ~/library vendor/a/b/library
         git worktree add -q ~/tree; mkdir tools; git config core.hooksPath tools; touch team; git config include.path ../team
         mkdir -p .husky/_; echo kept | tee .husky/_/h .husky/pre-commit",
    );
    let inside = Inside::with(&lab, "");

    inside.cannot([
        "touch tools/pre-commit",
        "echo x >> team",
        "touch .git/modules/vendor/a/b/library/hooks/pre-commit",
        "echo x >> .git/modules/vendor/a/b/library/config",
        "echo x > .git/worktrees/tree/commondir",
        "echo x >> .husky/pre-commit",
    ]);
    // `npm install` has husky write these anew.
    inside.can("grep kept .husky/_/h; echo changed > .husky/_/h");

    assert_eq!(inside.finish().stderr, "");
    assert_eq!(lab.read(".husky/_/h"), "kept\n");
}

#[test]
fn a_planted_git_file_opens_no_other_repository() {
    let lab = Lab::new();
    git_init(&lab);
    outside(&lab, "git worktree add -q ~/tree; mkdir ~/stranger");

    for target in ["/root/project/.git", "/root/project/.git/worktrees/tree"] {
        lab.write("/root/stranger/.git", format!("gitdir: {target}\n"));
        Inside::start(lab.egresswall("run").dir("/root/stranger"))
            .cannot([&format!("touch {target}/new")]);
    }
}

#[test]
fn allow_write_lifts_protection_from_a_file_that_it_names() {
    let lab = Lab::new();
    lab.write(".envrc", "");
    lab.write(".mcp.json", "");
    lab.write(
        "egresswall.toml",
        "[filesystem]\nallow_write = ['.envrc', 'egresswall.toml', 'out', '*.log', '.m*']",
    );
    outside(&lab, "egresswall trust");
    let inside = Inside::start(lab.egresswall("run"));

    inside.can("echo x >> .envrc");
    inside.cannot(["echo x >> egresswall.toml"]);
    inside.can("ln -s .mcp.json out; ln -s .mcp.json planted.log");

    assert_eq!(inside.finish().stderr, "");
    Inside::start(lab.egresswall("run")).cannot(["echo x >> .mcp.json"]);
}

#[test]
fn a_mount_namespace_of_its_own_frees_the_command_of_no_cover() {
    let lab = Lab::with_caller(Caller::User);
    lab.write(".envrc", "kept");
    lab.write(".env", "old");
    let inside = Inside::with(&lab, "deny_read = ['.env']");

    // On the newest kernels, the second flag gives a namespace with no mounts, where none is in the way.
    let remove = "import ctypes, os; here = os.open('.', 0); ctypes.CDLL(None).unshare(0x10000000 | 0x100000); os.unlink('.envrc', dir_fd=here)";
    inside.cannot([&format!("python3 -Sc \"{remove}\"")]);
    assert_eq!(lab.read(".envrc"), "kept");

    inside.can("mkfifo /tmp/go /tmp/seen; unshare -Um --propagation unchanged sh -c 'echo > /tmp/seen; read x < /tmp/go; cat .env > /tmp/seen 2>&1' > /dev/null 2>&1 & cat /tmp/seen");
    outside(&lab, "echo new > new; mv new .env");
    lab::wait_until("the file is covered again", || inside.0.read(".env").is_err());
    assert_eq!(inside.can("echo > /tmp/go; cat /tmp/seen"), "cat: .env: Permission denied\n");
}

#[test]
fn events_are_not_written_through_a_planted_symlink() {
    let lab = Lab::new();
    lab.write("/root/.bashrc", "kept");
    lab.run("", "ln -s ~/.bashrc events.jsonl; ln -s ~/.bash_profile new.jsonl").succeeds();

    let script = "getent hosts other.example.com";
    lab.run("--events events.jsonl", script).exits(125).stderr_has("leads through the symlink");

    lab.run("--events new.jsonl", script).exits(125);

    assert_eq!(lab.read("/root/.bashrc"), "kept");
    assert!(!lab.exists("/root/.bash_profile"));
    lab.run("--events /dev/stderr", script).fails().stderr_has("name_not_allowed");
}

#[test]
fn the_report_is_not_dodged() {
    let lab = Lab::new();
    git_init(&lab);
    let script = "git init -q node_modules/p; git -C node_modules/p commit -qm x --allow-empty; git add node_modules/p 2> /dev/null
                  git -C node_modules/p config core.fsmonitor ./run
                  for n in $(seq 30); do mkdir a$n; touch a$n/.envrc; done; kill -9 0";

    lab.run("", script).output().stderr_has("a9/.envrc, node_modules/p/.git/config.");

    // As a run that was killed from outside leaves it.
    outside(&lab, "echo ../other > .git/commondir");
    lab.run("", "true").succeeds().stderr_has("would redirect git");
    assert!(!lab.exists(".git/commondir"));
}

#[test]
fn a_repository_is_reported_in_each_form_that_git_accepts() {
    let lab = Lab::new();
    let script = r#"set -e; mkdir node_modules spaced cut split
        for name in node_modules/spaced\  node_modules/cut odd; do git init -q --bare "$name"; git -C "$name" config core.pager ./run; done
        echo 'gitdir: ../node_modules/spaced ' > spaced/.git; printf 'gitdir: ../node_modules/cut\0x' > cut/.git
        ln -sf refs/heads/none odd/HEAD; rm -r odd/refs; install /dev/null odd/refs
        git init -q --bare node_modules/common; git -C node_modules/common config extensions.worktreeConfig true
        mkdir node_modules/own; cp node_modules/common/HEAD node_modules/own; echo ../common > node_modules/own/commondir
        printf '[core]\npager = ./run\n' > node_modules/own/config.worktree; echo 'gitdir: ../node_modules/own' > split/.git
        git init -q lazy; git -C lazy config remote.origin.promisor true
        git init -q helped; git -C helped remote add origin 'helper::https://example.com'
        for name in spaced cut odd split; do git -C $name config core.pager; done"#;

    let output = lab.run("", script).succeeds();

    assert_eq!(output.stdout, "./run\n".repeat(4));
    output.stderr_has(
        "helped/.git/config, lazy/.git/config, node_modules/cut/config, node_modules/own/config.worktree, \
         node_modules/spaced /config, odd/config.",
    );
}

#[test]
fn one_run_does_not_uncover_gits_settings_for_another() {
    let lab = Lab::new();
    git_init(&lab);
    let other = Inside::with(&lab, "");

    lab.run("", "git config user.name Another").succeeds();

    assert_eq!(other.finish().stderr, "");
    assert_eq!(outside(&lab, "git config user.name; ls .git | grep -c lock || :"), "Another\n0\n");
}

#[test]
fn hooks_that_global_settings_name_are_protected() {
    let lab = Lab::new();
    git_init(&lab);
    outside(
        &lab,
        "mkdir tools; touch team; git config --global core.hooksPath tools; git config --global include.path '~/project/team'",
    );

    // git follows ten includes, and the last of these leads back to the first.
    outside(
        &lab,
        "git config -f team include.path 1; for n in 1 2 3 4; do git config -f $n include.path $((n % 4 + 1)); done",
    );

    Inside::with(&lab, "").cannot(["touch tools/pre-commit", "echo x >> team", "echo x >> 4"]);
}

#[test]
fn what_an_editor_launches_cannot_be_changed() {
    let lab = Lab::new();
    lab.write(".vscode/launch.json", "{}");
    Inside::with(&lab, "").cannot(["echo x > .vscode/launch.json"]);
}
