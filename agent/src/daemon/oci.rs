//! A step before runc, which guards each container between its creation and its start.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, bail, ensure};
use serde_json::Value;

use super::default_name;
use crate::control::{Attachment, Client, Request, Target};
use crate::engine::NAME_FILES;

/// The options of runc and crun that stand before the verb: with a value, and without.
const WITH_VALUE: [&str; 7] =
    ["root", "log", "log-format", "log-level", "criu", "rootless", "cgroup-manager"];
const ALONE: [&str; 7] = ["debug", "systemd-cgroup", "help", "h", "version", "v", "V"];

/// Does what has to be done before `runc` is called with these arguments.
pub fn prepare(runc: &Path, arguments: &[String], policy: PathBuf) -> Result<()> {
    let prepared = split(arguments).and_then(|(options, rest)| match rest {
        [verb, ..] if verb == "create" => {
            seal_name_files(value_of(rest, &["bundle", "b"]).unwrap_or("."))
        }
        [verb, .., id] if verb == "start" => attach(runc, options, id, policy),
        [verb, ..] if verb == "run" || verb == "restore" => {
            bail!("`{verb}` would start the container unguarded. Use `create`, then `start`")
        }
        _ => Ok(()),
    });
    // This is where containerd looks for the reason.
    if let (Err(error), Some(log)) = (&prepared, value_of(arguments, &["log"])) {
        let entry =
            serde_json::json!({ "level": "error", "msg": format!("egresswall: {error:#}") });
        let file = fs::File::options().append(true).create(true).open(log);
        file.and_then(|mut file| {
            std::io::Write::write_all(&mut file, format!("{entry}\n").as_bytes())
        })
        .ok();
    }
    prepared
}

/// runc takes any option with one dash or two.
fn option_name(word: &str) -> Option<&str> {
    word.strip_prefix("--").or(word.strip_prefix('-'))
}

/// The words before the verb, and the rest.
fn split(arguments: &[String]) -> Result<(&[String], &[String])> {
    let mut verb = 0;
    while let Some(name) = arguments.get(verb).and_then(|word| option_name(word)) {
        ensure!(
            WITH_VALUE.contains(&name) || ALONE.contains(&name) || name.contains('='),
            "cannot tell whether the option {name:?} takes a value, and so what the runtime is \
             asked to do. Write it as --NAME=VALUE"
        );
        verb += 1 + usize::from(WITH_VALUE.contains(&name));
    }
    Ok(arguments.split_at(verb.min(arguments.len())))
}

/// The last value that is given under any of these names.
fn value_of<'a>(arguments: &'a [String], names: &[&str]) -> Option<&'a str> {
    arguments.iter().enumerate().rev().find_map(|(index, word)| {
        let option = option_name(word)?;
        let apart = || Some((option, arguments.get(index + 1)?.as_str()));
        let (name, value) = option.split_once('=').or_else(apart)?;
        names.contains(&name).then_some(value)
    })
}

/// Docker keeps a `resolv.conf` that the container has edited, and we would ask the resolver that
/// it named at its next start.
fn seal_name_files(bundle: &str) -> Result<()> {
    let path = Path::new(bundle).join("config.json");
    let text = fs::read(&path).with_context(|| format!("cannot read {}", path.display()))?;
    let mut spec: Value = serde_json::from_slice(&text)?;
    for mount in spec.get_mut("mounts").and_then(Value::as_array_mut).into_iter().flatten() {
        if NAME_FILES.iter().any(|file| mount["destination"] == *file) {
            let options = mount["options"].as_array().into_iter().flatten();
            mount["options"] =
                options.filter(|option| *option != "rw").cloned().chain(["ro".into()]).collect();
        }
    }
    fs::write(&path, spec.to_string()).with_context(|| format!("cannot write {}", path.display()))
}

fn attach(runc: &Path, options: &[String], id: &str, policy: PathBuf) -> Result<()> {
    let state = Command::new(runc).args(options).args(["state", id]).output();
    let state = state.with_context(|| format!("cannot run {}", runc.display()))?;
    ensure!(state.status.success(), "{}", String::from_utf8_lossy(&state.stderr).trim());
    let pid = serde_json::from_slice::<Value>(&state.stdout)?["pid"].as_u64();
    let Some(pid @ 1..) = pid.and_then(|pid| pid.try_into().ok()) else {
        bail!("the container has no process")
    };
    let target = Target::Created { id: id.to_owned(), pid };
    let attachment = Attachment { name: default_name(&target), policy, target };
    Client::of_running_daemon()?.order(&Request::Attach(attachment)).map(drop)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_spelling_gets_a_container_past() {
        for (line, cause) in [
            ("--new value start id", "takes a value"),
            ("--new state start id", "takes a value"),
            ("-root /r --new=1 --debug start id", "cannot run /none/runc"),
            ("--cgroup-manager systemd run id", "unguarded"),
            ("create -b /none/a id", "/none/a/config.json"),
            ("create --bundle /none/a -bundle=/none/b id", "/none/b/config.json"),
            ("--root /r --systemd-cgroup kill id 9", ""),
            ("--version", ""),
        ] {
            let words: Vec<_> = line.split(' ').map(String::from).collect();
            let error = prepare("/none/runc".as_ref(), &words, PathBuf::new()).err();
            let error = error.map(|error| error.to_string()).unwrap_or_default();
            assert!(
                error.contains(cause) && error.is_empty() == cause.is_empty(),
                "{line}: {error}"
            );
        }
    }
}
