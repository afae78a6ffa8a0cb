//! A [`View`] in the making, and what can be asked of it.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};

use super::paths::{End, Resolved, resolve};
use super::view::{Cover, MOST_COVERS, Mount, Socket, Source, View};

/// The sandbox has its own of these.
pub const REPLACED: [&str; 3] = ["/dev", "/proc", "/run"];

#[derive(Default)]
pub struct Layout {
    pub mounts: BTreeMap<PathBuf, Source>,
    pub covers: BTreeMap<PathBuf, Cover>,
    pub sockets: Vec<Socket>,
    /// Places in a private copy, each with the real path whose content it shows.
    pub aliases: Vec<(PathBuf, PathBuf)>,
    /// Protected paths that do not exist, so that no mount can cover them.
    pub absent: BTreeSet<PathBuf>,
    /// What the person should know at the end, if the command fails.
    pub hints: Vec<String>,
    /// Where files that were changed in a private copy went, to make way for newer real ones.
    pub displaced: Vec<PathBuf>,
    pub mirrors: Vec<PathBuf>,
    pins: BTreeSet<PathBuf>,
}

impl Layout {
    fn mount_of(&self, path: &Path) -> Option<(&PathBuf, &Source)> {
        path.ancestors().find_map(|above| self.mounts.get_key_value(above))
    }

    /// Whether the command finds the host's own file at `path`.
    pub fn shows(&self, path: &Path) -> bool {
        match self.mount_of(path) {
            Some((at, Source::Writable(source) | Source::ReadOnly(source))) => at == source,
            Some(_) => false,
            None => !REPLACED.iter().any(|place| path.starts_with(place)),
        }
    }

    /// The writable directory through which the command could change the host's `path`.
    pub fn writable_root(&self, path: &Path) -> Option<&Path> {
        match self.mount_of(path)? {
            (at, Source::Writable(source)) if at == source => Some(at),
            _ => None,
        }
    }

    pub fn is_writable(&self, path: &Path) -> bool {
        self.writable_root(path).is_some()
    }

    pub fn writable_roots(&self) -> impl Iterator<Item = &PathBuf> {
        self.mounts.keys().filter(|path| self.is_writable(path))
    }

    /// Mounts `source` where `resolved` ends, with the symlinks that lead there.
    pub fn mount(&mut self, resolved: &Resolved, source: Source) {
        self.mounts.insert(resolved.real.clone(), source);
        self.show_links(resolved);
    }

    /// Lets the command read `path`, where a private directory would hide it.
    pub fn show(&mut self, path: &Path) {
        let Some(resolved) = resolve(path).found() else { return };
        let real = &resolved.real;
        let is_whole =
            self.mounts.contains_key(real) || REPLACED.map(Path::new).contains(&real.as_path());
        if self.is_private(real) && !is_whole {
            self.mounts.insert(real.clone(), Source::ReadOnly(real.clone()));
        }
        self.show_links(&resolved);
    }

    fn show_links(&mut self, resolved: &Resolved) {
        for (link, text) in &resolved.links {
            if self.is_private(link) {
                self.mounts.insert(link.clone(), Source::Link(text.clone()));
            }
        }
    }

    fn is_private(&self, path: &Path) -> bool {
        match self.mount_of(path) {
            Some((_, source)) => *source == Source::Private,
            None => path.starts_with("/run") || path.starts_with("/dev/shm"),
        }
    }

    /// Covers `path`, and keeps the way to it as it is, so that the next run covers the same file.
    /// Directories beneath `anywhere_in` may still move. Gives the path that was covered.
    pub fn cover(
        &mut self,
        path: &Path,
        cover: Cover,
        anywhere_in: Option<&Path>,
    ) -> Option<PathBuf> {
        let Resolved { real, end, links } = resolve(path);
        let roams = |root: &Path| {
            links.is_empty() && anywhere_in.is_some_and(|base| root.starts_with(base))
        };
        if !self.writable_root(&real).is_some_and(roams) {
            let way = links.iter().map(|(link, _)| link.as_path()).chain(real.parent());
            way.for_each(|step| self.pin(step));
        }
        let cover = match (end, cover) {
            (End::Missing, cover) => {
                if cover <= Cover::ReadOnly && self.is_writable(&real) {
                    self.absent.insert(real.clone());
                }
                // A secret is covered when it appears, and a tool's private copy may have it already.
                let is_copied = matches!(self.mount_of(&real), Some((at, Source::Writable(source))) if at != source);
                if cover <= Cover::ReadOnly && !is_copied {
                    return None;
                }
                cover
            }
            // The command could open it up only where it can write.
            (End::Blocked, _) if !self.is_writable(&real) => return None,
            (End::Blocked, cover) if cover <= Cover::ReadOnly => Cover::ReadOnly,
            (End::Blocked, _) => Cover::Hidden,
            (End::Found, cover) => cover,
        };
        self.lay(real.clone(), cover);
        (end == End::Found).then_some(real)
    }

    /// `real` passes through no symlink.
    pub fn lay(&mut self, real: PathBuf, cover: Cover) {
        let can_change = |source: &Source| matches!(source, Source::Writable(_) | Source::Private);
        if cover <= Cover::ReadOnly
            && !self.mount_of(&real).is_some_and(|(_, source)| can_change(source))
        {
            let beneath = self.mounts.keys().filter(|path| path.starts_with(&real));
            let writable: Vec<_> = beneath
                .filter(|path| matches!(self.mounts[*path], Source::Writable(_)))
                .cloned()
                .collect();
            return writable.into_iter().for_each(|path| self.lay(path, Cover::ReadOnly));
        }
        if self.covers.get(&real).is_none_or(|laid| *laid < cover) {
            self.covers.insert(real, cover);
        }
    }

    pub fn pin(&mut self, path: &Path) {
        for above in path.ancestors() {
            if above.parent().is_some_and(|parent| self.is_writable(parent)) {
                self.pins.insert(above.to_owned());
            }
        }
    }

    pub fn into_view(self, working_directory: PathBuf, unreadable: Vec<PathBuf>) -> Result<View> {
        ensure!(
            !self.covers.contains_key(Path::new("/")),
            "deny_read covers every file, so no command could start; name the directories to hide"
        );
        let is_needed = |path: &Path, cover: &Cover| {
            let mut above = path.ancestors().skip(1).filter_map(|above| self.covers.get(above));
            !above.any(|outer| {
                *outer == Cover::Hidden || (*outer == Cover::ReadOnly && cover <= outer)
            })
        };
        let covers = self.covers.iter().filter(|(path, cover)| is_needed(path, cover));
        let covers: Vec<_> = covers.map(|(path, cover)| (path.clone(), cover.clone())).collect();
        let count = covers.len() + self.pins.len() + self.mounts.len();
        ensure!(
            count <= MOST_COVERS,
            "{count} paths need a mount of their own, and the limit is {MOST_COVERS}; \
             name whole directories in [filesystem], in place of the files in them"
        );
        let mirrors = self.mirrors.into_iter().map(|path| (path, Source::Mirror));
        let is_hidden = |path: &Path| self.covers.get(path) == Some(&Cover::Hidden);
        let mounts = self.mounts.into_iter().chain(mirrors);
        let mounts = mounts.filter(|(path, _)| !path.ancestors().skip(1).any(is_hidden));
        let mut mounts: Vec<_> = mounts.map(|(path, source)| Mount { path, source }).collect();
        mounts.sort_by(|one, other| one.path.cmp(&other.path));
        Ok(View {
            mounts,
            pins: self.pins.into_iter().collect(),
            covers,
            sockets: self.sockets,
            unreadable,
            working_directory,
        })
    }
}
