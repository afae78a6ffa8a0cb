//! Stand-ins for the read-only directories that hold secrets.
//!
//! The kernel drops a mount when its file is replaced from outside, as git and agents do whenever
//! they store a token, and no mount can cover a file that is yet to be made. So the command gets a
//! directory of init's making, in which each of the other entries is the host's own, by a mount.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::{CString, OsStr, OsString};
use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use rustix::fs::{AtFlags, FileType, Mode, Stat, fstat};
use rustix::mount::{MoveMountFlags, OpenTreeFlags, UnmountFlags};

use super::credentials::is_private_key;
use super::layout::Layout;
use super::mounts::{READ_ONLY, copy_of, locate, place, tmpfs};
use super::paths::within;
use super::plan::Places;
use super::view::{Cover, Source, View};
use super::walk::list;

/// Each entry is a mount. Past these limits, a secret has only its cover.
const MOST_DIRECTORIES: usize = 64;
const MOST_ENTRIES: usize = 1000;

/// A new entry is shown once it has lasted this long, since a secret is first written under another name.
const SETTLING: Duration = Duration::from_millis(200);

/// The sandbox's CA is laid over parts of the first, and programs ask what file system the second is.
const NEVER: [&str; 2] = ["/etc", "/sys"];

/// The directories to mirror: for each secret, the nearest that exists.
pub fn choose(layout: &Layout, places: &Places) -> Vec<PathBuf> {
    let secrets = layout.covers.iter().filter(|(_, cover)| **cover > Cover::ReadOnly);
    let parents: BTreeSet<_> = secrets.filter_map(|(path, _)| path.parent()).collect();
    let nearest: BTreeSet<_> = (parents.into_iter())
        .filter(|parent| layout.shows(parent) && !layout.is_writable(parent))
        .filter_map(|parent| parent.ancestors().find(|above| above.is_dir()))
        .filter(|path| path.parent().is_some() && !NEVER.iter().any(|top| path.starts_with(top)))
        // git looks no further for its repository where the file system changes.
        .filter(|path| places.checkout_of(path).is_none())
        .collect();
    let mut chosen: Vec<_> = nearest.into_iter().map(PathBuf::from).collect();
    chosen.sort_by_key(|path| path.components().count());
    chosen.truncate(MOST_DIRECTORIES);
    chosen
}

/// The kind and inode of each name.
type Entries = BTreeMap<OsString, (FileType, u64)>;

pub struct Mirror {
    path: PathBuf,
    host: OwnedFd,
    /// The stand-in, through a mount that is writable and out of the command's reach.
    back: OwnedFd,
    /// The stand-in as the command sees it.
    front: OwnedFd,
    shown: Entries,
    /// What the last look found, and when.
    seen: Entries,
    looked: Instant,
    /// The host's directory, once two looks have agreed.
    settled: Option<Stat>,
}

impl Mirror {
    /// Call it before any mount or cover is laid beneath `path`. `None` if that cannot be mirrored.
    pub fn new(path: &Path, view: &View) -> io::Result<Option<Self>> {
        let Some((seen, host)) = locate(path).ok().and_then(|host| Some((entries(&host)?, host)))
        else {
            return Ok(None);
        };
        tmpfs(path, &CString::new(format!("mode={:o}", fstat(&host)?.st_mode & 0o777))?)?;
        let back = locate(path)?;
        place(copy_of(path, READ_ONLY)?, path)?;
        let mirror = Self {
            path: path.to_owned(),
            host,
            back,
            front: locate(path)?,
            shown: seen.clone(),
            seen,
            looked: Instant::now(),
            settled: None,
        };
        for (name, &(kind, _)) in &mirror.seen {
            let made = match view.replaces(&path.join(name)) {
                true => mirror.make_room(name, kind),
                false => mirror.show(name, kind),
            };
            match made {
                Err(error) if error.kind() == io::ErrorKind::StorageFull => return Err(error),
                // It has just gone, or the command could not have reached it either.
                _ => {}
            }
        }
        Ok(Some(mirror))
    }

