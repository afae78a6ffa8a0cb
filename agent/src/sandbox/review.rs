//! What the person should know about files once the command has ended.

use std::collections::BTreeSet;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use rustix::time::{ClockId, Timespec, clock_gettime};

use super::paths::{children, read_small, resolve};
use super::protected::{self, Found, Kind};
use super::view::{Cover, View};
use super::{git, glob, state};
use crate::policy::{printable, printable_path};

/// A note names this many paths or keys, and counts the rest. With few, decoys could hide the one that matters.
const MOST_NAMED: usize = 1000;

/// How things stood at the start.
pub struct Baseline {
    /// By the clock that stamps files.
    pub started: Timespec,
    /// Where to search, and how many levels.
    pub roots: Vec<(PathBuf, usize)>,
    pub found: Found,
    pub absent: BTreeSet<PathBuf>,
    pub deny_write: Vec<String>,
    pub deny_read: Vec<String>,
    /// The real paths that `deny_read` matched.
    pub hidden: BTreeSet<PathBuf>,
    pub displaced: Vec<PathBuf>,
    /// See [`state::mount`].
    pub lacking: Vec<(PathBuf, PathBuf)>,
    /// The real paths in `allow_write`.
    pub named: Vec<PathBuf>,
    pub hints: Vec<String>,
}

pub fn now() -> Timespec {
    clock_gettime(ClockId::RealtimeCoarse)
}

impl Baseline {
    pub fn notes(
        &self,
        view: &View,
        status: u8,
        drafts: Option<BorrowedFd<'_>>,
        uncovered: &BTreeSet<usize>,
    ) -> Vec<String> {
        let show = |path: &Path| printable_path(path.trim_prefix(&view.working_directory));
        let mut notes = Vec::new();
        for (index, (path, cover)) in view.covers.iter().enumerate() {
            if let (Cover::Draft(before), Some(drafts)) = (cover, drafts) {
                let draft = PathBuf::from(format!("/proc/self/fd/{}/{index}", drafts.as_raw_fd()));
                if let Some(keys) = merge(path, before, &draft) {
                    notes.push(format!(
                        "{} is protected, so the command's changes to it were not kept: {keys}. Repeat those that you want with `git config`.",
                        show(path)
                    ));
                }
            }
        }
        let mut changed = BTreeSet::new();
        for path in self.changed(view) {
            // git would follow this one at the next prompt, before anyone has read the note.
            match path.ends_with("commondir").then(|| state::set_aside(&path)) {
                Some(Ok(aside)) => notes.push(format!(
                    "{} would redirect git to other settings, so it was renamed to {}.",
                    show(&path),
                    show(&aside)
                )),
                _ => changed.extend([show(&path)]),
            }
        }
        if !changed.is_empty() {
            notes.push(format!(
                "new or changed while the command ran, and able to run code or change rules outside the sandbox: {}. Read before you go on.",
                list(changed)
            ));
        }
        for (inside, copy) in &self.lacking {
            if let Ok(Some(aside)) = state::clear(copy, None) {
                notes.push(format!(
                    "the command made {}, which no later run will use. It is kept as {}.",
                    show(inside),
                    show(&aside)
                ));
            }
        }
        if !self.displaced.is_empty() {
            notes.push(format!(
                "changed both in an earlier run and outside. The command got the newer version from outside, and the other is kept as {}.",
                list(self.displaced.iter().map(|path| show(path)))
            ));
        }
        let uncovered = uncovered.iter().map(|&index| view.covers[index].0.clone());
        let bare: BTreeSet<_> = uncovered.chain(self.new_secrets()).collect();
        if !bare.is_empty() {
            let paths = list(bare.iter().map(|path| show(path)));
            notes.push(format!(
                "made or replaced while the command ran, so that it could have read or changed them: {paths}."
            ));
        }
        notes.extend(self.hints.iter().filter(|_| status != 0).cloned());
        notes
    }

    /// What `deny_read` has come to match. Only a search of the whole tree finds these, which
    /// would cost too much to repeat while the command runs.
    fn new_secrets(&self) -> impl Iterator<Item = PathBuf> {
        let matches = glob::expand(&self.deny_read).unwrap_or_default().into_iter();
        let matches = matches.filter(|found| !found.is_literal && !found.is_closed);
        let paths = matches.filter_map(|found| Some(resolve(&found.path).found()?.real));
        paths.filter(|path| !path.ancestors().any(|above| self.hidden.contains(above)))
    }

