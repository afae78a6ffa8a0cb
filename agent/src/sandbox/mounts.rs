//! Builds a [`View`] in the sandbox's own mount namespace.

use std::ffi::{CStr, CString};
use std::fs::{self, File, Permissions};
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::os::unix::net::UnixListener;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use libc::{MOUNT_ATTR_NODEV, MOUNT_ATTR_NOSUID, MOUNT_ATTR_RDONLY};
use rustix::fs::{AtFlags, CWD, FileType, Mode, OFlags, ResolveFlags, StatxAttributes, StatxFlags};
use rustix::io::Errno;
use rustix::mount::{MountFlags, MountPropagationFlags, MoveMountFlags, OpenTreeFlags};

use super::devices::Devices;
use super::doors::NAMESPACE_REMEDY;
use super::mirror::Mirror;
use super::paths::{children, read_small};
use super::sys;
use super::view::{Cover, Mount, Source, View};

pub const INERT: MountFlags = MountFlags::NOSUID.union(MountFlags::NODEV);
const WRITABLE: u64 = MOUNT_ATTR_NOSUID | MOUNT_ATTR_NODEV;
pub const READ_ONLY: u64 = WRITABLE | MOUNT_ATTR_RDONLY;

/// Holds what covers are made of. It becomes read-only with the rest of `/dev`.
pub const STOCK: &str = "/dev/.sandbox";
/// Draft number `n` is the file `n` in here.
const DRAFTS: &str = "/dev/.sandbox/drafts";

/// Detached copies of the host's mounts, taken before those were made read-only.
pub struct Sources {
    /// One for each of the view's mounts.
    trees: Vec<Option<OwnedFd>>,
    devices: Devices,
}

/// Call [`Self::finish`] before the command starts.
pub struct Built {
    /// One for each of the view's sockets.
    pub listeners: Vec<UnixListener>,
    pub drafts: OwnedFd,
    pub mirrors: Vec<Mirror>,
    /// The host's `/run`, in which the engine is making the sandbox's directory.
    host_run: OwnedFd,
    /// Keeps the caller's terminal under its own name.
    _terminal: Option<OwnedFd>,
}

/// Makes every mount read-only, having set aside what the view needs.
pub fn freeze(view: &View) -> Result<Sources> {
    // A mount that the host makes later would arrive writable.
    rustix::mount::mount_change("/", MountPropagationFlags::PRIVATE | MountPropagationFlags::REC)
        .with_context(|| format!("cannot set up the sandbox's mounts; {NAMESPACE_REMEDY}"))?;
    let trees = view.mounts.iter().map(|mount| {
        match &mount.source {
            Source::Writable(path) if is_device_path(path) => {
                copy_of(path, MOUNT_ATTR_NOSUID | MOUNT_ATTR_RDONLY).map(Some)
            }
            Source::Writable(path) => copy_of(path, WRITABLE).map(Some),
            Source::ReadOnly(path) => copy_of(path, READ_ONLY).map(Some),
            Source::Private | Source::Link(_) | Source::Socket(_) | Source::Mirror => Ok(None),
        }
        .with_context(|| cannot_show(&mount.path))
    });
    let trees = trees.collect::<Result<_>>()?;
    let devices = Devices::set_aside().context("cannot copy the host's devices")?;
    sys::restrict_mount(locate(Path::new("/"))?, READ_ONLY, true)
        .context("cannot make the host's files read-only")?;
    Ok(Sources { trees, devices })
}

