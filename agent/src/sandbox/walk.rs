//! Lists large trees quickly: on every core, and with no `stat` for each file.

use std::ffi::OsStr;
use std::mem::MaybeUninit;
use std::os::fd::BorrowedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;

use rustix::fs::{AtFlags, CWD, FileType, Mode, OFlags, RawDir, statat};
use rustix::io::Errno;

/// Fewer directories than this are not worth a thread.
const DIRECTORIES_PER_THREAD: usize = 64;
const MOST_THREADS: usize = 8;

pub struct Entry<'a> {
    pub directory: &'a Path,
    pub name: &'a OsStr,
    pub kind: FileType,
    pub inode: u64,
}

impl Entry<'_> {
    pub fn path(&self) -> PathBuf {
        self.directory.join(self.name)
    }
}

/// What a visit gives: further directories, each with a state `S`, and results.
pub struct Harvest<S, T> {
    pub enter: Vec<(PathBuf, S)>,
    pub found: Vec<T>,
    /// Directories that exist and could not be listed.
    pub closed: Vec<(PathBuf, S)>,
}

impl<S, T> Harvest<S, T> {
    fn new() -> Self {
        Self { enter: Vec::new(), found: Vec::new(), closed: Vec::new() }
    }

    fn add(&mut self, other: Self) {
        self.enter.extend(other.enter);
        self.found.extend(other.found);
        self.closed.extend(other.closed);
    }
}

/// Visits each entry of `roots` and of every directory that a visit asks to enter. All threads
/// have ended when this returns.
pub fn walk<S: Clone + Send + Sync, T: Send>(
    roots: impl IntoIterator<Item = (PathBuf, S)>,
    visit: impl Fn(&Entry<'_>, &S, &mut Harvest<S, T>) + Sync,
) -> Harvest<S, T> {
    let mut all = Harvest::new();
    all.enter.extend(roots);
    while !all.enter.is_empty() {
        let level = std::mem::take(&mut all.enter);
        let next = AtomicUsize::new(0);
        let work = || {
            let mut harvest = Harvest::new();
            let mut buffer = [MaybeUninit::uninit(); 32 * 1024];
            while let Some((directory, state)) = level.get(next.fetch_add(1, Ordering::Relaxed)) {
                match list(CWD, directory, &mut buffer, |entry| visit(entry, state, &mut harvest)) {
                    Ok(()) | Err(Errno::NOENT | Errno::NOTDIR) => {}
                    Err(_) => harvest.closed.push((directory.clone(), state.clone())),
                }
            }
            harvest
        };
        thread::scope(|scope| {
            let helpers: Vec<_> = (1..threads_for(level.len()))
                .filter_map(|_| thread::Builder::new().spawn_scoped(scope, work).ok())
                .collect();
            all.add(work());
            for helper in helpers {
                all.add(helper.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)));
            }
        });
    }
    all
}

fn threads_for(directories: usize) -> usize {
    match directories / DIRECTORIES_PER_THREAD {
        0 | 1 => 1,
        wanted => {
            thread::available_parallelism().map_or(1, usize::from).min(wanted).min(MOST_THREADS)
        }
    }
}

/// Visits each entry of `directory`, which may be relative to `base`.
pub fn list(
    base: BorrowedFd<'_>,
    directory: &Path,
    buffer: &mut [MaybeUninit<u8>],
    mut each: impl FnMut(&Entry<'_>),
) -> Result<(), Errno> {
    let fd = rustix::fs::openat(
        base,
        directory,
        OFlags::RDONLY | OFlags::DIRECTORY | OFlags::CLOEXEC,
        Mode::empty(),
    )?;
    let mut entries = RawDir::new(&fd, buffer);
    while let Some(entry) = entries.next().transpose()? {
        let name = OsStr::from_bytes(entry.file_name().to_bytes());
        if name == "." || name == ".." {
            continue;
        }
        let kind = match entry.file_type() {
            FileType::Unknown => match statat(&fd, name, AtFlags::SYMLINK_NOFOLLOW) {
                Err(Errno::NOENT) => continue,
                stat => FileType::from_raw_mode(stat?.st_mode),
            },
            kind => kind,
        };
        each(&Entry { directory, name, kind, inode: entry.ino() });
    }
    Ok(())
}
