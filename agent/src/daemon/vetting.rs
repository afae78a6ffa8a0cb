//! Reads the policies that root names, and refuses what the daemon could not enforce or trust.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use anyhow::{Result, bail, ensure};

use crate::policy::{Policy, Request, Sources, printable_path};

/// Reads a policy of which the daemon can enforce every part.
pub fn read_policy(path: &Path) -> Result<Sources> {
    let (sources, policy) = compile_policy(path)?;
    ensure!(
        policy.network.inbound().is_empty(),
        "{} sets network.inbound, which only `run` can enforce: anyone may connect to an attached \
         workload. Take it out of this policy",
        printable_path(path)
    );
    Ok(sources)
}

fn compile_policy(path: &Path) -> Result<(Sources, Policy)> {
    // A pipe would hold the daemon up, and could not be read again.
    ensure!(
        path.is_file(),
        "cannot read {}: it is no file that the daemon can see",
        printable_path(path)
    );
    let sources = Sources::read(&Request::file(path.to_owned()))?;
    let policy = Policy::compile(&sources)?;
    for (label, text) in sources.texts() {
        let document: toml::Table = toml::from_str(text)?;
        let commands = document.get("commands").and_then(|commands| commands.get("unsandboxed"));
        let is_empty = |value: &toml::Value| match value {
            toml::Value::Table(table) => {
                table.values().all(|list| list.as_array().is_some_and(Vec::is_empty))
            }
            list => list.as_array().is_some_and(Vec::is_empty),
        };
        let keys =
            ["filesystem", "environment", "state", "reviewer"].map(|key| (key, document.get(key)));
        for (key, value) in keys.into_iter().chain([("commands.unsandboxed", commands)]) {
            ensure!(
                value.is_none_or(is_empty),
                "{label} sets {key}, which only `run` can enforce. Take it out of this policy, and \
                 confine files with the unit's or container's own settings"
            );
        }
    }
    Ok((sources, policy))
}

pub fn read_host_policy(path: &Path) -> Result<Sources> {
    let (sources, policy) = compile_policy(path)?;
    for file in policy.files {
        if let Some(path) = changeable_by(&file, |uid| uid != 0) {
            bail!(
                "the host policy must be root's alone, and others can change {}. Use `chown root` \
                 and `chmod go-w`",
                printable_path(path)
            );
        }
    }
    Ok(sources)
}

/// The file, or a directory above it, that such a user owns or that a group or anyone can write.
pub fn changeable_by(file: &Path, is_such: impl Fn(u32) -> bool) -> Option<&Path> {
    file.ancestors().find(|path| {
        fs::metadata(path).is_ok_and(|found| {
            let is_sticky = found.is_dir() && found.mode() & libc::S_ISVTX != 0;
            let open_to =
                if found.gid() == 0 { libc::S_IWOTH } else { libc::S_IWOTH | libc::S_IWGRP };
            is_such(found.uid()) || (found.mode() & open_to != 0 && !is_sticky)
        })
    })
}
