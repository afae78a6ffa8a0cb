//! The private copies that presets keep of an agent's state and of package caches.

use lab::{Caller, Lab};

use super::{Inside, for_both_callers, outside};

fn claude(lab: &Lab) -> Inside {
    Inside::start(lab.egresswall("run --preset claude-code"))
}

#[test]
fn an_agent_stays_logged_in_and_plants_nothing_outside() {
    for_both_callers(|lab| {
        outside(
            lab,
            "cd; mkdir -p .claude/projects/p; echo login > .claude/.credentials.json; echo account > .claude.json
             echo settings > .claude/settings.json; echo one | tee .claude/history.jsonl .claude/projects/p/s.jsonl",
        );
        let digest = "cd; find .claude .claude.json -type f | sort | xargs sha256sum";
        let before = outside(lab, digest);

        let inside = claude(lab);
        let seen = inside.can(
            "cd ~/.claude; cat .credentials.json ../.claude.json settings.json projects/p/s.jsonl",
        );
        assert_eq!(seen, "login\naccount\nsettings\none\n");
        inside.can("cd ~/.claude; echo refreshed > new; mv new .credentials.json; echo two >> history.jsonl; echo server > ../.claude.json");
        inside.cannot([
            "echo x > ~/.claude/settings.json",
            "mv ~/.claude/settings.json ~/.claude/old",
        ]);
        inside.can("echo hooks > ~/.claude/settings.local.json");
        inside.finish().stderr_has("settings.local.json, which no later run will use");
        assert_eq!(outside(lab, digest), before);

        outside(
            lab,
            "cd ~/.claude; echo outside | tee -a history.jsonl projects/p/s.jsonl; touch -d tomorrow history.jsonl",
        );
        let seen = claude(lab).can("cd ~/.claude; test ! -e settings.local.json; cat .credentials.json ../.claude.json history.jsonl projects/p/s.jsonl");
        assert_eq!(seen, "refreshed\nserver\none\ntwo\none\noutside\n");

        // With no preset, neither login is in sight.
        assert_eq!(Inside::with(lab, "").can("grep -rsE 'login|refreshed' ~ || :"), "");

        outside(lab, "echo again > ~/.claude/.credentials.json");
        assert_eq!(claude(lab).can("cat ~/.claude/.credentials.json"), "again\n");
    });
}

#[test]
fn seeding_follows_no_planted_symlink() {
    let lab = Lab::with_caller(Caller::User);
    outside(&lab, "cd; mkdir target; echo kept > .bashrc");
    let inside = claude(&lab);
    inside.can("cd ~/.claude; ln -s ~/.bashrc .credentials.json; ln -s ~/target projects; ln -s ~/.bashrc settings.json");
    outside(
        &lab,
        "cd ~/.claude; mkdir projects; echo new | tee .credentials.json projects/file settings.json; touch -d tomorrow .credentials.json",
    );

    assert_eq!(claude(&lab).can("cd ~/.claude; cat .credentials.json settings.json"), "new\nnew\n");

    assert_eq!(outside(&lab, "cat ~/.bashrc; ls ~/target"), "kept\n");
}

#[test]
fn a_private_file_stays_private_when_the_real_one_is_replaced() {
    let lab = Lab::new();
    lab.write("/root/.claude.json", "first");
    let inside = claude(&lab);

    outside(&lab, "cd; echo second > new; mv new .claude.json");

    lab::wait_until("the copy is back", || {
        inside.0.read("/root/.claude.json") == Ok("first".to_owned())
    });
    inside.can("echo third > ~/.claude.json");
    assert_eq!(lab.read("/root/.claude.json"), "second\n");
}

#[test]
fn every_preset_starts_in_an_empty_home() {
    let lab = Lab::with_caller(Caller::User);
    let listing = lab.egresswall("presets").succeeds().stdout;
    let names: Vec<_> = listing.lines().filter_map(|line| line.split_whitespace().next()).collect();
    assert!(names.contains(&"npm") && names.contains(&"codex"), "{listing}");
    let flags: String = names.iter().map(|name| format!(" --preset {name}")).collect();
    let places =
        "~/.npm ~/.cargo ~/.cache/pip ~/go/pkg ~/.m2 ~/.codex ~/.gemini ~/.copilot ~/.bundle";

    let output = lab.run(&flags, format!("for place in {places}; do touch $place/planted || exit; done; echo $DISABLE_AUTOUPDATER"));

    assert_eq!(output.succeeds().stdout, "1\n");
    assert_eq!(outside(&lab, &format!("find {places} -type f")), "");
    lab.run(&flags, format!("for place in {places}; do ls $place/planted || exit; done"))
        .succeeds();
}

#[test]
fn a_variable_moves_the_copy_and_allow_write_opens_the_real_one() {
    let lab = Lab::with_caller(Caller::User);
    outside(
        &lab,
        "mkdir -p ~/rust/bin ~/.npm; echo token > ~/rust/credentials.toml; touch ~/rust/bin/tool",
    );
    let run =
        super::run_with(&lab, "presets = ['cargo', 'npm']\n[filesystem]\nallow_write = ['~/.npm']");
    let inside = Inside::start(run.env("CARGO_HOME", "/home/dev/rust"));

    assert_eq!(
        inside.can("touch ~/rust/cache ~/.npm/cache; cd ~/rust; find . -type f | sort"),
        "./bin/tool\n./cache\n"
    );
    inside.cannot(["touch ~/rust/bin/cargo"]);

    assert!(lab.exists("../.npm/cache") && !lab.exists("../rust/cache"));
}

