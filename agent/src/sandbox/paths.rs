//! Follows a path as the kernel does, and remembers the way.

use std::ffi::OsStr;
use std::fs;
use std::io::{ErrorKind, Read};
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Component, Path, PathBuf};

use rustix::fs::{CWD, Mode, OFlags, ResolveFlags, openat2};
use rustix::io::Errno;

/// The kernel's own limit.
const MOST_LINKS: usize = 40;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum End {
    Found,
    Missing,
    /// A directory on the way cannot be entered. Its owner could change that at any time.
    Blocked,
}

#[derive(Debug)]
pub struct Resolved {
    /// Passes through no symlink. If the way is blocked, this is the directory that blocks it.
    pub real: PathBuf,
    pub end: End,
    /// Each symlink on the way, with its text.
    pub links: Vec<(PathBuf, PathBuf)>,
}

impl Resolved {
    pub fn found(self) -> Option<Self> {
        (self.end == End::Found).then_some(self)
    }
}

/// `path` is absolute.
pub fn resolve(path: &Path) -> Resolved {
    // Most paths hold no symlink, and the kernel can say so in one call.
    let plain = match openat2(
        CWD,
        path,
        OFlags::PATH | OFlags::CLOEXEC,
        Mode::empty(),
        ResolveFlags::NO_SYMLINKS,
    ) {
        Ok(_) => Some(End::Found),
        Err(Errno::NOENT) => Some(End::Missing),
        Err(_) => None,
    };
    if let Some(end) = plain.filter(|_| path.has_root() && path.iter().all(|part| part != "..")) {
        return Resolved { real: path.components().collect(), end, links: Vec::new() };
    }
    let mut resolved = Resolved { real: "/".into(), end: End::Found, links: Vec::new() };
    follow(&mut resolved, path);
    resolved
}

fn follow(so_far: &mut Resolved, path: &Path) {
    for component in path.components() {
        match component {
            _ if so_far.end == End::Blocked => return,
            Component::RootDir => so_far.real = "/".into(),
            Component::ParentDir => drop(so_far.real.pop()),
            Component::Normal(name) => {
                so_far.real.push(name);
                if so_far.end == End::Found {
                    step(so_far);
                }
            }
            Component::CurDir | Component::Prefix(_) => {}
        }
    }
}

fn step(so_far: &mut Resolved) {
    match fs::read_link(&so_far.real) {
        Ok(text) if so_far.links.len() < MOST_LINKS => {
            so_far.links.push((so_far.real.clone(), text.clone()));
            so_far.real.pop();
            follow(so_far, &text);
        }
        Err(error) if error.kind() == ErrorKind::InvalidInput => {}
        Err(error) if error.kind() == ErrorKind::PermissionDenied => {
            so_far.real.pop();
            so_far.end = End::Blocked;
        }
        _ => so_far.end = End::Missing,
    }
}

/// The entries of a directory, or none if it cannot be listed.
pub fn children(directory: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    fs::read_dir(directory).into_iter().flatten().flatten().map(|entry| entry.path())
}

/// A path to `name` in an open directory, wherever that is by now.
pub fn within(directory: &OwnedFd, name: &OsStr) -> PathBuf {
    Path::new("/proc/self/fd").join(directory.as_raw_fd().to_string()).join(name)
}

/// A small regular file. A sandbox may have left a pipe or something endless in its place.
pub fn read_small(path: &Path) -> Option<Vec<u8>> {
    const LARGEST: u64 = 1 << 20;
    let is_small = |metadata: fs::Metadata| metadata.is_file() && metadata.len() <= LARGEST;
    fs::metadata(path).is_ok_and(is_small).then_some(())?;
    let file = fs::File::options().read(true).custom_flags(libc::O_NONBLOCK).open(path).ok()?;
    let mut bytes = Vec::new();
    file.take(LARGEST).read_to_end(&mut bytes).ok()?;
    Some(bytes)
}
