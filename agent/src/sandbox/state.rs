//! Private copies of tools' state and caches, so that nothing planted there runs outside.
//!
//! Sandboxes write to the copies, perhaps at this moment, so no symlink in one is ever followed.

use std::ffi::{OsStr, OsString};
use std::fs::{self, DirBuilder, File, Metadata, Permissions};
use std::io::{self, Read};
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use data_encoding::HEXLOWER;
use sha2::{Digest, Sha256};

use super::credentials::is_login;
use super::layout::Layout;
use super::mounts::locate;
use super::paths::{End, children, resolve, within};
use super::plan::Places;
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
            seed_in_place(&real, &copy).with_context(failed)?;
            continue;
        }
        let directory = locate(&copy).with_context(failed)?;
        // Earlier releases had one copy for all projects, and its conversations must not vanish.
        let is_new = state.per_project && children(&copy).next().is_none();
        let former = is_new.then(|| place_of_copy(state, None).join(label(&real)));
        for name in &state.seed {
            let former = former.iter().map(|former| former.join(name));
            for source in former.filter(|path| !path.is_symlink()).chain([real.join(name)]) {
                seed(&source, &directory, is_login(name), &mut layout.displaced)
                    .with_context(failed)?;
            }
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
    let project = (state.per_project || state.seed.is_empty())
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

fn make_directory(path: &Path) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(path)
}

/// Running sandboxes have this file mounted, so it keeps its inode.
fn seed_in_place(real: &Path, copy: &Path) -> io::Result<()> {
    let mut source = File::open(real)?;
    let modified = source.metadata()?.modified()?;
    if copy.metadata()?.modified()? < modified {
        let mut target = File::create(copy)?;
        io::copy(&mut source, &mut target)?;
        target.set_modified(modified)?;
    }
    Ok(())
}

/// Copies the file or tree `real` into `directory`, where that lacks it or has an older one.
/// One that was changed inside is moved aside first, and added to `displaced`.
fn seed(
    real: &Path,
    directory: &OwnedFd,
    is_login: bool,
    displaced: &mut Vec<PathBuf>,
) -> io::Result<()> {
    let (Ok(source), Some(name)) = (real.metadata(), real.file_name()) else { return Ok(()) };
    let target = within(directory, name);
    let present = target.symlink_metadata().ok();
    if source.is_dir() {
        if present.is_none() {
            make_directory(&target)?;
        }
        let flags = libc::O_PATH | libc::O_DIRECTORY | libc::O_NOFOLLOW;
        let Ok(inner) = File::options().read(true).custom_flags(flags).open(&target) else {
            return Ok(());
        };
        let inner = inner.into();
        return children(real)
            .filter(|child| !child.is_symlink())
            .try_for_each(|child| seed(&child, &inner, is_login, displaced));
    }
    let is_current = |present: &Metadata| {
        present.is_dir()
            || (present.mtime(), present.mtime_nsec()) >= (source.mtime(), source.mtime_nsec())
    };
    if !source.is_file() || present.as_ref().is_some_and(is_current) {
        return Ok(());
    }
    if let Some(present) = present.filter(Metadata::is_file)
        && !is_login
        && !is_start_of(&target, real)?
    {
        if is_log(real) {
            return Ok(());
        }
        if !is_as_seeded(&present) {
            let place = fs::read_link(format!("/proc/self/fd/{}", directory.as_raw_fd()))?;
            match rename_aside(directory, name) {
                // Another run that starts now has got there first.
                Err(error) if error.kind() == io::ErrorKind::NotFound => {}
                aside => displaced.push(place.join(aside?)),
            }
        }
    }
    let mut draft = tempfile::NamedTempFile::new_in(target.with_file_name(""))?;
    io::copy(&mut File::open(real)?, draft.as_file_mut())?;
    draft.as_file().set_permissions(Permissions::from_mode(source.mode() & 0o700))?;
    draft.as_file().set_modified(source.modified()?)?;
    Ok(draft.persist(target).map(drop)?)
}

/// A seed bears its source's time, which lies before its own birth until something writes to it.
fn is_as_seeded(copy: &Metadata) -> bool {
    matches!((copy.modified(), copy.created()), (Ok(written), Ok(born)) if written < born)
}

/// A history that has grown inside must not be replaced by the one from outside.
fn is_log(path: &Path) -> bool {
    path.extension().is_some_and(|extension| extension == "jsonl")
}

fn is_start_of(copy: &Path, real: &Path) -> io::Result<bool> {
    let mut copy =
        File::options().read(true).custom_flags(libc::O_NOFOLLOW | libc::O_NONBLOCK).open(copy)?;
    let mut real = File::open(real)?;
    let (mut ours, mut theirs) = (vec![0; 64 * 1024], vec![0; 64 * 1024]);
    loop {
        let length = copy.read(&mut ours)?;
        if length == 0
            || real.read_exact(&mut theirs[..length]).is_err()
            || ours[..length] != theirs[..length]
        {
            return Ok(length == 0);
        }
    }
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

fn rename_aside(directory: &OwnedFd, name: &OsStr) -> io::Result<OsString> {
    let mut aside = name.to_owned();
    aside.push(format!(".ignored-{}", jiff::Timestamp::now().as_microsecond()));
    rustix::fs::renameat(directory, name, directory, &aside)?;
    Ok(aside)
}