impl Sources {
    /// Makes all the mounts that need nothing from the engine.
    pub fn build(self, view: &View) -> Result<Built> {
        // What is a mount point anywhere in a namespace cannot be renamed through any mount there.
        // These mounts end up beneath the writable ones, so files still move across them freely.
        for pin in &view.pins {
            unless_gone(copy_of(pin, READ_ONLY).and_then(|tree| attach(tree, locate(pin)?)))
                .with_context(|| cannot_protect(pin))?;
        }
        mount_proc()
            .with_context(|| format!("cannot mount the sandbox's /proc; {NAMESPACE_REMEDY}"))?;
        let terminal = self.devices.mount().context("cannot make the sandbox's /dev")?;
        let host_run = locate(Path::new("/run")).context("cannot open /run")?;
        tmpfs(Path::new("/run"), c"mode=755").context("cannot make the sandbox's /run")?;
        let listeners = stock_up(view).context("cannot prepare the sandbox's covers")?;

        let mut mirrors = Vec::new();
        for (mount, tree) in view.mounts.iter().zip(self.trees) {
            let path = &mount.path;
            match (&mount.source, tree) {
                (_, Some(tree)) => place(tree, path),
                (Source::Link(target), _) => link(target, path),
                (Source::Socket(index), _) => {
                    copy_of(&stock("socket", *index), READ_ONLY).and_then(|tree| place(tree, path))
                }
                (Source::Mirror, _) => Mirror::new(path, view).map(|mirror| mirrors.extend(mirror)),
                // Programs insist that their runtime directory is theirs alone.
                _ if path.starts_with("/run/user") => tmpfs(path, c"mode=700"),
                _ => tmpfs(path, c"mode=1777"),
            }
            .with_context(|| cannot_show(path))?;
        }
        for (index, path) in copied_files(view) {
            copy_of(path, WRITABLE)
                .and_then(|tree| place(tree, &stock("copy", index)))
                .with_context(|| cannot_show(path))?;
        }
        let drafts = locate(Path::new(DRAFTS))?;
        Ok(Built { listeners, drafts, mirrors, host_run, _terminal: terminal })
    }
}

impl Built {
    /// Shows the engine's directory and lays the covers. Gives a file that signals `POLLPRI` when a
    /// mount comes or goes.
    pub fn finish(&self, view: &View, engine: &Path) -> Result<File> {
        let flags = OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::OPEN_TREE_CLOEXEC;
        // It is read-only, as the mount that it is taken from.
        rustix::mount::open_tree(&self.host_run, engine.trim_prefix("/run"), flags)
            .map_err(io::Error::from)
            .and_then(|tree| place(tree, engine))
            .with_context(|| cannot_show(engine))?;
        add_settings(engine)?;
        for path in ["/dev", "/run"] {
            sys::restrict_mount(locate(Path::new(path))?, MOUNT_ATTR_RDONLY, false)?;
        }
        // Opened first, so that a cover that falls off right away is noticed.
        let table = File::open("/proc/self/mountinfo")?;
        for (index, (path, cover)) in view.covers.iter().enumerate() {
            unless_gone(lay(path, cover, index)).with_context(|| cannot_protect(path))?;
        }
        // A later cover then also reaches the namespaces that the command makes. The host is no peer.
        rustix::mount::mount_change(
            "/",
            MountPropagationFlags::SHARED | MountPropagationFlags::REC,
        )?;
        std::env::set_current_dir(&view.working_directory).with_context(|| {
            format!(
                "cannot enter {:?} in the sandbox; run from a directory that the command may read",
                view.working_directory
            )
        })?;
        Ok(table)
    }
}

/// Covers the files that an outside process has made or replaced, and returns their indexes.
pub fn cover_again(view: &View) -> Result<Vec<usize>> {
    for (index, path) in copied_files(view).filter(|(_, path)| is_bare(path)) {
        unless_gone(
            copy_of(&stock("copy", index), WRITABLE).and_then(|tree| attach(tree, locate(path)?)),
        )
        .with_context(|| cannot_show(path))?;
    }
    let mut fallen = Vec::new();
    for (index, (path, cover)) in view.covers.iter().enumerate() {
        if is_bare(path) {
            // A draft may be stale by now, but showing it is safe.
            let laid = split(path)
                .and_then(|(parent, name)| lay(&parent.canonicalize()?.join(name), cover, index));
            fallen.extend(laid.is_ok().then_some(index));
            unless_gone(laid).with_context(|| cannot_protect(path))?;
        }
    }
    Ok(fallen)
}

fn is_bare(path: &Path) -> bool {
    rustix::fs::statx(CWD, path, AtFlags::SYMLINK_NOFOLLOW, StatxFlags::empty())
        .is_ok_and(|stat| !stat.stx_attributes.contains(StatxAttributes::MOUNT_ROOT))
}

