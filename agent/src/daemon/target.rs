//! Finds the cgroup of a unit or container.

use std::fmt;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::mpsc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use parking_lot::Mutex;

use super::unit::Unit;
use crate::control::Target;
use crate::engine::{Process, cgroups};
use crate::policy::printable_path;

/// How long systemd or Docker may take to answer.
pub const PATIENCE: Duration = Duration::from_secs(20);

#[derive(Debug, thiserror::Error)]
#[error(
    "no such container is running. To guard one from its start, give Docker the egresswall runtime"
)]
pub struct NotRunning;

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Cgroup(path) => write!(f, "cgroup {}", printable_path(path)),
            Self::Unit(unit) => write!(f, "unit {unit}"),
            Self::Container(id) | Self::Created { id, .. } => write!(f, "container {id}"),
            Self::Namespace { .. } => f.write_str("this network namespace"),
        }
    }
}

/// A name for an attachment that was given none.
pub fn default_name(target: &Target) -> String {
    let name = match target {
        Target::Cgroup(path) => path.file_name().unwrap_or_default().to_string_lossy(),
        Target::Namespace { .. } => "namespace".into(),
        // As `docker ps` shows it.
        Target::Container(id) | Target::Created { id, .. } if id.len() == 64 => {
            id.chars().take(12).collect()
        }
        Target::Unit(name) | Target::Container(name) | Target::Created { id: name, .. } => {
            name.into()
        }
    };
    name.replace(|c: char| !c.is_ascii_alphanumeric() && !"._@".contains(c), "-")
}

pub struct Found {
    /// Where the target's cgroup is, or will be once it runs.
    pub cgroup: PathBuf,
    pub unit: Option<Unit>,
}

pub type Lookup = mpsc::Receiver<Result<Found>>;

/// Asks on another thread, so that a slow answer holds nothing up.
pub fn find_later(target: Target) -> Lookup {
    /// A restart asks about every unit at once.
    static SYSTEMD: Mutex<()> = Mutex::new(());
    let (sender, lookup) = mpsc::channel();
    let ask = move || {
        let _turn = matches!(target, Target::Unit(_)).then(|| SYSTEMD.lock());
        sender.send(find(&target)).ok();
    };
    // With no thread, the channel closes.
    std::thread::Builder::new().spawn(ask).ok();
    lookup
}

pub fn find(target: &Target) -> Result<Found> {
    let mut unit = None;
    let tree = cgroups()?;
    let of_process = |pid| {
        Process::open(pid)?.cgroup()?.context("it is outside the cgroup tree that is mounted here")
    };
    let path = match target {
        Target::Cgroup(path) if path.starts_with(&tree.root) => {
            path.canonicalize().unwrap_or(path.clone())
        }
        // As /proc and systemd write it.
        Target::Cgroup(path) => {
            let named = tree.directory(Path::new("/").join(path).as_os_str().as_bytes());
            named.context("it is outside the cgroup tree that is mounted here")?
        }
        Target::Unit(name) => unit.insert(Unit::show(name)?).cgroup()?,
        Target::Container(id) => {
            let pid = match ask(
                "docker",
                &["inspect", "--type=container", "--format={{.State.Pid}}", "--", id],
            ) {
                Err(error) if error.to_string().contains("No such container") => {
                    return Err(NotRunning.into());
                }
                pid => pid?.trim().parse()?,
            };
            ensure!(pid != 0, NotRunning);
            of_process(pid)?
        }
        Target::Created { pid, .. } => of_process(*pid)?,
        Target::Namespace { .. } => anyhow::bail!("a network namespace has no cgroup"),
    };
    let is_plain = path.starts_with(&tree.root) && path.iter().all(|part| part != "..");
    ensure!(is_plain, "it is outside the cgroup tree at {}", tree.root.display());
    ensure!(path != tree.root, "that is the root cgroup, and so the whole host. Name one below it");
    Ok(Found { cgroup: path, unit })
}

pub fn ask(program: &str, arguments: &[&str]) -> Result<String> {
    let mut command = Command::new("timeout");
    command
        .args([&PATIENCE.as_secs().to_string(), program])
        .args(arguments)
        .env_remove("NOTIFY_SOCKET")
        .stdin(Stdio::null());
    let output = command.output().with_context(|| format!("cannot run {program}"))?;
    ensure!(
        output.status.success(),
        "{program} failed: {}",
        String::from_utf8_lossy(&output.stderr).trim()
    );
    Ok(String::from_utf8_lossy_owned(output.stdout))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_default_name_is_valid() {
        for (target, name) in [
            (Target::Unit(r"agent@a\x2db.service".into()), "agent@a-x2db.service"),
            (Target::Cgroup("/sys/fs/cgroup/my agents/".into()), "my-agents"),
            (Target::Container("0123456789abcdef".repeat(4)), "0123456789ab"),
        ] {
            assert_eq!(default_name(&target), name);
            crate::engine::check_name(name).unwrap();
        }
    }
}
