//! Finds the other names of covered files. The kernel tells only how many there are.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsString;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicUsize, Ordering};

use parking_lot::Mutex;
use rustix::fs::FileType;

use super::layout::Layout;
use super::plan::Places;
use super::protected::PACKAGES;
use super::view::Cover;
use super::walk::{Harvest, walk};
use crate::engine::HostMount;

struct Linked {
    path: PathBuf,
    cover: Cover,
    count: usize,
    /// Those found so far, each by its directory's inode, which is the same at every mount.
    names: Mutex<BTreeSet<(u64, OsString)>>,
}

impl Linked {
    /// Tells whether this is a new name.
    fn add(&self, path: &Path) -> bool {
        let directory = path.parent().and_then(|parent| parent.metadata().ok());
        let name = directory.zip(path.file_name());
        name.is_some_and(|(directory, name)| {
            self.names.lock().insert((directory.ino(), name.into()))
        })
    }

    fn missing(&self) -> usize {
        self.count.saturating_sub(self.names.lock().len())
    }

    fn is_secret(&self) -> bool {
        self.cover > Cover::ReadOnly && !is_packaged(&self.path)
    }
}

/// Installers link every file of a package to a store, which anyone could download anyway.
fn is_packaged(path: &Path) -> bool {
    path.starts_with("/nix/store")
        || path.iter().any(|part| PACKAGES.iter().any(|name| part == *name))
}

/// By inode and device.
type Wanted = BTreeMap<(u64, u64), Linked>;

/// Gives every name of `files` that matters, with the strongest cover that the file has.
pub fn find(
    layout: &mut Layout,
    places: &Places,
    mounts: &[HostMount],
    files: &[(PathBuf, Cover)],
) -> Vec<(PathBuf, Cover)> {
    let (mut wanted, mut known) = (Wanted::new(), Vec::new());
    for (path, cover) in files {
        let Ok(metadata) = path.metadata() else { continue };
        let id = (metadata.ino(), metadata.dev());
        let linked = wanted.entry(id).or_insert_with(|| Linked {
            path: path.clone(),
            cover: cover.clone(),
            count: metadata.nlink() as usize,
            names: Mutex::default(),
        });
        linked.cover = cover.max(&linked.cover).clone();
        linked.add(path);
        known.push((path, cover, id));
    }
    let weaker = known.into_iter().filter(|(_, cover, id)| **cover < wanted[id].cover);
    let mut found: Vec<_> =
        weaker.map(|(path, _, id)| (path.clone(), wanted[&id].cover.clone())).collect();

    let mut near: BTreeMap<_, _> =
        files.iter().filter_map(|(path, _)| Some((path.parent()?.to_owned(), false))).collect();
    near.extend(layout.writable_roots().map(|root| (root.clone(), true)));
    let harvest = search(&wanted, near, &BTreeSet::new());
    found.extend(harvest.found);
    wanted.retain(|_, linked| linked.missing() > 0);
    for (path, _) in harvest.closed {
        // The command could open such a directory up, and find a link there.
        if !wanted.is_empty() && layout.is_writable(&path) {
            layout.lay(path, Cover::ReadOnly);
        }
    }

    // A secret is read as well by a name that cannot be written. Most such are in the home.
    wanted.retain(|_, linked| linked.is_secret());
    let device = |path: &Path| HostMount::of(path, mounts).map(|mount| &mount.device);
    let devices: BTreeSet<_> = wanted.values().filter_map(|linked| device(&linked.path)).collect();
    let homes: BTreeSet<_> = places.real_homes.iter().map(PathBuf::as_path).collect();
    let tops: BTreeSet<_> = mounts.iter().map(|mount| mount.at.as_path()).collect();
    for roots in [&homes, &(&tops - &homes)].into_iter().filter(|_| !devices.is_empty()) {
        let roots =
            roots.iter().filter(|root| device(root).is_some_and(|own| devices.contains(own)));
        let roots = roots.map(|root| (root.to_path_buf(), true));
        let far = search(&wanted, roots, &(&tops | &homes)).found;
        found.extend(far.into_iter().filter(|(path, _)| !is_packaged(path)));
    }
    found
}

/// Stops once every name is found. Each root says whether to descend, and no `border` is crossed.
fn search(
    wanted: &Wanted,
    roots: impl IntoIterator<Item = (PathBuf, bool)>,
    borders: &BTreeSet<&Path>,
) -> Harvest<bool, (PathBuf, Cover)> {
    let missing: usize = wanted.values().map(Linked::missing).sum();
    let found = AtomicUsize::new(0);
    let goes_on = || found.load(Ordering::Relaxed) < missing;
    walk(roots.into_iter().filter(|_| goes_on()), |entry, &descends, harvest| {
        if entry.kind == FileType::Directory {
            let inner = (descends && goes_on()).then(|| entry.path());
            harvest.enter.extend(inner.filter(|path| !borders.contains(&**path)).zip(Some(true)));
        } else if wanted.range((entry.inode, 0)..=(entry.inode, u64::MAX)).next().is_some() {
            let path = entry.path();
            let id = path.symlink_metadata().map(|metadata| (metadata.ino(), metadata.dev()));
            if let Some(linked) = id.ok().and_then(|id| wanted.get(&id))
                && linked.add(&path)
            {
                found.fetch_add(1, Ordering::Relaxed);
                harvest.found.push((path, linked.cover.clone()));
            }
        }
    })
}
