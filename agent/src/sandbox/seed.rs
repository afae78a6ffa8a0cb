//! Brings a private copy up to date with the real login and history, and loses nothing made inside.
//!
//! Sandboxes write to the copy, perhaps at this moment, so no symlink in it is ever followed.

use std::fs::{self, File, Metadata, Permissions};
use std::io::{self, Read};
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};

use tempfile::NamedTempFile;

use super::credentials::is_login;
use super::mounts::locate;
use super::paths::{children, within};
use super::state::{make_directory, rename_aside};

/// A file in the copy, whose time is when the last whole seeding began.
const STAMP: &str = ".egresswall-seeded";

/// Seconds and nanoseconds, as files have them.
type Time = (i64, i64);

/// Seeds `copy` with these files and trees of `real`. One that was changed inside and is newer
/// outside is moved aside first, and added to `displaced`.
pub fn all(
    real: &Path,
    names: &[&String],
    copy: &Path,
    displaced: &mut Vec<PathBuf>,
) -> io::Result<()> {
    if names.is_empty() {
        return Ok(());
    }
    let directory = locate(copy)?;
    let stamp = within(&directory, STAMP.as_ref());
    let since = stamp.symlink_metadata().ok().map(|found| (found.mtime(), found.mtime_nsec()));
    let next = NamedTempFile::new_in(stamp.with_file_name(""))?;
    for name in names {
        let is_there = within(&directory, name.as_ref()).symlink_metadata().is_ok();
        seed(&real.join(name), &directory, since.filter(|_| is_there), is_login(name), displaced)?;
    }
    // Without it, what was deleted inside only comes back.
    next.persist(stamp).ok();
    Ok(())
}

/// Running sandboxes have this file mounted, so it keeps its inode.
pub fn in_place(real: &Path, copy: &Path) -> io::Result<()> {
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
/// A missing file that has been there `since` the last seeding was deleted inside, and stays so.
fn seed(
    real: &Path,
    directory: &OwnedFd,
    since: Option<Time>,
    is_login: bool,
    displaced: &mut Vec<PathBuf>,
) -> io::Result<()> {
    let (Ok(source), Some(name)) = (real.metadata(), real.file_name()) else { return Ok(()) };
    let target = within(directory, name);
    let present = target.symlink_metadata().ok();
    // A directory that is new here may have been moved in, with files that are old.
    let is_old = |since: &Time| (source.ctime(), source.ctime_nsec()) < *since;
    let since = since.filter(|since| present.is_some() || is_old(since));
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
            .try_for_each(|child| seed(&child, &inner, since, is_login, displaced));
    }
    let is_current = |present: &Metadata| {
        present.is_dir()
            || (present.mtime(), present.mtime_nsec()) >= (source.mtime(), source.mtime_nsec())
    };
    if !source.is_file() || present.as_ref().map_or(since.is_some(), is_current) {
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
    let mut draft = NamedTempFile::new_in(target.with_file_name(""))?;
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
