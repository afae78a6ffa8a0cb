//! Brings a private copy up to date with the real login and history, and loses nothing made inside.
//!
//! Sandboxes write to the copy, perhaps at this moment, so no symlink in it is ever followed.

use std::fs::{self, File, Metadata, Permissions};
use std::io::{self, Read, Write};
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};

use foldhash::HashSet;
use sha2::{Digest, Sha256};
use tempfile::NamedTempFile;

use super::credentials::is_login;
use super::mounts::locate;
use super::paths::{children, within};
use super::state::{make_directory, rename_aside};

/// A file in the copy that lists the real files as they were at the last seeding.
const LEDGER: &str = ".egresswall-seeded";
/// Room for four million files. A sandbox may have left anything in its place.
const LARGEST_LEDGER: u64 = 64 << 20;

/// Stands for a real file's path and time of change.
type Mark = [u8; 16];

/// Tells a file that was deleted inside from one that was never copied.
struct Ledger {
    last: HashSet<Mark>,
    next: HashSet<Mark>,
}

impl Ledger {
    fn read(path: &Path) -> Self {
        let mut bytes = Vec::new();
        // Without it, what was deleted inside only comes back.
        open_plain(path).and_then(|file| file.take(LARGEST_LEDGER).read_to_end(&mut bytes)).ok();
        Self { last: bytes.as_chunks().0.iter().copied().collect(), next: HashSet::default() }
    }

    /// Gives whether the last seeding saw this file, unchanged.
    fn enter(&mut self, real: &Path, source: &Metadata) -> bool {
        let time = [source.mtime(), source.mtime_nsec()].map(i64::to_le_bytes);
        let hash = Sha256::new_with_prefix(time.as_flattened());
        let hash = hash.chain_update(real.as_os_str().as_bytes()).finalize();
        let mark = std::array::from_fn(|index| hash[index]);
        self.next.insert(mark);
        self.last.contains(&mark)
    }

    fn save(&self, path: &Path) -> io::Result<()> {
        if self.next != self.last {
            let mut draft = NamedTempFile::new_in(path.with_file_name(""))?;
            draft.write_all(Vec::from_iter(self.next.iter().copied()).as_flattened())?;
            // A directory may be in the way.
            draft.persist(path).ok();
        }
        Ok(())
    }
}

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
    let path = within(&directory, LEDGER.as_ref());
    let mut ledger = Ledger::read(&path);
    for name in names {
        seed(&real.join(name), &directory, &mut ledger, is_login(name), displaced)?;
    }
    ledger.save(&path)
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
/// A missing file that the last seeding saw was deleted inside, and stays so unless it is a login.
fn seed(
    real: &Path,
    directory: &OwnedFd,
    ledger: &mut Ledger,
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
            .try_for_each(|child| seed(&child, &inner, ledger, is_login, displaced));
    }
    let is_current = |present: &Metadata| {
        present.is_dir()
            || (present.mtime(), present.mtime_nsec()) >= (source.mtime(), source.mtime_nsec())
    };
    let was_seen = !is_login && ledger.enter(real, &source);
    if !source.is_file() || present.as_ref().map_or(was_seen, is_current) {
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

/// Follows no symlink, and waits for no pipe.
fn open_plain(path: &Path) -> io::Result<File> {
    File::options().read(true).custom_flags(libc::O_NOFOLLOW | libc::O_NONBLOCK).open(path)
}

fn is_start_of(copy: &Path, real: &Path) -> io::Result<bool> {
    let mut copy = open_plain(copy)?;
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
