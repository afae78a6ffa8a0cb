//! Files that would run code outside the sandbox, or widen the next one, if the command changed them.

use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::fs::DirBuilder;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use rustix::fs::FileType;

use super::deny::Covered;
use super::git;
use super::layout::Layout;
use super::paths::{children, read_small, resolve};
use super::plan::Places;
use super::view::Cover;
use super::walk::{Entry, Harvest, walk};
use crate::policy::{FILE_NAME, directory_in, printable_path, trust_store};

/// How many levels are searched of a writable directory that is not the project, such as a whole home.
const LEVELS: usize = 3;

/// Protected in any directory.
const FILES: [&str; 16] = [
    FILE_NAME,
    ".mcp.json",
    ".envrc",
    ".devcontainer",
    ".devcontainer.json",
    ".claude.json",
    ".gitconfig",
    ".bashrc",
    ".bash_aliases",
    ".bash_login",
    ".bash_logout",
    ".bash_profile",
    ".profile",
    ".zprofile",
    ".zshenv",
    ".zshrc",
];

/// Protected in any directory of the first name.
const SETTINGS: [(&str, &[&str]); 7] = [
    (
        ".claude",
        &[
            "settings.json",
            "settings.local.json",
            "hooks",
            "agents",
            "commands",
            "skills",
            "plugins",
        ],
    ),
    (".codex", &["config.toml", "hooks.json", "hooks", "rules"]),
    (".copilot", &["settings.json", "mcp-config.json", "hooks"]),
    (".cursor", &["hooks.json", "hooks", "mcp.json", "cli.json"]),
    (".gemini", &["settings.json", ".env", "hooks", "extensions"]),
    (".github", &["hooks"]),
    (".vscode", &["launch.json", "mcp.json", "settings.json", "tasks.json"]),
];

const IN_HOME: [&str; 13] = [
    ".bashrc.d",
    ".cargo/env",
    ".config/autostart",
    ".config/direnv",
    ".config/egresswall",
    ".config/environment.d",
    ".config/fish",
    ".config/git",
    ".config/systemd",
    ".local/share/direnv",
    ".ssh",
    ".xprofile",
    ".zlogin",
];

/// Packages ship such files by the hundred, and a covered one could not be removed or updated.
pub const PACKAGES: [&str; 2] = ["node_modules", "site-packages"];

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Kind {
    Settings,
    GitConfig,
    /// Tells git where the rest of a repository is.
    GitPointer,
    /// A directory that a package's install script writes anew each time.
    Generated,
    /// A directory that was not searched.
    Skipped,
}

pub type Found = BTreeSet<(PathBuf, Kind)>;

/// Makes them read-only. `named` are the real paths in `allow_write`, which may be written after
/// all; `fixed` may never be.
pub fn cover(
    layout: &mut Layout,
    places: &Places,
    named: &[PathBuf],
    fixed: &[PathBuf],
) -> Result<(Vec<Covered>, Found)> {
    let (mut found, _) = search(roots(layout, places));
    if let Some(top) = &places.repository {
        let mut own = Vec::new();
        if !layout.is_writable(top) {
            git::protected(top, &mut own);
        }
        let global =
            [".gitconfig", ".config/git/config"].into_iter().flat_map(|name| places.in_homes(name));
        global
            .chain(["/etc/gitconfig".into()])
            .chain(["GIT_CONFIG_GLOBAL", "GIT_CONFIG_SYSTEM"].into_iter().filter_map(directory_in))
            .for_each(|file| git::referenced(top, file, &mut own));
        found.extend(own);
    }
    let settings = SETTINGS
        .iter()
        .flat_map(|(directory, names)| names.iter().map(move |name| format!("{directory}/{name}")));
    // A link there may lead into the project, as with a repository of dotfiles.
    for name in FILES.into_iter().chain(IN_HOME).map(String::from).chain(settings) {
        let paths = places.in_homes(&name).into_iter();
        let is_exposed =
            |path: &PathBuf| layout.is_writable(path) || path.symlink_metadata().is_ok();
        found.extend(paths.filter(is_exposed).map(|path| (path, Kind::Settings)));
    }
    let mut covers = Vec::new();
    for (path, kind) in
        found.iter().filter(|(path, _)| named.is_empty() || !named.contains(&resolve(path).real))
    {
        let cover = match kind {
            Kind::GitConfig => read_small(path).map_or(Cover::ReadOnly, Cover::Draft),
            Kind::Generated if path.is_dir() => Cover::Scratch,
            _ => Cover::ReadOnly,
        };
        covers.push((path.clone(), cover));
    }

    // The next run may have another XDG_STATE_HOME.
    for store in places.in_homes(".local/state/egresswall/trust").into_iter().chain([trust_store()])
    {
        let resolved = resolve(&store);
        if layout.is_writable(&resolved.real) {
            let made = DirBuilder::new().recursive(true).mode(0o700).create(&resolved.real);
            made.with_context(|| {
                format!(
                    "cannot make {}, to keep the command from making it",
                    printable_path(&store)
                )
            })?;
        }
        covers.push((store, Cover::ReadOnly));
    }
    // Elsewhere, the second name that a build leaves for a program would be searched for at each start.
    let program = std::env::current_exe().into_iter().filter(|program| layout.is_writable(program));
    let own = program.chain(["/etc/egresswall".into()]);
    let fixed = fixed
        .iter()
        .map(|path| places.working.join(path))
        .filter(|path| path.is_file() || !path.exists());
    covers.extend(own.chain(fixed).map(|path| (path, Cover::ReadOnly)));

    let lay = |(path, cover): (PathBuf, Cover)| {
        // What is in a tool's private copy is that tool's to change.
        let is_shown = layout.shows(&resolve(&path).real);
        let path = is_shown.then(|| layout.cover(&path, cover.clone(), None))??;
        Some(Covered { path, cover, depth: 1 })
    };
    Ok((covers.into_iter().filter_map(lay).collect(), found))
}

