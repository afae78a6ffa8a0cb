//! Gathers everything that a policy is made from. Policy files are read here and nowhere else.

use std::ffi::OsString;
use std::fs;
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::Mode;
use super::document::Document;
use super::error::{Error, Problem};
use super::filesystem::Bases;
use super::text::printable_path;

/// The name that a project's policy is found by.
pub const FILE_NAME: &str = "egresswall.toml";

const MOST_BYTES: usize = 32 << 20;
const MOST_FILES: usize = 256;
const DEEPEST_INCLUDE: usize = 16;

/// What the command line asks for.
#[derive(Clone, Debug, Default)]
pub struct Request {
    pub policy: Option<PathBuf>,
    pub presets: Vec<String>,
    pub allow: Vec<String>,
    pub mode: Option<Mode>,
    /// Declare the proxies that a command will find in this process's environment.
    pub proxies: bool,
}

impl Request {
    /// One file, with nothing added.
    pub fn file(path: PathBuf) -> Self {
        Self { policy: Some(path), ..Self::default() }
    }
}

/// All that `Policy::compile` needs, so that a privileged process never opens a user's path.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Sources {
    /// The top file first, and each file once.
    pub(super) files: Vec<File>,
    /// Every path that led to a file, and where it led.
    pub(super) paths: Vec<OsString>,
    pub(super) presets: Vec<String>,
    pub(super) allow: Vec<String>,
    #[serde(default)]
    pub(super) grants: Vec<super::Grant>,
    pub(super) mode: Option<Mode>,
    pub(super) bases: Bases,
    /// The caller's proxy variables, with no user name or password.
    #[serde(default)]
    pub(super) proxies: Vec<(String, String)>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct File {
    /// What messages call it.
    pub label: String,
    pub real: OsString,
    pub text: String,
}

impl Sources {
    /// A policy from text in memory, with paths relative to `project`. It can include nothing.
    pub fn from_text(label: &str, text: &str, home: &Path, project: &Path) -> Self {
        Self {
            files: vec![File {
                label: label.to_owned(),
                real: OsString::new(),
                text: text.to_owned(),
            }],
            bases: Bases { home: Some(home.into()), project: project.into(), ..Bases::default() },
            ..Self::default()
        }
    }

    /// Adds the rules of another text, as an include would.
    pub fn and_text(mut self, label: &str, text: &str) -> Self {
        let (label, text) = (label.to_owned(), text.to_owned());
        self.files.push(File { label, real: OsString::new(), text });
        self
    }

    /// Each file's name and text, the top one first.
    pub fn texts(&self) -> impl Iterator<Item = (&str, &str)> {
        (self.files.iter()).map(|file| (file.label.as_str(), file.text.as_str()))
    }

    /// How many bytes it takes in a message or a file.
    pub fn size(&self) -> usize {
        serde_json::to_vec(self).map_or(usize::MAX / 2, |bytes| bytes.len())
    }

    /// The directory that relative paths start from.
    pub fn project(&self) -> &Path {
        Path::new(&self.bases.project)
    }

    /// Reads the request's policy file, if it names one, with its includes. It checks no trust.
    pub fn read(request: &Request) -> Result<Self, Error> {
        let here = working_directory()?;
        let top = request.policy.as_deref().map(|path| anchor(&here, path));
        // A policy kept elsewhere is one for many projects, and so speaks of the present one.
        let project = (top.as_deref())
            .filter(|top| top.ends_with(FILE_NAME))
            .and_then(Path::parent)
            .filter(|directory| here.starts_with(directory))
            .unwrap_or(&here);
        let mut reader = Reader {
            sources: Self {
                presets: request.presets.clone(),
                allow: request.allow.clone(),
                mode: request.mode,
                proxies: if request.proxies { super::proxy::of_this_process() } else { Vec::new() },
                bases: Bases::of_this_process(project.to_owned()),
                ..Self::default()
            },
            here: &here,
            open: Vec::new(),
            room: MOST_BYTES,
        };
        if let Some(top) = &top {
            reader.read(top, &Error::from)?;
        }
        Ok(reader.sources)
    }
}

fn working_directory() -> Result<PathBuf, Problem> {
    std::env::current_dir().map_err(|error| {
        Problem::new(
            format!("cannot find the working directory: {error}"),
            "Change to a directory that exists.",
        )
    })
}

/// The absolute path of a directory entry, which may itself be a link.
fn anchor(here: &Path, path: &Path) -> PathBuf {
    let path = here.join(path);
    let anchored = || Some(path.parent()?.canonicalize().ok()?.join(path.file_name()?));
    anchored().unwrap_or(path)
}

/// The `egresswall.toml` in the working directory or the nearest one above it.
pub(super) fn nearest_file() -> Result<Option<PathBuf>, Error> {
    for directory in working_directory()?.ancestors() {
        let path = directory.join(FILE_NAME);
        let Ok(metadata) = path.symlink_metadata() else {
            continue;
        };
        // Nobody asked for this path by name, so a pipe there must not hang us.
        if !metadata.is_file() && !path.is_file() {
            return Err(not_a_file(&path).into());
        }
        return Ok(Some(path));
    }
    Ok(None)
}

