//! Private copies of tools' state and caches, so that nothing planted there runs outside.
//!
//! Sandboxes write to the copies, perhaps at this moment, so no symlink in one is ever followed.

use std::ffi::{OsStr, OsString};
use std::fs::{self, DirBuilder, File};
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use data_encoding::HEXLOWER;
use sha2::{Digest, Sha256};

use super::layout::Layout;
use super::mounts::locate;
use super::paths::{End, resolve};
use super::plan::Places;
use super::seed;
use super::view::{Cover, Source};
use crate::policy::{State, printable_path, trust_store};

/// Where the copies are kept.
fn store() -> PathBuf {
    trust_store().with_file_name("state")
}

/// Stands a private copy at each state's path, unless `allow_write` names the real one.
/// Gives the settings that the host lacks, each as the command sees it and as it is in the copy.
pub fn mount(
    layout: &mut Layout,
    states: &[State],
    places: &Places,
    named: &[PathBuf],
) -> Result<Vec<(PathBuf, PathBuf)>> {
    let mut lacking = Vec::new();
    for state in states {
        let real = resolve(&state.path).real;
        let is_in_project =
            real.starts_with(&places.working) && !places.holds_home(&places.working);
        if is_in_project || named.contains(&real) {
            // The login is the agent's to read there too, but not what it may have linked to.
            let seeds =
                state.seed.iter().map(|name| real.join(name)).filter(|seed| !seed.is_symlink());
            layout.aliases.extend(seeds.map(|seed| (seed.clone(), seed)));
            continue;
        }
        let shown = printable_path(&state.path);
        let copy = match make_both(state, &real, places) {
            Ok(copy) => copy,
            Err(error) => {
                // Where the real one is writable it must not stand in for the copy.
                layout.cover(&state.path, Cover::ReadOnly, None);
                layout.hints.push(format!(
                    "{shown} was read-only, because its private copy could not be made: {error}."
                ));
                continue;
            }
        };
        let failed = || {
            format!("cannot prepare the private copy of {shown}; delete {}", printable_path(&copy))
        };
        let resolved = resolve(&state.path);
        resolved
            .links
            .iter()
            .map(|(link, _)| link.as_path())
            .chain(real.parent())
            .for_each(|step| layout.pin(step));
        layout.mount(&resolved, Source::Writable(copy.clone()));
        if state.file {
            seed::in_place(&real, &copy).with_context(failed)?;
            continue;
        }
        let (shared, own): (Vec<_>, Vec<_>) =
            state.seed.iter().partition(|name| state.shared.contains(name));
        seed::all(&real, &own, &copy, &mut layout.displaced).with_context(failed)?;
        if !state.shared.is_empty() {
            let common = share(layout, state, &real, &copy).with_context(failed)?;
            seed::all(&real, &shared, &common, &mut layout.displaced).with_context(failed)?;
        }
        for name in &state.seed {
            layout.aliases.push((real.join(name), resolve(&real.join(name)).real));
        }
        for name in &state.read_only {
            let (inside, source) = (real.join(name), resolve(&real.join(name)).found());
            clear(&copy.join(name), source.as_ref().map(|source| source.real.is_dir()))
                .with_context(failed)?;
            match source {
                Some(source) => {
                    if layout.is_writable(&source.real) {
                        layout.cover(&inside, Cover::ReadOnly, None);
                    }
                    layout.aliases.push((inside.clone(), source.real.clone()));
                    layout.mounts.entry(inside).or_insert(Source::ReadOnly(source.real));
                }
                None => lacking.push((inside, copy.join(name))),
            }
        }
    }
    Ok(lacking)
}

/// The copies hold logins, and are for the sandboxes that have their preset.
pub fn hide_store(layout: &mut Layout, places: &Places) -> Result<()> {
    // Another run may have no XDG_STATE_HOME.
    for store in places.in_homes(".local/state/egresswall/state").into_iter().chain([store()]) {
        if layout.is_writable(&resolve(&store).real) {
            make_directory(&store)
                .with_context(|| format!("cannot make {}", printable_path(&store)))?;
        }
        layout.cover(&store, Cover::Hidden, None);
    }
    Ok(())
}

