//! A process's mount table.

use std::ffi::OsString;
use std::fs;
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

pub struct HostMount {
    pub device: String,
    /// The directory of the file system that is mounted.
    pub root: PathBuf,
    pub at: PathBuf,
    pub kind: String,
    pub is_writable: bool,
}

impl HostMount {
    pub fn all() -> Result<Vec<Self>> {
        Self::read("/proc/self/mountinfo".as_ref())
            .context("cannot read /proc/self/mountinfo; mount /proc")
    }

    pub fn read(mountinfo: &Path) -> std::io::Result<Vec<Self>> {
        let table = fs::read(mountinfo)?;
        Ok(table.split(|&byte| byte == b'\n').filter_map(Self::parse).collect())
    }

    /// The one that holds the real path `path`. Of mounts at one place, the last is on top.
    pub fn of<'a>(path: &Path, all: &'a [Self]) -> Option<&'a Self> {
        let above = all.iter().filter(|mount| path.starts_with(&mount.at));
        above.max_by_key(|mount| mount.at.as_os_str().len())
    }

    fn parse(line: &[u8]) -> Option<Self> {
        let fields: Vec<_> = line.split(|&byte| byte == b' ').collect();
        let kind = fields.iter().skip_while(|field| **field != b"-").nth(1)?;
        let text = |bytes| String::from_utf8_lossy(bytes).into_owned();
        let [_, _, device, root, at, options, ..] = fields[..] else { return None };
        Some(Self {
            device: text(device),
            root: unescape(root),
            at: unescape(at),
            kind: text(kind),
            is_writable: options.starts_with(b"rw"),
        })
    }
}

/// The kernel writes spaces and backslashes as `\040` and `\134`.
fn unescape(field: &[u8]) -> PathBuf {
    let mut pieces = field.split(|&byte| byte == b'\\');
    let mut bytes = pieces.next().unwrap_or_default().to_vec();
    for (digits, rest) in pieces.filter_map(|piece| piece.split_at_checked(3)) {
        bytes.push(digits.iter().fold(0, |byte, digit| byte << 3 | digit & 7));
        bytes.extend(rest);
    }
    OsString::from_vec(bytes).into()
}
