use std::path::Path;

use super::{name, policy};
use crate::policy::filesystem::VARIABLES;
use crate::policy::{Extent, Policy, Preset, Sources};

#[test]
fn every_file_is_built_in() {
    let directory = Path::new(env!("CARGO_MANIFEST_DIR")).join("../policies");
    let mut files: Vec<_> = (directory.read_dir().unwrap())
        .map(|entry| entry.unwrap().path().file_stem().unwrap().to_owned())
        .collect();
    files.sort();
    let built_in: Vec<_> = Preset::ALL.iter().map(|preset| preset.name).collect();
    assert_eq!(files, built_in);
}

#[test]
fn each_host_has_a_reason() {
    for preset in Preset::ALL {
        assert!(preset.description().is_some(), "{}", preset.name);
        let network = policy(&format!("presets = ['{}']", preset.name)).network;
        assert!(network.rule_count() > 0);
        for rule in
            network.own.rules.iter().filter(|rule| !network.own.origin(rule.place).contains("from"))
        {
            let line = preset.text.lines().nth(rule.place.line as usize - 1).unwrap();
            assert!(line.contains(" # "), "{}: {line}", preset.name);
        }
    }
}

#[test]
fn together_they_neither_clash_nor_warn() {
    let names: Vec<_> = Preset::ALL
        .iter()
        .filter(|preset| preset.base().is_none())
        .map(|preset| preset.name)
        .collect();
    let all = policy(&format!("presets = {names:?}"));
    assert_eq!(all.warnings, []);
    let states = &all.filesystem.state;
    for state in states {
        let nested = states.iter().filter(|other| other.path.starts_with(&state.path));
        // A part of what projects share can be kept apart again.
        let is_shared =
            |path: &Path| state.shared.iter().any(|it| path.starts_with(state.path.join(it)));
        assert_eq!(nested.filter(|other| !is_shared(&other.path)).count(), 1, "{state:?}");
        assert!(state.seed.iter().all(|entry| !state.read_only.contains(entry)));
    }
    for publishing in
        ["upload.pypi.org", "crates.io", "storage.googleapis.com", "uploads.github.com"]
    {
        assert!(all.network.lookup(&name(publishing)).is_err(), "{publishing}");
    }
}

#[test]
fn what_the_hook_skips_of_them_decides_no_call() {
    for preset in Preset::ALL {
        let text = format!("presets = ['{}']", preset.name);
        let sources = Sources::from_text("p", &text, "/h".as_ref(), "/p".as_ref());
        let [whole, rules, least] = [Extent::Whole, Extent::Rules, Extent::FilesAndCommands]
            .map(|extent| Policy::compile_part(&sources, extent).unwrap());
        let network = |policy: &Policy| {
            format!("{:?}", (&policy.network.own.rules, policy.network.decrypts()))
        };
        let rest = |Policy { mode, filesystem, commands, reviewer, .. }: &Policy| {
            format!("{:?}", (mode, &filesystem.deny_read, commands, reviewer))
        };
        assert_eq!(network(&rules), network(&whole));
        assert_eq!([rest(&rules), rest(&least)], [rest(&whole), rest(&whole)], "{}", preset.name);
    }
}

#[test]
fn every_variable_in_a_path_is_one_that_is_read() {
    for after in Preset::ALL.iter().flat_map(|preset| preset.text.split("\"$").skip(1)) {
        let variable = after.split(['/', '"']).next().unwrap();
        assert!(VARIABLES.contains(&variable), "{variable}");
    }
}

#[test]
fn state_follows_the_tools_own_variable() {
    let mut sources = Sources::from_text("p", "presets = ['cargo']", "/h".as_ref(), "/p".as_ref());
    let state = |sources: &Sources| Policy::compile(sources).unwrap().filesystem.state.remove(0);
    assert_eq!(state(&sources).path, Path::new("/h/.cargo"));
    sources.bases.variables.insert("CARGO_HOME".into(), "/opt/cargo".into());
    assert_eq!(state(&sources).path, Path::new("/opt/cargo"));
    assert!(state(&sources).read_only.contains(&"bin".to_owned()));
}

#[test]
fn a_policys_variable_beats_a_presets() {
    let text = "presets = ['claude-code']\nenvironment.DISABLE_AUTOUPDATER = '0'";
    assert_eq!(policy(text).environment, [("DISABLE_AUTOUPDATER".into(), "0".into())]);
}