/// Makes the copy, and the real path too, since a mount needs something to stand on.
fn make_both(state: &State, real: &Path, places: &Places) -> io::Result<PathBuf> {
    // What one project plants must not run under another's policy. A login is shared all the same
    // where a refresh in one copy would retire the token in the others.
    let project = (state.seed.is_empty() || !state.shared.is_empty())
        .then(|| places.projects().next().unwrap_or_else(|| places.working.clone()));
    let parent = place_of_copy(state, project.as_deref());
    make_directory(&parent)?;
    let copy = parent.canonicalize()?.join(label(real));
    for path in [&copy, real] {
        match (resolve(path).end, state.file) {
            (End::Found, _) => {}
            (_, false) => make_directory(path)?,
            // The only such files are JSON, and an empty one would count as damaged.
            (_, true) => {
                let mut file = File::options()
                    .write(true)
                    .create(true)
                    .truncate(false)
                    .mode(0o600)
                    .open(path)?;
                io::Write::write_all(&mut file, b"{}\n")?;
                file.set_modified(std::time::UNIX_EPOCH)?;
            }
        }
    }
    Ok(copy)
}

/// Mounts directories of the copy that all projects share on a project's own. Gives the former.
fn share(layout: &mut Layout, state: &State, real: &Path, own: &Path) -> io::Result<PathBuf> {
    let parent = place_of_copy(state, None);
    make_directory(&parent)?;
    let common = parent.canonicalize()?.join(label(real));
    for name in &state.shared {
        let directory = common.join(name);
        if directory.symlink_metadata().is_ok_and(|found| !found.is_dir()) {
            set_aside(&directory)?;
        }
        make_directory(&directory)?;
        clear(&own.join(name), Some(true))?;
        layout.mounts.insert(real.join(name), Source::Writable(directory));
    }
    Ok(common)
}

/// The directory that holds a project's copy, or the one that all share.
fn place_of_copy(state: &State, project: Option<&Path>) -> PathBuf {
    store().join(label(project.unwrap_or(Path::new("shared")))).join(&state.name)
}

/// A name for `path` that is its alone, and that a person can recognise.
fn label(path: &Path) -> String {
    let hash = HEXLOWER.encode(&Sha256::digest(path.as_os_str().as_bytes())[..8]);
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    format!("{:.40}-{hash}", name.trim_start_matches('.'))
}

pub(super) fn make_directory(path: &Path) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(path)
}

/// Leaves nothing at `path` but an empty mount point of the kind wanted. Anything else was made by
/// a sandbox, and is moved aside so that it steers no later one. Gives where it went.
pub fn clear(path: &Path, wants_directory: Option<bool>) -> io::Result<Option<PathBuf>> {
    let Ok(present) = path.symlink_metadata() else { return Ok(None) };
    let is_empty = if present.is_dir() {
        path.read_dir().is_ok_and(|mut entries| entries.next().is_none())
    } else {
        present.is_file() && present.len() == 0
    };
    match (is_empty, present.is_dir()) {
        (true, is_directory) if wants_directory == Some(is_directory) => Ok(None),
        (true, true) => fs::remove_dir(path).map(|()| None),
        (true, false) => fs::remove_file(path).map(|()| None),
        (false, _) => set_aside(path).map(Some),
    }
}

/// Renames `path` to a name that no tool reads.
pub fn set_aside(path: &Path) -> io::Result<PathBuf> {
    let parent = locate(path.parent().unwrap_or(path))?;
    Ok(path.with_file_name(rename_aside(&parent, path.file_name().unwrap_or_default())?))
}

pub(super) fn rename_aside(directory: &OwnedFd, name: &OsStr) -> io::Result<OsString> {
    let mut aside = name.to_owned();
    aside.push(format!(".ignored-{}", jiff::Timestamp::now().as_microsecond()));
    rustix::fs::renameat(directory, name, directory, &aside)?;
    Ok(aside)
}
