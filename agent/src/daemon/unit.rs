//! What systemd says of a unit, and where it puts the unit's cgroup.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use super::target::ask;
use crate::engine::cgroups;

/// All that is asked for.
const KEYS: &str = "Id,LoadState,Slice,ControlGroup,TriggeredBy,ExecStartEx,PAMName,\
    FileDescriptorStoreMax,User,DynamicUser,Group,SupplementaryGroups,NoNewPrivileges,\
    AmbientCapabilities,CapabilityBoundingSet,ProtectControlGroups,ProtectHome,ProtectSystem,\
    ReadOnlyPaths,ReadWritePaths,InaccessiblePaths,TemporaryFileSystem,BindPaths,BindReadOnlyPaths,\
    PrivateNetwork,NetworkNamespacePath,SystemCallArchitectures";
/// A name that starts with one of these and a dot could clash with a cgroup's own files.
const RESERVED: &str = "cgroup cpu cpuacct cpuset io blkio memory devices pids bpf-firewall \
    bpf-devices bpf-foreign bpf-socket-bind bpf-restrict-network-interfaces";

/// The output of `systemctl show`.
pub struct Unit(String);

impl Unit {
    pub fn show(name: &str) -> Result<Self> {
        let unit = Self(ask("systemctl", &["show", "--property", KEYS, "--", name])?);
        ensure!(
            unit.get("LoadState") == "loaded",
            "systemd has no such unit. Check its name with `systemctl status`"
        );
        Ok(unit)
    }

    fn values<'a>(&'a self, key: &'a str) -> impl Iterator<Item = &'a str> {
        debug_assert!(KEYS.split(',').any(|asked| asked == key));
        self.0.lines().filter_map(move |line| line.strip_prefix(key)?.strip_prefix('='))
    }

    pub fn get(&self, key: &'static str) -> &str {
        self.values(key).next().unwrap_or_default()
    }

    /// The items of a list, without their prefixes and options.
    pub fn words(&self, key: &'static str) -> impl Iterator<Item = &str> {
        let words = self.values(key).flat_map(str::split_whitespace);
        words.filter_map(|word| word.trim_start_matches(['-', '+']).split(':').next())
    }

    /// Whether an `ExecStart=` has `+` or `!`.
    pub fn starts_as_root(&self) -> bool {
        let commands = self.values("ExecStartEx");
        let flags = commands.filter_map(|it| it.rsplit_once(" ; flags=")?.1.split(';').next());
        flags.flat_map(str::split_whitespace).any(|flag| matches!(flag, "privileged" | "no-setuid"))
    }

    pub fn cgroup(&self) -> Result<PathBuf> {
        let (id, slice) = (self.get("Id"), self.get("Slice"));
        let path = match self.get("ControlGroup") {
            "" if id.ends_with(".slice") => slice_path(id),
            "" => {
                ensure!(
                    !slice.is_empty(),
                    "that kind of unit has no processes. Name a service, scope or slice"
                );
                slice_path(slice) + &step(id)
            }
            path => path.to_owned(),
        };
        cgroups()?
            .directory(path.as_bytes())
            .context("it is outside the cgroup tree that is mounted here")
    }
}

/// The cgroup, in whichever slice, of the unit that was last at `old`. Asking systemd would take a
/// process for each stopped unit, time and again.
pub fn moved_from(old: &Path) -> Option<PathBuf> {
    let name = old.file_name()?;
    let mut slices = vec![cgroups().ok()?.root.clone()];
    while let Some(slice) = slices.pop() {
        for entry in fs::read_dir(slice).into_iter().flatten().flatten() {
            match entry.file_name() {
                found if found == name => return Some(entry.path()),
                found if found.as_encoded_bytes().ends_with(b".slice") => slices.push(entry.path()),
                _ => {}
            }
        }
    }
    None
}

/// A unit's part of a cgroup's path.
fn step(name: &str) -> String {
    let stem = name.split('.').next().unwrap_or(name);
    let is_escaped = name.starts_with(['_', '.']) || RESERVED.split(' ').any(|it| it == stem);
    format!("/{}{name}", if is_escaped { "_" } else { "" })
}

/// `a-b.slice` lies in `a.slice`.
fn slice_path(slice: &str) -> String {
    let stem = slice.trim_end_matches(".slice");
    let ends = stem.match_indices('-').map(|(at, _)| at).chain([stem.len()]);
    ends.filter(|_| stem != "-").map(|end| step(&format!("{}.slice", &stem[..end]))).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_path_is_spelt_as_systemd_spells_it() {
        assert_eq!(slice_path("-.slice"), "");
        assert_eq!(slice_path("agents-night.slice"), "/agents.slice/agents-night.slice");
        assert_eq!(slice_path("io-night.slice"), "/_io.slice/io-night.slice");
        assert_eq!(step("memory.service") + &step("_x.service"), "/_memory.service/__x.service");
    }
}
