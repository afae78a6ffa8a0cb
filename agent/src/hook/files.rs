//! Holds an agent's file tools to `deny_read`, and keeps them from credentials.

use std::cell::{Cell, OnceCell};
use std::collections::BTreeSet;
use std::fs;
use std::path::{Component, Path, PathBuf};

use anyhow::{Result, ensure};
use globset::{GlobBuilder, GlobSet, GlobSetBuilder};
use percent_encoding::percent_decode_str;

use super::credentials::Credentials;
use super::search::{Narrowing, trees};
use crate::events::{Event, untrusted};
use crate::policy::{Mode, Reason};

/// How many entries are looked at to learn whether a search would meet a hidden file.
const MOST_ENTRIES: usize = 1_000_000;
/// Up to this many times, looking for a pattern's text costs less than compiling the patterns.
const MOST_LOOKS: usize = 200_000;
/// Nothing with a longer path can be opened, even from a deep working directory.
const LONGEST_PATH: usize = 2 * 4096;
const MOST_GLOBS: usize = 1000;
/// The directories that a script may be in, past which it could be anywhere.
const MOST_PLACES: usize = 16;
const GLOB: [char; 3] = ['*', '?', '['];

const DENIED: &str = "The policy's deny_read hides";
const CREDENTIAL: &str = "Credentials are hidden unless allow_read names them:";

pub struct Hidden<'a> {
    patterns: &'a [String],
    pub credentials: Option<Credentials<'a>>,
    /// A sandbox has covered the files already, so no directory is walked.
    pub sandboxed: bool,
    cwd: &'a Path,
    /// The patterns, and those that start with a link as they read from its target.
    resolved: OnceCell<Vec<String>>,
    /// Built on first use, since most calls name nothing like a hidden file.
    set: OnceCell<GlobSet>,
    looks: Cell<usize>,
    entries: Cell<usize>,
}

impl<'a> Hidden<'a> {
    pub fn new(patterns: &'a [String], cwd: &'a Path) -> Self {
        Self {
            patterns,
            credentials: None,
            sandboxed: false,
            cwd,
            resolved: OnceCell::new(),
            set: OnceCell::new(),
            looks: Cell::new(0),
            entries: Cell::new(0),
        }
    }

    pub fn judge(&self, paths: &[&str]) -> Result<Option<Event>> {
        for path in paths.iter().flat_map(|path| spellings(path)).map(|path| self.absolute(&path)) {
            if let Some(refusal) = self.refuse(&path)? {
                return Ok(Some(refusal));
            }
        }
        Ok(None)
    }

    /// Whether a script's words could name a hidden file, as they stand or once the shell expands them.
    pub fn might_cover(&self, commands: &[Vec<String>]) -> Result<bool> {
        if self.is_empty() {
            return Ok(false);
        }
        let (mut places, mut seen) = (BTreeSet::from([self.cwd.to_owned()]), BTreeSet::new());
        for words in commands {
            if words.iter().flat_map(|word| word.split(['=', ':'])).any(is_other_tilde) {
                return Ok(true);
            }
            for word in words.iter().filter(|word| word.contains(GLOB)) {
                if !self.patterns.is_empty()
                    || places.iter().any(|place| self.may_match_credential(place, word))
                {
                    return Ok(true);
                }
            }
            for word in words.iter().flat_map(|word| paths_in(word)) {
                for path in places.iter().map(|place| absolute(place, word)) {
                    if seen.insert(path.clone()) && self.refuse(&path)?.is_some() {
                        return Ok(true);
                    }
                }
            }
            if places.iter().any(|place| self.may_read_below(place, words)) {
                return Ok(true);
            }
            // A `cd` may fail or be in a subshell, so the earlier places still count.
            match &words.iter().map(String::as_str).collect::<Vec<_>>()[..] {
                ["cd" | "pushd", to]
                    if !to.starts_with(['-', '+']) && places.len() < MOST_PLACES =>
                {
                    places.extend(Vec::from_iter(places.iter().map(|place| absolute(place, to))));
                }
                ["cd" | "pushd" | "popd", ..] => return Ok(true),
                _ => {}
            }
        }
        Ok(false)
    }

    /// A search of the content of `roots`, or else of the working directory.
    pub fn judge_search(&self, roots: &[&str], narrowing: &Narrowing) -> Result<Option<Event>> {
        if self.is_empty() {
            return Ok(None);
        }
        let roots = if roots.is_empty() { &["."] } else { roots };
        let globs = roots.len() * narrowing.count().max(1);
        ensure!(globs <= MOST_GLOBS, "it has over {MOST_GLOBS} paths and globs");
        for root in roots.iter().flat_map(|root| spellings(root)).map(|root| self.absolute(&root)) {
            let named: Vec<_> = narrowing.wanted.iter().map(|glob| root.join(glob)).collect();
            for path in [&root].into_iter().chain(&named) {
                if let Some(refusal) = self.refuse(path)? {
                    return Ok(Some(refusal));
                }
            }
            if let Some(refusal) = self.refuse_below(&root, narrowing)? {
                return Ok(Some(refusal));
            }
        }
        Ok(None)
    }