    /// Follows what has been made, replaced or removed outside. What cannot be shown is left out.
    pub fn refresh(&mut self, view: &View) {
        let changed = |stat: &Stat| (stat.st_ctime, stat.st_ctime_nsec);
        let stat = fstat(&self.host).ok();
        if self.looked.elapsed() < SETTLING
            || self.settled.as_ref().map(changed) == stat.as_ref().map(changed)
        {
            return;
        }
        let Some(now) = entries(&self.host) else { return };
        let names: BTreeSet<_> = now.keys().chain(self.shown.keys()).cloned().collect();
        for name in names {
            let entry = now.get(&name);
            // No mount holds a symlink's inode, so a new one may have the same number.
            let text = |directory| rustix::fs::readlinkat(directory, &name, Vec::new()).ok();
            let is_link = entry.is_some_and(|(kind, _)| kind.is_symlink());
            if (entry == self.shown.get(&name)
                && (!is_link || text(&self.host) == text(&self.back)))
                || entry != self.seen.get(&name)
                || self.must_stay(&name, entry, view)
            {
                continue;
            }
            if let Some((kind, _)) = self.shown.remove(&name) {
                let _ = self.remove(&name, kind);
            }
            if let Some(&entry) = entry.filter(|(kind, _)| self.show(&name, *kind).is_ok()) {
                self.shown.insert(name, entry);
            }
        }
        self.settled = stat.filter(|_| now == self.seen);
        (self.seen, self.looked) = (now, Instant::now());
    }

    /// Whether `name` leads to a mount or cover, or may be a secret under a new name.
    fn must_stay(&self, name: &OsStr, entry: Option<&(FileType, u64)>, view: &View) -> bool {
        let is_directory = entry.is_some_and(|(kind, _)| kind.is_dir());
        let covers = view.covers.iter().map(|(path, _)| (path, true));
        let mounts = view.mounts.iter().map(|mount| {
            (&mount.path, matches!(&mount.source, Source::Writable(copy) if *copy != mount.path))
        });
        let is_tied = covers.chain(mounts).any(|(path, is_secret)| {
            let mut rest = path.strip_prefix(&self.path).unwrap_or(Path::new("")).iter();
            rest.next().is_some_and(|own| {
                own == name
                    || (entry.is_some() && entry == self.shown.get(own))
                    || (is_secret && rest.next().is_none() && is_named_after(name, own))
            })
        });
        let is_among_keys = entry.is_some() && self.path.iter().any(|part| part == ".ssh");
        is_tied || (is_among_keys && (is_directory || is_private_key(&within(&self.host, name))))
    }

    fn show(&self, name: &OsStr, kind: FileType) -> io::Result<()> {
        if kind == FileType::Symlink {
            let text = rustix::fs::readlinkat(&self.host, name, Vec::new())?;
            return Ok(rustix::fs::symlinkat(text, &self.back, name)?);
        }
        let flags = OpenTreeFlags::OPEN_TREE_CLONE
            | OpenTreeFlags::OPEN_TREE_CLOEXEC
            | OpenTreeFlags::AT_RECURSIVE
            | OpenTreeFlags::AT_NO_AUTOMOUNT
            | OpenTreeFlags::AT_SYMLINK_NOFOLLOW;
        // It is read-only, as the mount that it is taken from.
        let tree = rustix::mount::open_tree(&self.host, name, flags)?;
        self.make_room(name, kind)?;
        let flags = MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH;
        Ok(rustix::mount::move_mount(tree, "", &self.front, name, flags)?)
    }

    /// Makes something to mount on.
    fn make_room(&self, name: &OsStr, kind: FileType) -> io::Result<()> {
        Ok(match kind {
            FileType::Directory => rustix::fs::mkdirat(&self.back, name, Mode::empty()),
            _ => rustix::fs::mknodat(&self.back, name, FileType::RegularFile, Mode::empty(), 0),
        }?)
    }

    fn remove(&self, name: &OsStr, kind: FileType) -> rustix::io::Result<()> {
        // A symlink has no mount.
        let flags = UnmountFlags::DETACH | UnmountFlags::NOFOLLOW;
        let _ = rustix::mount::unmount(within(&self.front, name), flags);
        let flags = if kind.is_dir() { AtFlags::REMOVEDIR } else { AtFlags::empty() };
        rustix::fs::unlinkat(&self.back, name, flags)
    }
}

/// `None` if they cannot be listed, or are too many.
fn entries(directory: &OwnedFd) -> Option<Entries> {
    let mut entries = Entries::new();
    let mut buffer = [MaybeUninit::uninit(); 8 * 1024];
    let listed = list(directory.as_fd(), ".".as_ref(), &mut buffer, |entry| {
        if entries.len() <= MOST_ENTRIES {
            entries.insert(entry.name.to_owned(), (entry.kind, entry.inode));
        }
    });
    (listed.is_ok() && entries.len() <= MOST_ENTRIES).then_some(entries)
}

/// As locks, drafts and backups are: `.netrc.lock`, `config.json123`, `.netrc~`, `#.netrc#`.
fn is_named_after(name: &OsStr, secret: &OsStr) -> bool {
    let (name, secret) = (name.to_string_lossy(), secret.to_string_lossy());
    let rest = name.trim_start_matches(['.', '#']).strip_prefix(secret.trim_start_matches('.'));
    rest.is_some_and(|rest| !rest.starts_with(char::is_alphabetic))
}
