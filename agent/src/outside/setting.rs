//! Programs and an environment that the sandbox has no hand in.

use std::collections::BTreeSet;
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

/// What may stand before or after a path in a variable's value.
const SEPARATORS: &[u8] = b": =,;@\t\n";
const LONGEST_PATH: usize = 4096;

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
            let is_relative = parts.map(as_path).any(|part| {
                part.is_relative()
                    && (is_search_path || part.starts_with(".") || part.starts_with(".."))
            });
            // A value may be a command line, such as `ssh -F "/my project/config"`.
            let mut unquoted = value.as_bytes().to_vec();
            unquoted.retain(|byte| !b"\"'\\".contains(byte));
            let paths = BTreeSet::from_iter(paths_in(value.as_bytes()).chain(paths_in(&unquoted)));
            name == "HOME" || !(is_relative || paths.iter().any(|path| setting.is_writable(path)))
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
        let found = self.places(program).pop().filter(|path| is_program(path));
        self.check_started(found.iter().cloned().collect())?;
        Ok(found)
    }

    /// Where a search for the program looks, up to the place that has it.
    fn places(&self, program: &Path) -> Vec<PathBuf> {
        let mut places = Vec::from_iter(self.path.iter().map(|directory| directory.join(program)));
        places.truncate(
            places.iter().position(|path| is_program(path)).map_or(usize::MAX, |at| at + 1),
        );
        places
    }

    /// Checks programs, what their `#!` lines name, and so on.
    pub fn check_started(&self, mut open: Vec<PathBuf>) -> Result<()> {
        let mut seen = BTreeSet::new();
        while let Some(program) = open.pop() {
            self.check(&program)?;
            let line = first_line(&program).filter(|_| seen.insert(program)).unwrap_or_default();
            let words = line.split(|byte| b" \t\"'".contains(byte)).filter(|word| !word.is_empty());
            let words = Vec::from_iter(words.map(as_path));
            if let [interpreter, arguments @ ..] = &words[..] {
                open.push(std::path::absolute(interpreter)?);
                open.extend(arguments.iter().filter(|word| word.is_absolute()).map(PathBuf::from));
                open.extend(self.sought_by(interpreter, arguments));
            }
        }
        Ok(())
    }

    /// If `program` is `env`, where it may look. It searches anew each time, so a link that leads
    /// nowhere yet counts too. Any of its arguments is taken for the name.
    pub fn sought_by(&self, program: &Path, arguments: &[impl AsRef<Path>]) -> Vec<PathBuf> {
        let words = arguments.iter().filter(|_| program.ends_with("env"));
        let words = words.map(|word| word.as_ref().as_os_str().as_bytes());
        let names = words.map(|word| as_path(word.trim_prefix(b"-S")));
        let places = names.map(|name| match name.starts_with(".") || name.starts_with("..") {
            true => Vec::from_iter(std::path::absolute(name)),
            false => self.places(name),
        });
        places.flatten().collect()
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

fn as_path(bytes: &[u8]) -> &Path {
    Path::new(OsStr::from_bytes(bytes))
}

fn is_program(path: &Path) -> bool {
    path.is_file() && access(path, Access::EXEC_OK).is_ok()
}

/// Each stretch of a value that may be an absolute path. A separator may be part of a name too.
fn paths_in(value: &[u8]) -> impl Iterator<Item = &Path> {
    let is_separator = |byte: &u8| SEPARATORS.contains(byte);
    // It opens a word, or follows an option as in `-I/usr/include`.
    let starts = (0..value.len()).filter(move |&at| value[at] == b'/').filter(move |&at| {
        let before = value[..at].rsplit(is_separator).next().unwrap_or_default();
        before.is_empty() || before.starts_with(b"-") && !before.contains(&b'/')
    });
    starts.flat_map(move |start| {
        let ends = start..=value.len().min(start + LONGEST_PATH);
        let ends = ends.filter(move |&end| value.get(end).is_none_or(is_separator));
        ends.map(move |end| as_path(&value[start..end]))
    })
}

/// What follows a script's `#!`.
fn first_line(program: &Path) -> Option<Vec<u8>> {
    let mut start = Vec::new();
    program.is_file().then(|| File::open(program).ok())??.take(256).read_to_end(&mut start).ok()?;
    Some(start.strip_prefix(b"#!")?.split(|byte| *byte == b'\n').next()?.to_vec())
}