/// The private copies of single files, which fall off as covers do, by their place among the mounts.
fn copied_files(view: &View) -> impl Iterator<Item = (usize, &Path)> {
    let is_copy =
        |mount: &Mount| matches!(&mount.source, Source::Writable(source) if *source != mount.path);
    let is_covered = |path: &Path| view.covers.iter().any(|(cover, _)| path.starts_with(cover));
    let copies = view.mounts.iter().enumerate().filter(move |(_, mount)| {
        is_copy(mount) && mount.path.is_file() && !is_covered(&mount.path)
    });
    copies.map(|(index, mount)| (index, mount.path.as_path()))
}

fn lay(path: &Path, cover: &Cover, index: usize) -> io::Result<()> {
    let target = locate(path)?;
    let source = match cover {
        Cover::Scratch if is_directory(&target)? => return scratch_copy(path),
        Cover::ReadOnly | Cover::Scratch => path.to_owned(),
        Cover::Hidden | Cover::Text(_) if is_directory(&target)? => {
            Path::new(STOCK).join("directory")
        }
        Cover::Hidden => Path::new(STOCK).join("file"),
        Cover::Text(_) | Cover::Draft(_) => stock("cover", index),
    };
    attach(copy_of(&source, READ_ONLY)?, target)
}

fn scratch_copy(path: &Path) -> io::Result<()> {
    let read =
        |file: PathBuf| Some((read_small(&file)?, file.metadata().ok()?.permissions(), file));
    let files: Vec<_> = children(path).filter(|file| !file.is_symlink()).filter_map(read).collect();
    tmpfs(path, c"mode=755")?;
    for (content, permissions, file) in files {
        fs::write(&file, content)?;
        fs::set_permissions(file, permissions)?;
    }
    Ok(())
}

/// Lays each directory in the engine's `etc` over the host's of that name, for programs that take
/// settings from nowhere else. The kernel refuses where the host's holds a mount. These only add
/// trust in the sandbox's CA, so the command can do without them.
fn add_settings(engine_directory: &Path) -> Result<()> {
    for addition in children(&engine_directory.join("etc")) {
        let target = Path::new("/etc").join(addition.file_name().unwrap_or_default());
        let layers = CString::new(format!("lowerdir={}:{}", addition.display(), target.display()))?;
        let _ = rustix::mount::mount(
            "overlay",
            &target,
            "overlay",
            INERT | MountFlags::RDONLY,
            &*layers,
        );
    }
    Ok(())
}

fn stock_up(view: &View) -> io::Result<Vec<UnixListener>> {
    tmpfs(Path::new(DRAFTS), c"mode=755,size=16m")?;
    rustix::fs::mkdir(Path::new(STOCK).join("directory"), Mode::empty())?;
    rustix::fs::mknodat(
        CWD,
        Path::new(STOCK).join("file"),
        FileType::RegularFile,
        Mode::empty(),
        0,
    )?;
    for (index, (_, cover)) in view.covers.iter().enumerate() {
        match cover {
            Cover::Text(text) => fs::write(stock("cover", index), text)?,
            Cover::Draft(text) => {
                let draft = Path::new(DRAFTS).join(index.to_string());
                fs::write(&draft, text)?;
                fs::set_permissions(&draft, Permissions::from_mode(0o444))?;
                symlink(draft, stock("cover", index))?;
            }
            Cover::ReadOnly | Cover::Scratch | Cover::Hidden => {}
        }
    }
    stand_ins(view).map(UnixListener::bind).collect()
}

/// Where the listeners that stand in for the view's sockets are bound.
pub fn stand_ins(view: &View) -> impl Iterator<Item = PathBuf> + use<> {
    (0..view.sockets.len()).map(|index| stock("socket", index))
}

fn stock(kind: &str, index: usize) -> PathBuf {
    Path::new(STOCK).join(format!("{kind}-{index}"))
}

/// The places outside the view's mounts where the command may make files.
pub fn scratch_directories() -> [&'static Path; 2] {
    ["/dev/shm", DRAFTS].map(Path::new)
}

fn mount_proc() -> io::Result<()> {
    rustix::mount::mount("proc", "/proc", "proc", INERT | MountFlags::NOEXEC, None)?;
    // Root owns the host-wide entries, and needs no capability to write them or change their mode.
    if rustix::process::getuid().is_root() {
        for entry in fs::read_dir("/proc")? {
            let entry = entry?;
            if entry.file_name() != "1" && !entry.file_type()?.is_symlink() {
                lay(&entry.path(), &Cover::ReadOnly, 0)?;
            }
        }
    }
    Ok(())
}

