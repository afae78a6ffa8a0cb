//! A sandbox inside a sandbox. Mounts are closed there, so Landlock alone narrows the outer view.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use rustix::fs::{Access, StatVfsMountFlags, access, statvfs};
use rustix::io::Errno;
use rustix::net::{AddressFamily, SocketType};

use super::doors::{UNIX_CAUSE, UNIX_REMEDY};
use super::layout::Layout;
use super::mounts;
use super::paths::{children, read_small, resolve};
use super::view::{Cover, Source};
use crate::policy::{State, printable_path};

pub fn is_inside() -> bool {
    Path::new(mounts::STOCK).is_dir()
}

/// Refuses where init connects for the outer sandbox, since the engine then cannot tell who asks.
pub fn check() -> Result<()> {
    let probe = || rustix::net::socket(AddressFamily::UNIX, SocketType::DGRAM, None);
    ensure!(
        !(is_inside() && probe().is_err_and(|error| error == Errno::AFNOSUPPORT)),
        "cannot start a sandbox inside another, since {UNIX_CAUSE}; start it outside, or {UNIX_REMEDY}"
    );
    Ok(())
}

/// Shares the private copies that the outer sandbox has.
pub fn state(layout: &mut Layout, states: &[State]) {
    for resolved in states.iter().filter_map(|state| resolve(&state.path).found()) {
        if access(&resolved.real, Access::WRITE_OK).is_ok() {
            layout.mount(&resolved, Source::Writable(resolved.real.clone()));
        }
    }
}

/// Takes the covers out of `layout`, and gives the paths that Landlock is to make unreadable.
/// `denied` are those that the policy itself asks for. Any other that stays writable is watched.
pub fn without_mounts(layout: &mut Layout, denied: &BTreeSet<PathBuf>) -> Result<Vec<PathBuf>> {
    let grants = layout
        .mounts
        .iter()
        .filter(|(_, source)| matches!(source, Source::Writable(_) | Source::Private));
    let grants: Vec<_> = grants.map(|(path, _)| path).collect();
    let mut unreadable = Vec::new();
    for (path, cover) in std::mem::take(&mut layout.covers) {
        let is_read_only =
            statvfs(&path).map_or(true, |found| found.f_flag.contains(StatVfsMountFlags::RDONLY));
        let is_held = match &cover {
            Cover::Hidden => is_read_only && access(&path, Access::READ_OK).is_err(),
            Cover::Text(text) => read_small(&path).is_none_or(|shown| shown == *text),
            _ => is_read_only || !denied.iter().any(|denied| path.starts_with(denied)),
        };
        if !is_held {
            // Landlock grants a directory whole, or else takes away the making of files in it.
            ensure!(
                cover > Cover::ReadOnly
                    && !grants
                        .iter()
                        .any(|grant| path.starts_with(grant) || grant.starts_with(&path)),
                "inside another sandbox, {} cannot be denied while the directory around it is writable; \
                 deny it in the outer policy, or run from a directory that does not hold it",
                printable_path(&path)
            );
            unreadable.push(path);
        }
    }
    Ok(unreadable)
}

/// The fewest files and directories that hold everything but `unreadable`.
pub fn all_but(unreadable: &[PathBuf]) -> Vec<PathBuf> {
    let way: BTreeSet<_> = unreadable.iter().flat_map(|path| path.ancestors()).collect();
    let is_open = |directory: &&Path| !unreadable.iter().any(|path| directory.starts_with(path));
    let beside = way.iter().copied().filter(is_open).flat_map(children);
    beside.filter(|path| !way.contains(path.as_path()) && !path.is_symlink()).collect()
}
