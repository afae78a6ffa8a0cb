//! Holds the reading of shell scripts against Bash itself, on seeded jumbles of syntax.

use std::process::{Command, Stdio};

use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};

use super::commands::judge;
use super::files::Hidden;
use super::shell;
use crate::policy::Policy;

/// In each, `@` stands for more script.
const FORMS: &[&str] = &[
    "@; @",
    "@ && @",
    "@ | @",
    "@\n@",
    "(@)",
    "{ @; }",
    "ok $(@)",
    "ok `@`",
    "ok `@` `@`",
    "x='y'\\ ok @",
    "ok ]\n@",
    "ok \"$(@)\"",
    "ok '@'",
    "ok \"@\"",
    "ok <(@)",
    "ok # @",
    "ok <<E\n@\nE\n",
    "ok <<'E'\n@\nE\n@",
    "ok <<-E\n\t$(@)\n\tE\n",
    "ok <<E; @\nx\nE\n",
    "ok <<<$(@)",
    "ok ${x:-$(@)}",
    "ok \"${x:-'$(@)'}\"",
    "ok $((1+$(@)))",
    "x=$(@)",
    "x=1 @",
    "if @; then @; fi",
    "case x in x) @;; esac",
    "for x in 1; do @; done",
    "[[ $(@) ]]",
    "[ x ] && @",
    "! @",
    "time @",
    "2>&1 @",
    "ok \\\n@",
];
const NOISE: &[&str] = &[
    " ", "\n", "\t", "\r", "\\", "\\\n", "'", "\"", "`", "$", "#", ";", "&", "|", "(", ")", "{",
    "}", "[", "]", "=", "!", "<", "E", "$'", "$x", "\u{a0}", "-", "1",
];

fn scripts() -> impl Strategy<Value = String> {
    let leaf = prop::sample::select(&["zap", "zap x", "ok", "ok x"][..]).prop_map(String::from);
    let whole = leaf.prop_recursive(3, 8, 2, |inner| {
        (prop::sample::select(FORMS), inner.clone(), inner).prop_map(|(form, first, second)| {
            form.replacen('@', &first, 1).replacen('@', &second, 1)
        })
    });
    let noise =
        prop::collection::vec((any::<prop::sample::Index>(), prop::sample::select(NOISE)), 0..4);
    (whole, noise).prop_map(|(mut script, noise)| {
        for (index, text) in noise {
            script.insert_str(script.floor_char_boundary(index.index(script.len() + 1)), text);
        }
        script
    })
}

/// Whether Bash runs `zap`, with only that and `ok` to be found.
fn bash_zaps(script: &str) -> bool {
    let place = tempfile::tempdir().unwrap();
    let functions = "ok() { :; }; zap() { echo zapped >&9; }; exec 9>&1 >/dev/null; eval \"$0\"";
    let mut bash = Command::new("/bin/bash");
    bash.args(["--norc", "-c", functions, script]).env_clear().env("PATH", place.path());
    !bash.current_dir(&place).stdin(Stdio::null()).output().unwrap().stdout.is_empty()
}

proptest! {
    #![proptest_config(Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

    #[test]
    fn bare_words_are_read_as_the_grammar_reads_them(text in "(([a1./]{1,3}|-a|--a=b|in|2>&1|&&|[|]) {1,2}){1,6}") {
        if let Some(script) = shell::of_bare_words(&text) {
            prop_assert_eq!(script, shell::by_grammar(&text).unwrap());
        }
    }

    #[test]
    fn a_script_that_passes_runs_no_denied_command(scripts in prop::collection::vec(scripts(), 1..20)) {
        let hidden = Hidden::new(&[], "/".as_ref());
        for rules in ["deny = ['zap *']", "allow = ['ok *']"] {
            let rules = Policy::from_text(&format!("commands.{rules}")).unwrap().commands;
            for script in &scripts {
                let passes = match judge(script, &rules, &hidden) {
                    Ok(Some(event)) => !event.is_denial(),
                    Ok(None) => rules.allow.is_empty(),
                    Err(_) => false,
                };
                prop_assert!(!(passes && script.contains('z') && bash_zaps(script)), "{script:?}");
            }
        }
    }
}

#[test]
fn a_redirection_takes_no_option_away() {
    for (script, words) in [
        ("kill -9>/dev/null 1", "kill -9 1"),
        ("git push -f<<E\nE", "git push -f"),
        ("git checkout - 2>&1", "git checkout -"),
        ("a >x - 2>y; b - - 2>x", "a -; b - -"),
        ("a \\\n  - 2>x -x2>y", "a - -x2"),
        ("python3 - <<'E'\n- a\nE", "python3 -"),
        ("cat - <<E\n- a $b\n  - c\nE", "cat -"),
        ("cat <<-E\n\t- $(a - 2>x)\n\tE", "cat; a -"),
        ("- x=1 b", "- x=1 b"),
        ("a \"-$b-\" ${c:--} $((-1)) $- 2>x", "a -?- ? ? ?"),
    ] {
        let commands = shell::parse(script).expect(script).commands;
        let found = Vec::from_iter(commands.iter().map(|command| command.join(" "))).join("; ");
        assert_eq!(found.replace(shell::UNKNOWN, "?"), words, "{script}");
    }
}