pub fn is_device_path(path: &Path) -> bool {
    path.starts_with("/dev") && !path.starts_with("/dev/shm")
}

pub fn tmpfs(path: &Path, options: &CStr) -> io::Result<()> {
    mount_point(path, FileType::Directory)?;
    Ok(rustix::mount::mount("tmpfs", path, "tmpfs", INERT, options)?)
}

/// A detached copy of the mounts at `path`, with `attributes` set.
pub fn copy_of(path: &Path, attributes: u64) -> io::Result<OwnedFd> {
    let flags = OpenTreeFlags::OPEN_TREE_CLONE
        | OpenTreeFlags::OPEN_TREE_CLOEXEC
        | OpenTreeFlags::AT_RECURSIVE
        | OpenTreeFlags::AT_EMPTY_PATH;
    let tree = rustix::mount::open_tree(locate(path)?, "", flags)?;
    sys::restrict_mount(&tree, attributes, true)?;
    Ok(tree)
}

/// Attaches `tree` at `path`, which is made if need be.
pub fn place(tree: OwnedFd, path: &Path) -> io::Result<()> {
    let kind = if is_directory(&tree)? { FileType::Directory } else { FileType::RegularFile };
    attach(tree, mount_point(path, kind)?)
}

fn attach(tree: OwnedFd, target: OwnedFd) -> io::Result<()> {
    let flags = MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH | MoveMountFlags::MOVE_MOUNT_T_EMPTY_PATH;
    Ok(rustix::mount::move_mount(tree, "", target, "", flags)?)
}

fn link(target: &Path, path: &Path) -> io::Result<()> {
    if locate(path).is_ok() {
        return Ok(());
    }
    let (parent, name) = split(path)?;
    Ok(rustix::fs::symlinkat(target, mount_point(parent, FileType::Directory)?, name)?)
}

fn mount_point(path: &Path, kind: FileType) -> io::Result<OwnedFd> {
    match locate(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => {}
        found => return found,
    }
    let (parent, name) = split(path)?;
    let parent = mount_point(parent, FileType::Directory)?;
    let made = match kind {
        FileType::Directory => rustix::fs::mkdirat(parent, name, Mode::from_raw_mode(0o755)),
        _ => rustix::fs::mknodat(parent, name, kind, Mode::from_raw_mode(0o644), 0),
    };
    match made {
        // Another sandbox that shares a private copy may get there first.
        Ok(()) | Err(Errno::EXIST) => locate(path),
        Err(error) => Err(error.into()),
    }
}

fn split(path: &Path) -> io::Result<(&Path, &std::ffi::OsStr)> {
    path.parent().zip(path.file_name()).ok_or_else(|| io::ErrorKind::InvalidInput.into())
}

/// Opens `path` itself, even if it is a symlink. A symlink on the way was put there since the plan
/// was made, perhaps by another sandbox, and is an error.
pub fn locate(path: &Path) -> io::Result<OwnedFd> {
    let flags = OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    Ok(rustix::fs::openat2(CWD, path, flags, Mode::empty(), ResolveFlags::NO_SYMLINKS)?)
}

fn is_directory(fd: impl AsFd) -> io::Result<bool> {
    Ok(FileType::from_raw_mode(rustix::fs::fstat(fd)?.st_mode).is_dir())
}

/// What the view does not show, or init cannot reach, the command cannot reach either.
fn unless_gone(result: io::Result<()>) -> io::Result<()> {
    use io::ErrorKind::{NotADirectory, NotFound, PermissionDenied};
    match result {
        Err(error) if matches!(error.kind(), NotFound | NotADirectory) => Ok(()),
        Err(error)
            if error.kind() == PermissionDenied && error.raw_os_error() == Some(libc::EACCES) =>
        {
            Ok(())
        }
        other => other,
    }
}

fn cannot_show(path: &Path) -> String {
    format!("cannot show {path:?} in the sandbox")
}

fn cannot_protect(path: &Path) -> String {
    format!("cannot protect {path:?}")
}
