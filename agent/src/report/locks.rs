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
const SOURCE_KEYS: &[&str] = &[
    "resolved",
    "resolution",
    "source",
    "remote",
    "tarball",
    "url =",
    "{ url =",
    "--index-url",
    "--extra-index-url",
    "-i ",
    "git+",
    "-e git+",
];

fn preset_for(file: &str) -> Option<Preset> {
    let name = match file {
        "package-lock.json"
        | "npm-shrinkwrap.json"
        | "yarn.lock"
        | "pnpm-lock.yaml"
        | "bun.lock"
        | "bun.lockb"
        | "package.json" => "npm",
        "uv.lock" | "poetry.lock" | "pdm.lock" | "Pipfile.lock" | "pylock.toml"
        | "pyproject.toml" => "pypi",
        _ if file.starts_with("requirements") && file.ends_with(".txt") => "pypi",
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
    let shown = |path: &Path| path.strip_prefix(project).unwrap_or(path).display().to_string();
    let mut hosts = BTreeMap::new();
    for (path, preset) in &files {
        draft.preset(*preset, &shown(path));
        let mut bytes = Vec::new();
        match File::open(path).and_then(|file| file.take(LARGEST_FILE).read_to_end(&mut bytes)) {
            Ok(_) => sources(&String::from_utf8_lossy(&bytes)).for_each(|source| {
                hosts.entry(source.rule()).or_insert_with(|| (source, shown(path)));
            }),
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

pub(super) fn sources(text: &str) -> impl Iterator<Item = Destination> {
    text.lines().filter_map(|line| {
        let line = line.trim_start_matches([' ', '\t', '"', '\u{feff}']);
        SOURCE_KEYS.iter().find(|key| line.starts_with(*key))?;
        // Cargo's name for crates.io, which it does not contact.
        if line.contains("github.com/rust-lang/crates.io-index") {
            return None;
        }
        let start = ["https://", "http://", "ssh://"].iter().filter_map(|s| line.find(s)).min()?;
        let url = line[start..].split(['"', '\'', ' ', '\t', ',', '}']).next()?;
        let origin: Vec<_> = url.splitn(4, '/').take(3).collect();
        Destination::parse(&origin.join("/")).ok()
    })
}
