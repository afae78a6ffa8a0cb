//! Credentials and denied files stay hidden, by every name and whatever happens to them outside.

use lab::{Errno, Lab};

use super::{Inside, for_both_callers, git_init, outside};

#[test]
fn a_secret_in_the_project_is_covered_when_it_is_replaced_or_appears() {
    let lab = Lab::new();
    lab.write(".env", "old");
    let inside = Inside::with(&lab, "deny_read = ['.env', 'later']");

    for (change, path) in [
        ("echo new > .env.tmp; mv .env.tmp .env", ".env"),
        ("rm .env; sleep 0.1; echo new > .env", ".env"),
        ("mv .env .env~; echo new > .env", ".env"),
        ("echo new > later", "later"),
    ] {
        outside(&lab, change);
        lab::wait_until(change, || inside.0.read(path) == Err(Errno(libc::EACCES)));
    }

    inside.finish().stderr_has("could have read or changed them: .env, later.");
}

#[test]
fn credentials_are_hidden_unless_the_policy_opens_them() {
    for_both_callers(|lab| {
        let stores = [
            ".aws/credentials",
            ".config/gcloud/adc.json",
            ".kube/config",
            ".git-credentials",
            ".ssh/id_rsa",
            ".local/share/gem/credentials",
            ".claude/backups/.claude.json.backup.1",
        ];
        let emptied = [".netrc", ".docker/config.json", ".config/gh/hosts.yml"];
        stores.iter().chain(&emptied).for_each(|name| lab.write(lab.home().join(name), "secret"));
        lab.write(
            lab.home().join(".ssh/work/deploy"),
            "-----BEGIN OPENSSH PRIVATE KEY-----\nsecret",
        );
        lab.write(
            lab.home().join(".npmrc"),
            "registry=https://npm.example.com\n//npm.example.com/:_authToken=secret\n",
        );
        outside(
            lab,
            "cd; for name in .ssh/id_rsa.pub .ssh/known_hosts .ssh/config .aws/config; do echo plain > $name; done",
        );

        let inside = Inside::with(lab, "");
        stores.iter().for_each(|name| inside.cannot([&format!("cat ~/{name}")]));
        inside.cannot(["cat ~/.ssh/work/deploy", "cat ~/.aws/config", "cat /etc/shadow"]);
        assert_eq!(inside.can("grep -rs secret ~ || :"), "");
        assert_eq!(
            inside.can("cd; cat .ssh/id_rsa.pub .ssh/known_hosts .ssh/config"),
            "plain\n".repeat(3)
        );
        assert_eq!(inside.can("cat ~/.npmrc"), "registry=https://npm.example.com\n");

        let inside = Inside::with(
            lab,
            "allow_read = ['~/.kube', '~/.aws/config', '~/.netrc', '~/.ssh']\ndeny_read = ['~/.ssh/id_*']",
        );
        inside.can("cat ~/.kube/config ~/.aws/config ~/.ssh/work/deploy; grep secret ~/.netrc");
        inside.cannot(["cat ~/.aws/credentials", "cat ~/.ssh/id_rsa"]);
    });
}

#[test]
fn a_registrys_settings_are_shown_without_its_login() {
    let lab = Lab::new();
    let files = [
        (".m2/settings.xml", "<url>plain</url>\n", "<password>hunter2</password>\n"),
        (".gradle/gradle.properties", "org.gradle.daemon=plain\n", "repoPassword=hunter2\n"),
        (".bundle/config", "BUNDLE_MIRROR__ALL: plain\n", "BUNDLE_GEMS__EXAMPLE: me:hunter2\n"),
        (".bunfig.toml", "registry = 'plain'\n", "token = 'hunter2'\n"),
    ];
    for (name, plain, secret) in files {
        lab.write(lab.home().join(name), [plain, secret].concat());
    }
    outside(&lab, "cd; mkdir dots; mv .m2/settings.xml dots; ln -s ../dots/settings.xml .m2");
    let read = format!("cd; cat dots/settings.xml {}", files.map(|(name, ..)| name).join(" "));

    for flags in ["", "--preset maven,rubygems,npm"] {
        let shown = lab.run(flags, &read).succeeds().stdout;
        assert!(
            shown.matches("plain").count() == 5 && !shown.contains("hunter2"),
            "{flags}: {shown}"
        );
    }
    let opened = lab.policy("presets = ['maven']\nfilesystem.allow_read = ['~/.m2/settings.xml']");
    lab.run(opened, "cat ~/.m2/settings.xml").succeeds().stdout_has("hunter2");
}

