//! `deny_read` and `deny_write`, and the other names that a covered file may have.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::Result;
use rustix::fs::FileType;

use super::glob::expand;
use super::hard_links;
use super::layout::Layout;
use super::plan::Places;
use super::view::Cover;
use super::walk::walk;
use crate::engine::HostMount;
use crate::policy::Filesystem;

/// File systems through which a write acts on the whole host.
const KERNEL: [&str; 7] = ["bpf", "cgroup", "cgroup2", "debugfs", "proc", "sysfs", "tracefs"];

/// A real path that was covered.
pub struct Covered {
    pub path: PathBuf,
    pub cover: Cover,
    /// How many levels of a directory are searched for files that have other names.
    pub depth: usize,
}

/// Covers what the policy denies.
pub fn apply(layout: &mut Layout, policy: &Filesystem) -> Result<Vec<Covered>> {
    let mut covered = Vec::new();
    for found in expand(policy.deny_read.iter().chain(&policy.deny_write))? {
        let cover =
            if found.index < policy.deny_read.len() { Cover::Hidden } else { Cover::ReadOnly };
        let real = layout.cover(&found.path, cover.clone(), found.anywhere_in.as_deref());
        covered.extend(real.map(|path| Covered { path, cover, depth: usize::MAX }));
    }
    for (at, source) in std::mem::take(&mut layout.aliases) {
        for Covered { path, .. } in covered.iter().filter(|covered| covered.cover == Cover::Hidden)
        {
            if source.starts_with(path) {
                layout.lay(at.clone(), Cover::Hidden);
            } else if let Ok(rest) = path.strip_prefix(&source) {
                layout.lay(at.join(rest), Cover::Hidden);
            }
        }
    }
    Ok(covered)
}

/// Covers the same files where they are reached by a hard link or another mount, and the files that
/// symlinks in a read-only directory lead to.
pub fn other_names(layout: &mut Layout, places: &Places, mut covered: Vec<Covered>) -> Result<()> {
    let roots = covered.iter().filter(|covered| covered.depth > 0);
    let roots = roots.map(|covered| (covered.path.clone(), (covered.depth, &covered.cover)));
    let inside = walk(roots, |entry, &(depth, cover), harvest| match entry.kind {
        FileType::Directory if depth > 1 => harvest.enter.push((entry.path(), (depth - 1, cover))),
        FileType::Symlink if *cover == Cover::ReadOnly => {
            harvest.found.push((entry.path(), cover.clone(), true))
        }
        FileType::RegularFile if has_other_names(&entry.path()) => {
            harvest.found.push((entry.path(), cover.clone(), false))
        }
        _ => {}
    });
    let mut files = Vec::new();
    for (path, cover, is_symlink) in inside.found {
        if !is_symlink {
            files.push((path, cover));
        } else if !path.is_dir() {
            let real = layout.cover(&path, cover.clone(), None);
            covered.extend(real.map(|path| Covered { path, cover, depth: 0 }));
        }
    }
    let linked = covered.iter().filter(|covered| has_other_names(&covered.path));
    files.extend(linked.map(|covered| (covered.path.clone(), covered.cover.clone())));
    let mounts = HostMount::all()?;
    for (path, cover) in hard_links::find(layout, places, &mounts, &files) {
        if layout.shows(&path) {
            layout.cover(&path, for_another_name(cover.clone()), None);
        }
        covered.push(Covered { path, cover, depth: 0 });
    }
    other_mounts(layout, &mounts, &covered);
    Ok(())
}

fn has_other_names(path: &Path) -> bool {
    path.symlink_metadata().is_ok_and(|metadata| metadata.is_file() && metadata.nlink() > 1)
}

/// A draft is merged back by the name that git knows.
fn for_another_name(cover: Cover) -> Cover {
    cover.max(Cover::ReadOnly)
}

fn other_mounts(layout: &mut Layout, mounts: &[HostMount], covered: &[Covered]) {
    for mount in mounts {
        if KERNEL.contains(&&*mount.kind) && layout.is_writable(&mount.at) {
            layout.lay(mount.at.clone(), Cover::ReadOnly);
        }
    }
    for Covered { path, cover, .. } in covered {
        let own = HostMount::of(path, mounts);
        let Some((own, rest)) = own.and_then(|own| Some((own, path.strip_prefix(&own.at).ok()?)))
        else {
            continue;
        };
        let inner = own.root.join(rest);
        for other in mounts.iter().filter(|other| other.device == own.device && other.at != own.at)
        {
            let (alias, original) =
                match (inner.strip_prefix(&other.root), other.root.strip_prefix(&inner)) {
                    (Ok(rest), _) => (other.at.join(rest), path.clone()),
                    (_, Ok(rest)) => (other.at.clone(), path.join(rest)),
                    _ => continue,
                };
            if layout.shows(&alias) && is_same_file(&alias, &original) {
                layout.cover(&alias, for_another_name(cover.clone()), None);
            }
        }
    }
}

fn is_same_file(one: &Path, other: &Path) -> bool {
    let identity = |path: &Path| {
        Some(path.components().as_path().metadata().ok()?).map(|found| (found.dev(), found.ino()))
    };
    identity(one).is_some_and(|found| Some(found) == identity(other))
}
