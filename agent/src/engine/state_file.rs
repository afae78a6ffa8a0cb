//! Files that are replaced in one step, and the versioned ones that the next engine reads.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

/// The version of the daemon's state files.
const VERSION: u32 = 1;

#[derive(Serialize, Deserialize)]
struct Versioned<T> {
    v: u32,
    state: T,
}

/// Replaces a state file in one step.
pub fn save(path: &Path, state: &impl Serialize) -> Result<()> {
    replace(path, 0, &serde_json::to_vec(&Versioned { v: VERSION, state })?)
}

pub fn restore<T: DeserializeOwned>(path: &Path) -> Result<T> {
    let read = || {
        let text = fs::read(path)?;
        let Versioned { v, state: serde::de::IgnoredAny } = serde_json::from_slice(&text)?;
        ensure!(v == VERSION, "it was written by a later release of egresswall");
        Ok(serde_json::from_slice::<Versioned<T>>(&text)?.state)
    };
    read().with_context(|| format!("cannot read {}", path.display()))
}

/// Replaces a file in one step, with one that only `owner` can read.
pub(super) fn replace(path: &Path, owner: u32, content: &[u8]) -> Result<()> {
    let next = draft(path);
    let write = || -> io::Result<()> {
        let mut file =
            File::options().write(true).create(true).truncate(true).mode(0o400).open(&next)?;
        crate::events::let_read(&file, owner)?;
        file.write_all(content)?;
        fs::rename(&next, path)
    };
    let written = write().inspect_err(|_| drop(fs::remove_file(&next)));
    written.with_context(|| format!("cannot write {}", path.display()))
}

/// Where a file's next content is written. Files that differ only in their extension are written
/// at the same time, so each has its own.
pub(super) fn draft(path: &Path) -> PathBuf {
    let mut draft = path.as_os_str().to_owned();
    draft.push(".next");
    draft.into()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn files_of_one_sandbox_can_be_replaced_at_the_same_time() {
        let directory = tempfile::tempdir().unwrap();
        let owner = rustix::process::geteuid().as_raw();
        std::thread::scope(|scope| {
            for name in ["0000002a.json", "0000002a.uses"] {
                let path = directory.path().join(name);
                scope.spawn(move || {
                    for _ in 0..300 {
                        replace(&path, owner, name.as_bytes()).unwrap();
                        assert_eq!(fs::read_to_string(&path).unwrap(), name);
                    }
                });
            }
        });
    }
}
