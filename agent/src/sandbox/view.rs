//! The file system as the command sees it: the host's, read-only, with these changes.
//!
//! Every path here is absolute and passes through no symlink.

use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};

/// Each entry is a mount, and the kernel slows down as a namespace's mounts grow.
pub const MOST_COVERS: usize = 10_000;

#[derive(Default)]
pub struct View {
    /// In order of their paths.
    pub mounts: Vec<Mount>,
    /// Directories and symlinks that cannot be renamed or removed, parents first.
    pub pins: Vec<PathBuf>,
    /// Laid over the mounts, in order of their paths.
    pub covers: Vec<(PathBuf, Cover)>,
    pub sockets: Vec<Socket>,
    /// Inside another sandbox, these stand in for the covers.
    pub unreadable: Vec<PathBuf>,
    pub working_directory: PathBuf,
}

impl View {
    /// Whether the command finds something other than the host's read-only file at `path`.
    pub fn replaces(&self, path: &Path) -> bool {
        let first = self.mounts.partition_point(|mount| *mount.path < *path);
        let mount = self.mounts.get(first).filter(|mount| mount.path == path);
        let cover = self.covers.binary_search_by_key(&path, |(covered, _)| covered);
        mount.is_some_and(|mount| mount.source != Source::Mirror)
            || cover.is_ok_and(|index| self.covers[index].1 > Cover::ReadOnly)
    }
}

pub struct Mount {
    pub path: PathBuf,
    pub source: Source,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Source {
    /// An empty, writable directory that ends with the sandbox.
    Private,
    /// This path of the host.
    Writable(PathBuf),
    ReadOnly(PathBuf),
    /// A symlink to this, made where a private directory has hidden the host's.
    Link(PathBuf),
    /// A listener that stands in for the socket with this index.
    Socket(usize),
    /// The directory that is there by now, but for its secrets; see [`super::mirror`].
    Mirror,
}

/// In order of precedence, weakest first.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Cover {
    /// A symlink to a private copy with this content, which a program may replace by renaming.
    Draft(Vec<u8>),
    /// A private, writable copy of the files in a small directory.
    Scratch,
    ReadOnly,
    /// A read-only file with this content.
    Text(Vec<u8>),
    Hidden,
}

/// An outside socket that the policy opens.
pub struct Socket {
    /// An `O_PATH` descriptor.
    pub target: OwnedFd,
}