    /// The protected kinds of file that no cover held.
    fn changed(&self, view: &View) -> BTreeSet<PathBuf> {
        let covers: BTreeSet<_> = view.covers.iter().map(|(path, _)| path.as_path()).collect();
        let (mut found, skipped) = protected::search(self.roots.clone());
        // `git status` enters any repository that the index lists, wherever it is.
        let mut configs = found.iter().filter(|(_, kind)| *kind == Kind::GitConfig);
        if configs.any(|(config, _)| self.is_fresh(&config.with_file_name("index"))) {
            found.extend(protected::search_for_repositories(skipped));
        }
        let kinds: BTreeSet<_> = found.iter().map(|(path, _)| path.clone()).collect();
        let denied =
            glob::expand(&self.deny_write).unwrap_or_default().into_iter().map(|found| found.path);
        let denied = denied
            .filter(|path| self.roots.iter().any(|(root, _)| resolve(path).real.starts_with(root)));
        let others = self.absent.iter().cloned().chain(denied).filter(|path| !kinds.contains(path));
        found.extend(others.map(|path| (path, Kind::Settings)));

        let mut changed = BTreeSet::new();
        for known in &found {
            let (path, kind) = known;
            // git never makes this one, so it may be from a run that did not live to report it.
            if path.ends_with(".git/commondir") && path.symlink_metadata().is_ok() {
                changed.insert(path.clone());
            }
            let real = resolve(path).real;
            let is_held =
                real.ancestors().any(|above| covers.contains(above)) || self.named.contains(&real);
            let was_known = self.found.contains(known) && !self.absent.contains(&real);
            if path.symlink_metadata().is_err() || (is_held && (was_known || !path.is_symlink())) {
                continue;
            }
            // A rename stamps the directory that moved, and not the files in it.
            let is_inner = |above: &&Path| {
                self.roots.iter().any(|(root, _)| above.starts_with(root) && above != root)
            };
            let is_moved =
                || path.ancestors().take_while(is_inner).any(|above| self.is_fresh(above));
            let is_new = self.is_fresh(path) || (!was_known && is_moved());
            match kind {
                Kind::GitConfig
                    if read_small(path).and_then(|text| git::parse(&text)).is_some_and(
                        |config| config.iter().all(|(key, values)| git::is_plain(key, values)),
                    ) => {}
                Kind::GitPointer if git::is_usual_pointer(path) => {}
                _ if path.ends_with("hooks") && path.read_dir().is_ok() => {
                    let hooks = children(path).filter(|hook| {
                        hook.extension().is_none_or(|extension| extension != "sample")
                    });
                    changed.extend(hooks.filter(|hook| is_new || self.is_fresh(hook)));
                }
                _ if is_new || children(path).any(|child| self.is_fresh(&child)) => {
                    changed.extend([path.clone()])
                }
                _ => {}
            }
        }
        changed
    }

    fn is_fresh(&self, path: &Path) -> bool {
        let is_after = |metadata: std::fs::Metadata| {
            (metadata.ctime(), metadata.ctime_nsec()) >= (self.started.tv_sec, self.started.tv_nsec)
        };
        path.symlink_metadata().is_ok_and(is_after)
            || (path.is_symlink() && path.metadata().is_ok_and(is_after))
    }
}

/// Carries the harmless changes in a draft of git's settings over to `real`, and lists the others.
fn merge(real: &Path, before: &[u8], draft: &Path) -> Option<String> {
    // A symlink there would be followed outside the sandbox.
    let after = (!draft.is_symlink()).then(|| read_small(draft)).flatten();
    if after.as_deref() == Some(before) {
        return None;
    }
    let (Some(before), Some(after)) =
        (git::parse(before), after.and_then(|text| git::parse(&text)))
    else {
        return Some("git could not read them".to_owned());
    };
    const MOST_KEPT: usize = 200;
    let keys: BTreeSet<_> = before
        .keys()
        .chain(after.keys())
        .filter(|key| before.get(*key) != after.get(*key))
        .collect();
    let is_same_file = resolve(real).real == real;
    let lost = keys.into_iter().enumerate().filter(|&(number, key)| {
        let values = after.get(key).map_or(&[][..], Vec::as_slice);
        !(is_same_file
            && number < MOST_KEPT
            && values.len() <= 1
            && git::may_keep(key, values, &before)
            && git::set(real, key, values))
    });
    Some(list(lost.map(|(_, key)| printable(key).chars().take(100).collect())))
        .filter(|keys| !keys.is_empty())
}

fn list(items: impl IntoIterator<Item = String>) -> String {
    let mut items: Vec<_> = items.into_iter().collect();
    if items.len() > MOST_NAMED {
        let rest = items.split_off(MOST_NAMED).len();
        items.push(format!("and {rest} more"));
    }
    items.join(", ")
}