#[test]
fn an_agent_that_is_given_its_real_directory_stays_logged_in() {
    let lab = Lab::new();
    lab.write(lab.home().join(".claude/.credentials.json"), "login");
    lab.write(lab.home().join(".aws/credentials"), "secret");
    let run = |presets: &str, script: &str| {
        let policy = format!("presets = [{presets}]\nfilesystem.allow_write = ['~/.claude']");
        lab.run(lab.policy(policy), script)
    };

    run("'claude-code'", "cat ~/.claude/.credentials.json").succeeds().stdout_has("login");
    run("", "cat ~/.claude/.credentials.json").fails();
    run("'claude-code'", "ln -s ~/.aws ~/.claude/projects").succeeds();
    run("'claude-code'", "cat ~/.aws/credentials").fails();
}

#[test]
fn credentials_are_hidden_where_variables_move_them() {
    let lab = Lab::new();
    outside(&lab, "cd; mkdir -p docker claude gemini/.gemini
         echo secret | tee one two netrc docker/config.json claude/.claude.json gemini/.gemini/oauth_creds.json");
    let run = lab.run("", "grep -rs secret ~").env("KUBECONFIG", "/root/one:/root/two:/dev/null");
    let run = run.env("CLAUDE_CONFIG_DIR", "/root/claude").env("GEMINI_CLI_HOME", "/root/gemini");

    assert_eq!(
        run.env("DOCKER_CONFIG", "/root/docker").env("NETRC", "/root/netrc").fails().stdout,
        ""
    );
}

#[test]
fn a_secret_elsewhere_is_never_bare() {
    for_both_callers(|lab| {
        outside(
            lab,
            "cd; mkdir .claude notes; touch .git-credentials .claude/.credentials.json notes/pin",
        );
        let secrets = ".git-credentials .git-credentials.lock .claude/.credentials.json notes/pin .aws/credentials \
                       .config/gh/hosts.yml .ssh/deploy";
        // It reads without a pause, and once more after the last change.
        let reader = |log: &str| {
            format!(
                "(set +e; cd; touch project/{log}.on; while test $((n += 1)) -lt 5000000; do test -e project/done; last=$?
                  for name in {secrets}; do read text < $name && echo $name; done; test $last = 0 && break
                  done | sort -u > project/{log}; rm project/{log}.on) > /dev/null 2>&1 &"
            )
        };
        let inside = Inside::with(lab, "deny_read = ['~/notes/pin']");
        inside.can(&reader("inside"));
        let control = lab.probe();
        control.sh(reader("control"));
        lab::wait_until("both read", || lab.exists("inside.on") && lab.exists("control.on"));

        outside(
            lab,
            "cd; mkdir -p .aws .config/gh .ssh; echo 'PRIVATE KEY' | tee .aws/credentials .config/gh/hosts.yml .ssh/deploy
             for n in 1 2; do for name in .git-credentials .claude/.credentials.json notes/pin; do
               echo secret > $name.lock; mv $name.lock $name; done; done
             echo secret > .git-credentials.lock; touch last",
        );
        let last = lab.home().join("last");
        lab::wait_until("new files are shown", || inside.0.read(last.to_str().unwrap()).is_ok());
        lab.write("done", "");
        lab::wait_until("both end", || !lab.exists("inside.on") && !lab.exists("control.on"));

        assert_eq!(lab.read("control").lines().count(), secrets.split_whitespace().count());
        assert_eq!(lab.read("inside"), "");
        assert_eq!(inside.finish().stderr, "");
    });
}

#[test]
fn what_lies_beside_a_secret_follows_the_host() {
    let lab = Lab::new();
    outside(
        &lab,
        "cd; mkdir .aws .ssh docs; echo old | tee .gitconfig gone log .aws/key .ssh/known_hosts; ln -s gone link",
    );
    let inside = Inside::with(&lab, "");

    outside(&lab, "cd; echo new | tee -a log docs/note");
    assert_eq!(inside.can("cd; cat log docs/note link"), "old\nnew\nnew\nold\n");

    outside(
        &lab,
        "cd; rm gone; ln -sf log link; mv .aws moved; mkdir clone; echo new | tee clone/file draft .ssh/hosts
         echo 'PRIVATE KEY' > .ssh/deploy; mv .ssh/hosts .ssh/known_hosts; mv draft .gitconfig",
    );
    lab::wait_until("the changes are shown", || {
        inside.0.sh("cd; test ! -e gone && cat .gitconfig clone/file .ssh/known_hosts link")
            == (0, "new\nnew\nnew\nold\nnew\n".to_owned())
    });
    for secret in ["/root/moved/key", "/root/.ssh/deploy"] {
        assert_eq!(inside.0.read(secret), Err(Errno(libc::ENOENT)));
    }
    inside.cannot(["echo x >> ~/.gitconfig", "touch ~/clone/new", "touch ~/new", "chmod 777 ~"]);
}