    /// Whether a command such as `grep -r` could come upon a hidden file, or that cannot be told.
    fn may_read_below(&self, place: &Path, words: &[String]) -> bool {
        // A glob may match anything in its directory.
        let root = |word: &str| match word.find(GLOB) {
            Some(at) => absolute(place, &word[..word[..at].rfind('/').map_or(0, |at| at + 1)]),
            None => absolute(place, word),
        };
        let is_clear =
            |word| matches!(self.refuse_below(&root(word), &Narrowing::default()), Ok(None));
        !trees(words, |word| root(word).exists()).into_iter().all(is_clear)
    }

    fn refuse_below(&self, root: &Path, narrowing: &Narrowing) -> Result<Option<Event>> {
        let Some(real) = (!self.sandboxed).then(|| real(root)).flatten() else { return Ok(None) };
        let credential =
            |wanted: &dyn Fn(&Path) -> bool| self.credentials.as_ref()?.find_below(&real, wanted);
        if !self.may_hold(&real) && credential(&|_| true).is_none() {
            return Ok(None);
        }
        // ripgrep knows its working directory by its real path only.
        let way = root.strip_prefix(self.cwd).ok().filter(|_| real.starts_with(self.cwd));
        let filter = narrowing.filter(way.unwrap_or(root))?;
        let searched = |path: &Path| filter(path.trim_prefix(&real));
        let advice = " This search would read it. A narrower path or glob leaves it out.";
        if let Some(path) = self.find_below(&real, searched)? {
            return Ok(Some(refusal(DENIED, &path, advice)));
        }
        Ok(credential(&searched).map(|path| refusal(CREDENTIAL, &path, advice)))
    }

    fn is_empty(&self) -> bool {
        self.patterns.is_empty() && self.credentials.is_none()
    }

    fn refuse(&self, path: &Path) -> Result<Option<Event>> {
        if self.covers(path)? {
            return Ok(Some(refusal(DENIED, path, "")));
        }
        Ok(self.is_credential(path).then(|| refusal(CREDENTIAL, path, "")))
    }

    fn is_credential(&self, path: &Path) -> bool {
        self.credentials.as_ref().is_some_and(|credentials| {
            let tidy = tidy(path);
            let mut files = [path].into_iter().chain((tidy != path).then_some(&*tidy));
            files.any(|file| real(file).is_some_and(|real| credentials.hold(&[&tidy, &real])))
        })
    }

    /// False only for a glob over the names in one directory, of which none is or leads to one.
    fn may_match_credential(&self, place: &Path, word: &str) -> bool {
        let (directory, names) = word.split_at(word.rfind('/').map_or(0, |slash| slash + 1));
        if directory.contains(GLOB) || names.contains("**") {
            return true;
        }
        let Some((credentials, directory)) =
            self.credentials.as_ref().zip(real(&absolute(place, directory)))
        else {
            return false;
        };
        let mut entries = fs::read_dir(directory).into_iter().flatten().flatten();
        entries.any(|entry| match entry.file_type() {
            Ok(kind) if !kind.is_symlink() => credentials.hold(&[&entry.path()]),
            _ => self.is_credential(&entry.path()),
        })
    }

    fn absolute(&self, path: &str) -> PathBuf {
        absolute(self.cwd, path)
    }