/// The nearest `egresswall.toml`, for a command that can do nothing without one.
pub fn project_file() -> Result<PathBuf, Error> {
    nearest_file()?.ok_or_else(|| {
        let message = format!("there is no {FILE_NAME} in this directory or above it");
        Problem::new(message, "Write one, or change to the project that has it.").into()
    })
}

fn not_a_file(path: &Path) -> Problem {
    Problem::new(
        format!("{} is not a regular file", printable_path(path)),
        "A policy is a TOML file, or a link to one.",
    )
}

struct Reader<'a> {
    sources: Sources,
    here: &'a Path,
    /// The chain of includes being read.
    open: Vec<PathBuf>,
    room: usize,
}

impl Reader<'_> {
    /// `blame` places a problem at the include that asked for the file.
    fn read(&mut self, path: &Path, blame: &dyn Fn(Problem) -> Error) -> Result<(), Error> {
        let real = path.canonicalize().unwrap_or_else(|_| path.to_owned());
        let is_regular = real.is_file();
        let shown = if self.open.is_empty() { path } else { &real };
        let label = match shown.strip_prefix(self.here) {
            Ok(inside) if !inside.is_empty() && self.here.parent().is_some() => {
                printable_path(inside)
            }
            _ => printable_path(shown),
        };
        let refuse = |what: &str, help| Err(blame(Problem::new(format!("{label} {what}"), help)));
        if self.open.contains(&real) {
            return refuse("ends up including itself", "Remove this include.");
        }
        // Only the top file may be a pipe, as in `--policy <(…)`.
        if !is_regular && !self.open.is_empty() && real.exists() {
            return Err(blame(not_a_file(&real)));
        }
        for path in [path, &real].map(OsString::from) {
            if is_regular && !self.sources.paths.contains(&path) {
                self.sources.paths.push(path);
            }
        }
        if self.open.len() > DEEPEST_INCLUDE || self.sources.paths.len() > 2 * MOST_FILES {
            return refuse(TOO_MANY, "Merge some of the files.");
        }
        if self.sources.files.iter().any(|file| real == file.real) {
            return Ok(());
        }
        if self.sources.files.len() == MOST_FILES {
            return refuse(TOO_MANY, "Merge some of the files.");
        }

        let bytes = self.bytes(path).map_err(|error| {
            let help = "Check the path. An include is relative to the file that names it.";
            let help = if self.open.is_empty() { "Check the path." } else { help };
            blame(Problem::new(format!("cannot read {label}: {error}"), help))
        })?;
        let Some(room) = self.room.checked_sub(bytes.len()) else {
            return refuse(
                "takes the policy past its limit of 32 MiB",
                "Check that it is the right file, or use wildcards and ranges.",
            );
        };
        self.room = room;
        let text = decode(&bytes, &label)?;

        let includes = includes(text).map_err(|located| located.within(&label, text))?;
        self.sources.files.push(File {
            label: label.clone(),
            real: real.clone().into(),
            text: text.to_owned(),
        });
        let directory = real.parent().filter(|_| is_regular).unwrap_or(self.here);
        self.open.push(real.clone());
        for (include, span) in includes {
            let blame = |problem: Problem| problem.at(span.clone()).within(&label, text);
            let split = self.sources.bases.split(include.trim(), directory);
            let path = split.map(|(base, rest)| base.join(rest)).map_err(blame)?;
            self.read(&path, &blame)?;
        }
        self.open.pop();
        Ok(())
    }

    fn bytes(&self, path: &Path) -> io::Result<Vec<u8>> {
        let mut bytes = Vec::new();
        let mut file = fs::File::open(path)?.take(self.room as u64 + 1);
        file.read_to_end(&mut bytes)?;
        Ok(bytes)
    }
}

const TOO_MANY: &str = "is past the limit of 256 files, included at most 16 deep";

fn includes(text: &str) -> Result<Vec<(String, std::ops::Range<usize>)>, super::error::Located> {
    // Parsing is half the cost of a large file. Only an escape could spell the key otherwise.
    if !text.contains("include") && !text.contains('\\') {
        return Ok(Vec::new());
    }
    let document = Document::parse(text)?;
    (document.root()?.list("include")?)
        .map(|value| Ok((value.string()?.to_owned(), value.span())))
        .collect()
}

/// The text of a file that a person has saved.
pub fn decode<'a>(bytes: &'a [u8], label: &str) -> Result<&'a str, Error> {
    let help = "Save it as UTF-8.";
    // UTF-16 with no byte-order mark can be valid UTF-8, but TOML never holds a zero byte.
    if bytes.contains(&0) {
        let message = format!("{label} holds zero bytes, so it is UTF-16 or not text");
        return Err(Problem::new(message, help).into());
    }
    match str::from_utf8(bytes) {
        Ok(text) => Ok(text.trim_start_matches('\u{feff}')),
        Err(error) => {
            let at = error.valid_up_to();
            let problem = Problem::new("this byte is not valid UTF-8", help).at(at..at + 3);
            Err(problem.within(label, &String::from_utf8_lossy(bytes)))
        }
    }
}
