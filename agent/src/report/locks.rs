//! Chooses presets by a project's lock files. Anyone may have written those, so a host that one
//! names is only pointed out.

use std::collections::{BTreeMap, VecDeque};
use std::fs::{self, File};
use std::io::Read;
use std::path::{Path, PathBuf};

use super::draft::Draft;
use crate::policy::{Destination, Preset};

const DEEPEST: usize = 3;
const MOST_DIRECTORIES: usize = 10_000;
const LARGEST_FILE: u64 = 64 << 20;
const MOST_HOSTS: usize = 50;
const NOT_THE_PROJECTS: &[&str] = &[
    "build",
    "dist",
    "fixtures",
    "node_modules",
    "target",
    "testdata",
    "third_party",
    "vendor",
    "venv",
];
/// A URL is a download if its line starts with one of these. Others are home pages and the like.
const SOURCE_KEYS: &[&str] = &["resolved", "resolution", "source", "remote", "tarball", "url ="];
/// The same, anywhere in a line.
const INLINE_KEYS: &[&str] = &["{ url =", "{url =", "git = ", "git: "];

fn is_requirements(file: &str) -> bool {
    file.starts_with("requirements") && file.ends_with(".txt")
}

fn is_pylock(file: &str) -> bool {
    file.starts_with("pylock.") && file.ends_with(".toml")
}

fn preset_for(file: &str) -> Option<Preset> {
    let name = match file {
        "package-lock.json"
        | "npm-shrinkwrap.json"
        | "yarn.lock"
        | "pnpm-lock.yaml"
        | "bun.lock"
        | "bun.lockb"
        | "package.json" => "npm",
        "uv.lock" | "poetry.lock" | "pdm.lock" | "Pipfile.lock" | "pyproject.toml" => "pypi",
        _ if is_requirements(file) || is_pylock(file) => "pypi",
        "Cargo.lock" | "Cargo.toml" => "cargo",
        "go.sum" | "go.mod" => "go",
        "Gemfile.lock" | "Gemfile" => "rubygems",
        "pom.xml" | "gradle.lockfile" | "build.gradle" | "build.gradle.kts" => "maven",
        _ => return None,
    };
    Preset::named(name).ok()
}

pub fn add_lock_files(draft: &mut Draft, project: &Path) {
    let files = find(project);
    let shown = |path: &Path| path.trim_prefix(project).display().to_string();
    let mut hosts = BTreeMap::new();
    for (path, preset) in &files {
        draft.preset(*preset, &shown(path));
        let mut bytes = Vec::new();
        match File::open(path).and_then(|file| file.take(LARGEST_FILE).read_to_end(&mut bytes)) {
            Ok(_) => {
                let file = path.file_name().unwrap_or_default().to_string_lossy();
                // Without its zeros, the UTF-16 that PowerShell writes has the same URLs.
                bytes.retain(|&byte| byte != 0);
                for source in sources(&file, &String::from_utf8_lossy(&bytes)) {
                    hosts.entry(source.rule()).or_insert_with(|| (source, shown(path)));
                }
            }
            Err(error) => draft.note(format!("{} cannot be read: {error}.", shown(path))),
        }
    }
    let presets = draft.by_presets();
    hosts.retain(|_, (source, _)| source.decide(&presets.network).is_err());
    for (rule, (_, file)) in hosts.iter().take(MOST_HOSTS) {
        draft.note(format!("{file} downloads from \"{rule}\". Allow it if you trust it."));
    }
    if let Some(more @ 1..) = hosts.len().checked_sub(MOST_HOSTS) {
        draft.note(format!("The lock files name {}.", super::counted(more, "more host")));
    }
}

/// The nearest first.
fn find(project: &Path) -> Vec<(PathBuf, Preset)> {
    let (mut found, mut open) = (Vec::new(), VecDeque::from([(project.to_owned(), 0)]));
    for _ in 0..MOST_DIRECTORIES {
        let Some((directory, depth)) = open.pop_front() else { break };
        let mut entries: Vec<_> = fs::read_dir(directory).into_iter().flatten().flatten().collect();
        entries.sort_by_key(fs::DirEntry::file_name);
        for entry in entries {
            let name = entry.file_name();
            let name = name.to_string_lossy();
            if !entry.file_type().is_ok_and(|kind| kind.is_dir()) {
                let preset = preset_for(&name).filter(|_| entry.path().is_file());
                found.extend(preset.map(|preset| (entry.path(), preset)));
            } else if depth < DEEPEST
                && !name.starts_with('.')
                && !NOT_THE_PROJECTS.contains(&&*name)
            {
                open.push_back((entry.path(), depth + 1));
            }
        }
    }
    found
}

/// The hosts that a file of this name downloads from.
pub(super) fn sources(file: &str, text: &str) -> impl Iterator<Item = Destination> {
    let has_only_downloads = matches!(file, "Pipfile.lock" | "bun.lock" | "uv.lock")
        || is_requirements(file)
        || is_pylock(file);
    let is_download = move |line: &&str| {
        has_only_downloads
            || SOURCE_KEYS.iter().any(|key| line.starts_with(key))
            || INLINE_KEYS.iter().any(|key| line.contains(key))
            || (file == "pyproject.toml" && line.contains(" @ "))
    };
    let lines = text.lines().filter(|line| line.contains("://")).map(|line| {
        let line = line.trim_start_matches([' ', '\t', '"', '\u{feff}', '\u{fffd}']);
        let is_comment = |at: &usize| *at == 0 || line[..*at].ends_with([' ', '\t']);
        &line[..line.match_indices('#').map(|(at, _)| at).find(is_comment).unwrap_or(line.len())]
    });
    // Cargo's name for crates.io, which it does not contact.
    let lines = lines.filter(|line| !line.contains("github.com/rust-lang/crates.io-index"));
    lines.filter(is_download).flat_map(origins)
}

fn origins(line: &str) -> impl Iterator<Item = Destination> {
    line.match_indices("://").filter_map(|(at, _)| {
        let scheme = ["https", "http", "ssh"].into_iter().find(|end| line[..at].ends_with(end))?;
        let authority = line[at + 3..].split(['/', '"', '\'', ' ', '\t']).next()?;
        // A user name may be a variable, as in `${TOKEN}@`.
        let host = authority.rsplit('@').next()?.split([',', '}', ';', '\\']).next()?;
        Destination::parse(&format!("{scheme}://{host}")).ok()
    })
}