    /// Whether the path is hidden as it is written, or as its links resolve.
    fn covers(&self, path: &Path) -> Result<bool> {
        if self.patterns.is_empty() {
            return Ok(false);
        }
        let tidy = tidy(path);
        let forms = [real(path), (tidy != path).then(|| real(&tidy)).flatten(), Some(tidy)];
        for path in forms.iter().flatten().filter(|path| self.resembles(path)) {
            let set = self.set()?;
            let mut above = path.ancestors().filter(|path| path.as_os_str().len() <= LONGEST_PATH);
            if above.any(|path| set.is_match(path)) {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// False only if no pattern can match the path or a directory above it.
    fn resembles(&self, path: &Path) -> bool {
        let path = path.to_string_lossy();
        let holds = |pattern: &String| {
            // Past a class, a choice or an escape, text no longer stands for itself.
            let plain = pattern.split(['[', '{', '\\']).next().unwrap_or_default();
            plain.split(['*', '?', '/']).all(|text| path.contains(text))
        };
        self.looks.update(|looks| looks + self.patterns.len() * (1 + path.len() / 256));
        self.looks.get() > MOST_LOOKS || self.resolved().iter().any(holds)
    }

    fn set(&self) -> Result<&GlobSet> {
        if let Some(set) = self.set.get() {
            return Ok(set);
        }
        let built = set(self.resolved().iter().cloned(), false)?;
        Ok(self.set.get_or_init(|| built))
    }

    fn resolved(&self) -> &[String] {
        self.resolved.get_or_init(|| {
            let linked = self.patterns.iter().filter_map(|pattern| {
                let (base, rest) = split(pattern);
                let real = real(base.as_ref()).filter(|real| real != Path::new(base))?;
                Some(globset::escape(real.to_str()?).replace('\\', "\\\\") + rest)
            });
            self.patterns.iter().cloned().chain(linked).collect()
        })
    }

    /// False only if no pattern can match beneath this real path.
    fn may_hold(&self, directory: &Path) -> bool {
        let mut bases = self.resolved().iter().map(|pattern| Path::new(split(pattern).0));
        bases.any(|base| base.starts_with(directory) || directory.starts_with(base))
    }

    /// `root` is a real path.
    fn find_below(&self, root: &Path, searched: impl Fn(&Path) -> bool) -> Result<Option<PathBuf>> {
        let mut open = vec![(root.to_owned(), false)];
        while let Some((directory, is_hidden)) = open.pop() {
            for entry in fs::read_dir(directory).into_iter().flatten().flatten() {
                let seen = self.entries.replace(self.entries.get() + 1);
                ensure!(seen < MOST_ENTRIES, "it searches over a million files. Narrow its path");
                let path = entry.path();
                let is_hidden = is_hidden || self.set()?.is_match(&path);
                if entry.file_type().is_ok_and(|kind| kind.is_dir()) {
                    if is_hidden || self.may_hold(&path) {
                        open.push((path, is_hidden));
                    }
                } else if is_hidden && searched(&path) {
                    return Ok(Some(path));
                }
            }
        }
        Ok(None)
    }
}

fn absolute(cwd: &Path, path: &str) -> PathBuf {
    let path = Path::new(path.trim());
    match (path.strip_prefix("~"), std::env::home_dir()) {
        (Ok(rest), Some(home)) => home.join(rest),
        _ => cwd.join(path),
    }
}

/// Only the shell knows where `~alice`, `~+`, `~-` or `~2` leads.
fn is_other_tilde(path: &str) -> bool {
    path.strip_prefix('~').is_some_and(|rest| !rest.is_empty() && !rest.starts_with('/'))
}

/// Gemini CLI drops zero bytes and a leading `@` from a path, and then decodes it as a URL.
fn spellings(path: &str) -> BTreeSet<String> {
    let clean = path.replace('\0', "");
    let bare = clean.strip_prefix('@').map(|rest| rest.trim_start_matches(['/', '\\']));
    let decoded = |path: &str| percent_decode_str(path).decode_utf8_lossy().into_owned();
    [&*clean].into_iter().chain(bare).flat_map(|path| [path.to_owned(), decoded(path)]).collect()
}

/// Most words name no file, which one system call can tell.
fn real(path: &Path) -> Option<PathBuf> {
    path.exists().then(|| path.canonicalize().ok())?
}

/// What a program might take for a path in a word such as `--file=a`, `-fa`, `@a` or `HEAD:a`.
fn paths_in(word: &str) -> impl Iterator<Item = &str> {
    let attached = word.strip_prefix('-').and_then(|option| option.get(1..));
    word.split(['=', ':', '@']).chain([word]).chain(attached)
}

/// A pattern's directories before its first glob, and the rest.
fn split(pattern: &str) -> (&str, &str) {
    let glob = pattern.find(['*', '?', '[', '{', '\\']);
    pattern.split_at(glob.map_or(pattern.len(), |at| pattern[..at].rfind('/').unwrap_or(0)))
}

pub(super) fn set(patterns: impl Iterator<Item = String>, any_case: bool) -> Result<GlobSet> {
    let mut set = GlobSetBuilder::new();
    for pattern in patterns {
        set.add(
            GlobBuilder::new(&pattern)
                .literal_separator(true)
                .case_insensitive(any_case)
                .build()?,
        );
    }
    Ok(set.build()?)
}

/// Takes out `..` as Node does, without looking at the disk.
fn tidy(path: &Path) -> PathBuf {
    let mut tidy = PathBuf::new();
    for component in path.components() {
        match component {
            Component::ParentDir => drop(tidy.pop()),
            other => tidy.push(other),
        }
    }
    tidy
}

fn refusal(cause: &str, path: &Path, advice: &str) -> Event {
    let path = untrusted(tidy(path).as_os_str().as_encoded_bytes());
    let message = format!("{cause} {path}.{advice}");
    let event = Event::refused(Mode::Enforce, Reason::DeniedByRule.into()).message(message);
    Event { path: Some(path), ..event }
}