#[test]
fn a_project_plants_nothing_for_another() {
    let lab = Lab::new();
    outside(&lab, "mkdir ~/second");
    let flags = "--preset cargo --preset claude-code";
    lab.run(flags, "echo planted | tee ~/.cargo/source ~/.claude.json; echo login > ~/.claude/.credentials.json").succeeds();

    let output = lab
        .run(flags, "cat ~/.cargo/source ~/.claude.json ~/.claude/.credentials.json")
        .dir("../second")
        .fails();

    assert_eq!(output.stdout, "{}\nlogin\n");
}

#[test]
fn no_other_place_of_an_agents_servers_is_shared_between_projects() {
    let lab = Lab::new();
    outside(&lab, "mkdir ~/second");
    let run =
        |script| lab.run("--preset claude-code", script).env("CLAUDE_CONFIG_DIR", "/root/moved");
    run("cd ~/moved; echo planted | tee .claude.json .config.json").succeeds();

    assert_eq!(
        run("cd ~/moved; cat .claude.json .config.json").dir("../second").fails().stdout,
        "{}\n"
    );
    assert_eq!(run("cat ~/moved/.claude.json").succeeds().stdout, "planted\n");
}

#[test]
fn deny_read_holds_behind_a_link_in_an_agents_settings() {
    let lab = Lab::new();
    outside(
        &lab,
        "cd; mkdir -p .claude dots/skills/a vault; touch dots/skills/a/.env dots/skills/open vault/x; ln -s ~/dots/skills .claude; ln -s ~/vault .claude/projects",
    );
    let policy =
        "presets = ['claude-code']\n[filesystem]\ndeny_read = ['~/dots/**/.env', '~/vault']";
    let inside = Inside::start(super::run_with(&lab, policy));

    inside.can("cat ~/.claude/skills/open");
    inside.cannot(["cat ~/.claude/skills/a/.env", "cat ~/.claude/projects/x"]);
}

#[test]
fn a_note_that_was_changed_on_both_sides_is_kept() {
    let lab = Lab::new();
    let write = |text: &str, names: &str| {
        format!("mkdir -p ~/.claude/projects; cd ~/.claude; echo {text} | tee {names}")
    };
    let all = ".credentials.json projects/both.md projects/outside.md";
    outside(&lab, &format!("{}; touch -d yesterday {all}", write("first", all)));
    let run = |script: &str| lab.run("--preset claude-code", script).succeeds();
    run(&write("inside", ".credentials.json projects/both.md"));
    outside(&lab, &format!("{}; touch -d tomorrow {all}", write("outside", all)));

    let output = run("cd ~/.claude; cat .credentials.json* projects/*");

    assert_eq!(output.stdout, "outside\noutside\ninside\noutside\n");
    let (_, kept) = output.stderr.split_once("kept as ").unwrap();
    assert_eq!(lab.read(kept.trim_end().trim_end_matches('.')), "inside\n");
    assert_eq!(run("true").stderr, "");
}

#[test]
fn a_project_approves_nothing_for_another() {
    let lab = Lab::new();
    let files =
        "~/.gemini/trustedFolders.json ~/.copilot/permissions-config.json ~/.copilot/config.json";
    outside(&lab, &format!("mkdir ~/second ~/.gemini ~/.copilot; echo real | tee {files}"));
    let run = |script: String| lab.run("--preset gemini,copilot", script);

    run(format!("for file in {files}; do echo wide > $file.new; mv $file.new $file || exit; done"))
        .succeeds();

    assert_eq!(run(format!("cat {files}")).dir("../second").succeeds().stdout, "real\n".repeat(3));
    assert_eq!(run(format!("cat {files}")).succeeds().stdout, "wide\n".repeat(3));
}

#[test]
fn projects_share_an_agents_conversations_and_no_more() {
    let lab = Lab::new();
    outside(&lab, "mkdir -p ~/second ~/.gemini/tmp; echo real > ~/.gemini/tmp/old");
    let run = |script| lab.run("--preset gemini", script);
    run("cd ~/.gemini/tmp; echo inside > new; echo planted > bin/rg").succeeds();
    // All of it was shared up to 0.3.0.
    outside(
        &lab,
        "cd ~/.local/state/egresswall/state/shared-*/gemini/*; echo wide > trustedFolders.json",
    );

    let seen =
        run("cd ~/.gemini; cat tmp/old tmp/new tmp/bin/rg trustedFolders.json").dir("../second");

    assert_eq!(seen.fails().stdout, "real\ninside\n");
    assert_eq!(outside(&lab, "find ~/.local/state/egresswall -name old | wc -l"), "1\n");
}

#[test]
fn a_conversation_that_was_deleted_inside_stays_deleted() {
    let lab = Lab::new();
    outside(
        &lab,
        "mkdir -p ~/.claude/projects/p ~/away; touch ~/.claude/projects/p/old ~/away/moved",
    );
    let run = |script| lab.run("--preset claude-code", script).succeeds().stdout;
    run("rm ~/.claude/projects/p/old");

    outside(&lab, "cd ~/.claude/projects; touch p/new; mv ~/away q");

    let list = || run("cd ~/.claude; find projects history.jsonl -type f 2> /dev/null | sort");
    assert_eq!(list(), "projects/p/new\nprojects/q/moved\n");

    // Old files that were never copied arrive, also in a directory that the copy has.
    run("mkdir ~/.claude/projects/r");
    outside(&lab, "cd ~/.claude; mv projects/q projects/r; touch history.jsonl");
    run("cd ~/.claude; rm -r history.jsonl projects/q");
    assert_eq!(list(), "projects/p/new\nprojects/r/moved\n");

    outside(&lab, "echo more >> ~/.claude/projects/p/old");
    assert_eq!(list(), "projects/p/new\nprojects/p/old\nprojects/r/moved\n");
}