#[test]
fn a_denial_leaves_the_mounts_and_the_repository_around_it_working() {
    let lab = Lab::new();
    git_init(&lab);
    outside(&lab, "mkdir -p part ~/vault/out; touch .env");
    let policy =
        "[filesystem]\ndeny_read = ['~/project/.env', '~/vault']\nallow_write = ['~/vault/out']";

    let inside = Inside::start(super::run_with(&lab, policy).dir("part"));

    inside.can("git commit -qm second --allow-empty");
    inside.cannot(["cat ../.env", "touch ~/vault/out/new"]);
}

#[test]
fn a_hard_link_to_a_secret_is_hidden_wherever_it_is() {
    let lab = Lab::new();
    outside(
        &lab,
        "mkdir -p /srv/disk /srv/again ~/backup/a/b; mount -t tmpfs disk /srv/disk; mkdir -p /srv/disk/keys /srv/disk/far/away
         echo secret | tee .env ~/.git-credentials /srv/disk/keys/key; mount --bind /srv/disk/far /srv/again
         ln .env ~/backup/a/b/env; ln ~/.git-credentials ~/backup/forge; ln /srv/disk/keys/key /srv/disk/far/away/key",
    );
    let links =
        ["~/backup/a/b/env", "~/backup/forge", "/srv/disk/far/away/key", "/srv/again/away/key"];
    let reads = links.map(|link| format!("grep secret {link}"));
    outside(&lab, &reads.join("; "));

    Inside::with(&lab, "deny_read = ['.env', '/srv/disk/keys']")
        .cannot(reads.each_ref().map(String::as_str));
}

#[test]
fn a_secret_that_is_renamed_stays_hidden() {
    let lab = Lab::new();
    lab.write(lab.home().join(".git-credentials"), "secret");
    let sandbox = lab.sandbox("");

    lab.sh("cd && mv .git-credentials old-logins && echo plain > notes").succeeds();

    lab::wait_until("the new file shows", || sandbox.sh("cat ~/notes").1 == "plain\n");
    assert!(!sandbox.sh("cat ~/old-logins").1.contains("secret"));
}

#[test]
fn an_agent_reads_its_own_key_and_git_finds_the_dotfiles() {
    let lab = Lab::new();
    lab.write(lab.home().join(".gemini/.env"), "KEY=secret");
    lab.sh("cd && git init -q && mkdir bin").succeeds();

    lab.run("--preset gemini", "cat ~/.gemini/.env").succeeds().stdout_has("secret");
    lab.run("", "! grep secret ~/.gemini/.env && git -C ~/bin status").succeeds();
}

#[test]
fn conversations_are_hidden_unless_that_agents_preset_is_in_use() {
    let lab = Lab::new();
    for name in [
        ".claude/projects/p/s.jsonl",
        ".claude/history.jsonl",
        ".claude/file-history/s/1",
        ".codex/sessions/2026/s.jsonl",
        ".codex/state_5.sqlite-wal",
        ".copilot/session-state/s/events.jsonl",
        ".copilot/session-store.db",
        ".gemini/tmp/p/chats/s.json",
    ] {
        lab.write(lab.home().join(name), "spoken");
    }
    let found = |policy: &str| {
        let search = "cd; grep -rsl spoken .claude .codex .copilot .gemini | sort";
        lab.run(lab.policy(policy), search).succeeds().stdout
    };

    assert_eq!(found(""), "");
    assert_eq!(found("presets = ['gemini']"), ".gemini/tmp/p/chats/s.json\n");
    assert_eq!(
        found("presets = ['codex']\nfilesystem.allow_write = ['~/.codex']"),
        ".codex/sessions/2026/s.jsonl\n.codex/state_5.sqlite-wal\n"
    );
    assert_eq!(found("filesystem.allow_read = ['~']").lines().count(), 8);
}

#[test]
fn a_new_match_of_a_glob_is_named_at_exit() {
    let lab = Lab::new();
    lab.write(".env", "old");
    let inside = Inside::with(&lab, "deny_read = ['**/.env*']");

    lab.write("api/.env.local", "new");

    inside.finish().stderr_has("could have read or changed them: api/.env.local.");
}
