//! The credentials that a sandbox would hide, for an agent that runs in none.

use std::cell::OnceCell;
use std::fs;
use std::path::{Path, PathBuf};

use globset::GlobSet;

use crate::sandbox::own_credentials;

pub struct Credentials<'a> {
    allow_read: &'a [String],
    opened: OnceCell<GlobSet>,
    /// Those that exist, as they are named and as their links resolve. Most calls need none.
    stores: OnceCell<Vec<PathBuf>>,
}

impl<'a> Credentials<'a> {
    pub fn but_for(allow_read: &'a [String]) -> Self {
        Self { allow_read, opened: OnceCell::new(), stores: OnceCell::new() }
    }

    /// `forms` are the ways to write one file's path.
    pub fn hold(&self, forms: &[&Path]) -> bool {
        let is_stored = |path: &&Path| self.stores().iter().any(|store| path.starts_with(store));
        forms.iter().any(is_stored) && !self.is_opened(forms)
    }

    /// A file beneath the real path `root` that is `wanted`.
    pub fn find_below(&self, root: &Path, wanted: impl Fn(&Path) -> bool) -> Option<PathBuf> {
        let below = self.stores().iter().filter(|store| store.starts_with(root));
        let mut open = Vec::from_iter(below.cloned());
        while let Some(path) = open.pop() {
            if path.is_symlink() || self.is_opened(&[&path]) {
                continue;
            }
            match fs::read_dir(&path) {
                Ok(entries) => open.extend(entries.flatten().map(|entry| entry.path())),
                Err(_) if wanted(&path) => return Some(path),
                Err(_) => {}
            }
        }
        None
    }

    fn is_opened(&self, forms: &[&Path]) -> bool {
        let opened = self.opened.get_or_init(|| {
            super::files::set(self.allow_read.iter().cloned(), false).unwrap_or_default()
        });
        forms.iter().flat_map(|path| path.ancestors()).any(|path| opened.is_match(path))
    }

    fn stores(&self) -> &[PathBuf] {
        self.stores.get_or_init(|| {
            let present = own_credentials().filter(|store| store.exists());
            present.flat_map(|store| store.canonicalize().into_iter().chain([store])).collect()
        })
    }
}