/// Where they are searched for, and how many levels down.
pub fn roots(layout: &Layout, places: &Places) -> Vec<(PathBuf, usize)> {
    let is_project = |root: &Path| root == places.working && !places.holds_home(root);
    let levels = |root: &Path| if is_project(root) { usize::MAX } else { LEVELS };
    layout.writable_roots().map(|root| (root.clone(), levels(root))).collect()
}

/// Finds them in each root, down to its number of levels. Some of the paths need not exist.
/// Also gives the directories that were skipped.
pub fn search(roots: Vec<(PathBuf, usize)>) -> (Found, Vec<PathBuf>) {
    let (skipped, found): (Found, Found) =
        gather(walk(roots, visit)).partition(|(_, kind)| *kind == Kind::Skipped);
    (found, skipped.into_iter().map(|(path, _)| path).collect())
}

/// Finds only repositories, and skips nothing.
pub fn search_for_repositories(roots: Vec<PathBuf>) -> impl Iterator<Item = (PathBuf, Kind)> {
    gather(walk(roots.into_iter().map(|root| (root, ())), |entry, (), harvest| {
        if entry.name == ".git" {
            git::protected(entry.directory, &mut harvest.found);
        } else if entry.kind == FileType::Directory {
            harvest.enter.push((entry.path(), ()));
        }
    }))
}

fn gather<S>(harvest: Harvest<S, (PathBuf, Kind)>) -> impl Iterator<Item = (PathBuf, Kind)> {
    // Its owner could open it up again, with something inside.
    let closed = harvest.closed.into_iter().filter(|(path, _)| is_ours(path));
    harvest.found.into_iter().chain(closed.map(|(path, _)| (path, Kind::Settings)))
}

fn is_ours(path: &Path) -> bool {
    rustix::fs::stat(path).is_ok_and(|stat| stat.st_uid == rustix::process::getuid().as_raw())
}

fn visit(entry: &Entry<'_>, &levels: &usize, harvest: &mut Harvest<usize, (PathBuf, Kind)>) {
    let is = |name: &str| entry.name == OsStr::new(name);
    if is(".git") {
        return git::protected(entry.directory, &mut harvest.found);
    }
    if is("HEAD") && git::is_store(entry.directory) {
        git::protected_in_store(entry.directory, &mut harvest.found);
    } else if is(FILE_NAME) || entry.name.as_encoded_bytes().starts_with(b".") {
        if FILES.into_iter().any(is) {
            harvest.found.push((entry.path(), Kind::Settings));
        } else if let Some((_, names)) = SETTINGS.iter().find(|(directory, _)| is(directory)) {
            let paths = names.iter().map(|name| entry.path().join(name));
            let may_exist = |path: &PathBuf| path.is_symlink() || path.try_exists().unwrap_or(true);
            harvest.found.extend(paths.filter(may_exist).map(|path| (path, Kind::Settings)));
        } else if is(".husky") {
            let kind =
                |path: &Path| if path.ends_with("_") { Kind::Generated } else { Kind::Settings };
            harvest.found.extend(children(&entry.path()).map(|path| (path.clone(), kind(&path))));
        }
    }
    let is_skipped =
        || PACKAGES.into_iter().any(is) || (is("objects") && git::is_store(entry.directory));
    match entry.kind == FileType::Directory && levels > 1 {
        true if is_skipped() => harvest.found.push((entry.path(), Kind::Skipped)),
        true => harvest.enter.push((entry.path(), levels - 1)),
        false => {}
    }
}
