//! Programs and an environment that the sandbox has no hand in.

use std::env;
use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::Read;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use rustix::fs::{Access, access};

use crate::policy::printable_path;
use crate::sandbox::resolve;

#[derive(Clone)]
pub struct Setting {
    /// What the sandbox can write to.
    writable: Vec<PathBuf>,
    environment: Vec<(OsString, OsString)>,
    path: Vec<PathBuf>,
}

impl Setting {
    /// This process's environment, without whatever points into `writable`: a `.venv/bin` in
    /// `PATH` or a `PYTHONPATH` there would run the sandbox's code.
    pub fn apart_from(writable: Vec<PathBuf>) -> Self {
        let mut setting = Self { writable, environment: Vec::new(), path: Vec::new() };
        let path = env::var_os("PATH").unwrap_or_else(|| "/usr/bin:/bin".into());
        let is_safe =
            |directory: &PathBuf| directory.is_absolute() && !setting.is_writable(directory);
        setting.path = env::split_paths(&path).filter(is_safe).collect();
        let is_safe = |(name, value): &(OsString, OsString)| {
            let is_search_path = name.as_bytes().ends_with(b"PATH");
            let parts = value.as_bytes().split(|byte| b": =".contains(byte));
            name == "HOME"
                || !parts.map(|part| Path::new(OsStr::from_bytes(part))).any(|part| {
                    match part.is_absolute() {
                        true => setting.is_writable(part),
                        false => is_search_path || part.starts_with(".") || part.starts_with(".."),
                    }
                })
        };
        setting.environment = env::vars_os().filter(is_safe).collect();
        setting
            .environment
            .extend(env::join_paths(&setting.path).map(|path| ("PATH".into(), path)));
        setting
    }

    /// Whether the sandbox could change the file, or where a link on the way to it leads.
    pub fn is_writable(&self, path: &Path) -> bool {
        let resolved = resolve(path);
        let mut places = resolved.links.iter().map(|(link, _)| link).chain([&resolved.real]);
        places.any(|place| self.writable.iter().any(|root| place.starts_with(root)))
    }

    /// None if there is no such program.
    pub fn find(&self, program: &Path) -> Result<Option<PathBuf>> {
        let mut places = self.path.iter().map(|directory| directory.join(program));
        let found = places.find(|path| path.is_file() && access(path, Access::EXEC_OK).is_ok());
        for path in found.iter().cloned().chain(found.as_deref().and_then(interpreter)) {
            self.check(&path)?;
        }
        Ok(found)
    }

    pub fn check(&self, path: &Path) -> Result<()> {
        ensure!(
            !self.is_writable(path),
            "the sandbox could change {}. Keep it outside the project and allow_write",
            printable_path(path)
        );
        Ok(())
    }

    /// It is ended if the calling thread ends first.
    pub fn command(&self, program: Option<&Path>) -> Result<Command> {
        let mut command = Command::new(program.context("there is no such executable program")?);
        command.env_clear().envs(self.environment.iter().map(|(name, value)| (name, value)));
        // `run` blocks every signal, and a child would inherit that.
        crate::sys::end_with_caller(&mut command);
        Ok(command)
    }
}

/// What a script's `#!` line names.
fn interpreter(program: &Path) -> Option<PathBuf> {
    let mut start = Vec::new();
    File::open(program).ok()?.take(256).read_to_end(&mut start).ok()?;
    let line = start.strip_prefix(b"#!")?.trim_ascii_start();
    std::path::absolute(OsStr::from_bytes(line.split(u8::is_ascii_whitespace).next()?)).ok()
}
