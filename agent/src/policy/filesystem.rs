//! What a policy says about files, with every path made absolute.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::{Component, Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::error::Problem;
use super::text::{printable_path, quoted};

const LONGEST_PATH: usize = 4096;

/// The variables by which tools move their state. A path may start with one.
pub(super) const VARIABLES: [&str; 20] = [
    "BUNDLE_USER_HOME",
    "CARGO_HOME",
    "CLAUDE_CONFIG_DIR",
    "CODEX_HOME",
    "COPILOT_HOME",
    "GEMINI_CLI_HOME",
    "GOCACHE",
    "GOMODCACHE",
    "GOPATH",
    "GRADLE_USER_HOME",
    "HF_HOME",
    "NPM_CONFIG_CACHE",
    "PIP_CACHE_DIR",
    "POETRY_CACHE_DIR",
    "UV_CACHE_DIR",
    "XDG_CACHE_HOME",
    "XDG_DATA_HOME",
    "XDG_RUNTIME_DIR",
    "YARN_CACHE_FOLDER",
    "npm_config_cache",
];

/// Each list holds absolute `globset` patterns. Glob characters in the name of the home or
/// project directory are escaped, as `[*]`.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Filesystem {
    pub allow_write: Vec<String>,
    pub deny_write: Vec<String>,
    pub deny_read: Vec<String>,
    /// Opens credential stores that are hidden by default. It never beats `deny_read`.
    pub allow_read: Vec<String>,
    pub sockets: Vec<String>,
    /// An `ssh://` rule allows something.
    pub ssh_agent: bool,
    pub state: Vec<State>,
}

/// A tool's state or cache. Inside the sandbox, a private writable copy stands at its path.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct State {
    /// The preset, which may have several.
    pub name: String,
    pub path: PathBuf,
    /// The path is one file, and its copy starts as the real one.
    pub file: bool,
    /// If there are any, only these directories are shared between projects.
    pub shared: Vec<String>,
    /// Files or directories copied from the real one when missing or older.
    pub seed: Vec<String>,
    /// Files or directories of the real one that are shown read-only.
    pub read_only: Vec<String>,
}

/// What paths are relative to. These are `OsString`s because serde refuses a path that is not UTF-8.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Bases {
    pub home: Option<OsString>,
    pub project: OsString,
    pub variables: BTreeMap<String, OsString>,
}

/// The directory in an environment variable. A relative one would move with the working directory.
pub fn directory_in(variable: &str) -> Option<PathBuf> {
    Some(PathBuf::from(std::env::var_os(variable)?)).filter(|path| path.is_absolute())
}

impl Bases {
    pub fn of_this_process(project: PathBuf) -> Self {
        Self {
            home: directory_in("HOME").map(Into::into),
            project: project.into(),
            variables: VARIABLES
                .iter()
                .filter_map(|name| Some(((*name).to_owned(), directory_in(name)?.into())))
                .collect(),
        }
    }

    /// Splits a path into the directory that it starts from and the rest.
    pub fn split<'a>(
        &'a self,
        text: &'a str,
        relative_to: &'a Path,
    ) -> Result<(&'a Path, &'a str), Problem> {
        let invalid = |what, help: &str| Problem::new(format!("{} {what}", quoted(text)), help);
        if !(1..=LONGEST_PATH).contains(&text.len()) || text.contains(char::is_control) {
            let help =
                "A path is 1 to 4096 bytes, with no control characters. \".\" is the project.";
            return Err(invalid("is not a path", help));
        }
        let (first, rest) = text.split_once('/').unwrap_or((text, ""));
        let rest = rest.trim_start_matches('/');
        let variable = first.strip_prefix('$').map(|name| name.trim_matches(['{', '}']));
        match (first, variable) {
            ("", _) => Ok((Path::new("/"), rest)),
            ("~", _) | (_, Some("HOME")) => match &self.home {
                Some(home) => Ok((Path::new(home), rest)),
                None => Err(invalid("needs a home directory", "Set HOME to an absolute path.")),
            },
            (_, Some(name)) => match self.variables.get(name) {
                Some(directory) => Ok((Path::new(directory), rest)),
                None => Err(invalid(
                    "starts with a variable that is unset or not expanded here",
                    "Write the path in full, or start it with \"~/\".",
                )),
            },
            _ if first.starts_with('~') => Err(invalid(
                "starts with \"~\" but not \"~/\"",
                "Start it with \"~/\" for your home, or \"./\" for a name that begins with \"~\".",
            )),
            _ => Ok((relative_to, text)),
        }
    }

    /// A path that holds no globs.
    pub fn path(&self, text: &str) -> Result<PathBuf, Problem> {
        let (base, rest) = self.split(text, Path::new(&self.project))?;
        Ok(join(base.to_owned(), rest))
    }

    /// A path that may hold globs.
    pub fn pattern(&self, text: &str) -> Result<String, Problem> {
        let (base, rest) = self.split(text.trim(), Path::new(&self.project))?;
        // Taken as they stand, these would match nothing, and a deny would quietly not hold.
        if text.trim().starts_with('!') {
            return Err(Problem::new(
                format!("{} cannot negate a pattern", quoted(text)),
                "Narrow the other patterns. For a name that begins with \"!\", write \"./!\".",
            ));
        }
        let is_variable = |after: &str| after.starts_with(|c| matches!(c, '{' | 'A'..='Z'));
        if rest.split('$').skip(1).any(is_variable) {
            return Err(Problem::new(
                format!("{} holds a variable, which is not expanded", quoted(text)),
                "Write its value, or \"[$]\" for a dollar sign.",
            ));
        }
        let base = base.to_str().ok_or_else(|| {
            Problem::new(
                format!("the name of {} is not UTF-8", printable_path(base)),
                "Rename that directory, or write an absolute path.",
            )
        })?;
        let pattern = join(globset::escape(base).replace('\\', "\\\\").into(), rest);
        let pattern = pattern.to_string_lossy().into_owned();
        match globset::Glob::new(&pattern) {
            Ok(_) => Ok(pattern),
            Err(error) => Err(Problem::new(
                format!("{} is not a valid pattern: {}", quoted(text), error.kind()),
                "To match one of * ? [ ] { } itself, put it in brackets, as in [[].",
            )),
        }
    }
}

fn join(mut path: PathBuf, rest: &str) -> PathBuf {
    for component in Path::new(rest).components() {
        match component {
            Component::ParentDir => drop(path.pop()),
            Component::Normal(part) => path.push(part),
            _ => {}
        }
    }
    path
}
