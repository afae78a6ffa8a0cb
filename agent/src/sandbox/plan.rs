//! Everything about a sandbox that is decided before its first process exists.

use std::collections::BTreeSet;
use std::ffi::{CString, OsString};
use std::os::fd::BorrowedFd;
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use super::identity::Identity;
use super::layout::Layout;
use super::paths::resolve;
use super::review::{self, Baseline};
use super::view::{Cover, View};
use super::{comforts, credentials, deny, grants, mirror, nested, protected, state};
use crate::policy::{FILE_NAME, Policy, directory_in};

pub struct Plan {
    pub(super) identity: Identity,
    pub(super) command: Vec<CString>,
    pub(super) environment: Vec<(String, String)>,
    pub(super) view: View,
    /// The policy has `sockets`, which a kernel that closes all of them cannot honour.
    pub(super) names_sockets: bool,
    /// This process is itself in a sandbox.
    pub(super) is_nested: bool,
    baseline: Baseline,
}

impl Plan {
    /// Call it as `identity`. `protect` holds further files that the command must not change; one
    /// that does not exist yet cannot be protected.
    pub fn new(
        policy: &Policy,
        identity: Identity,
        command: Vec<OsString>,
        protect: Vec<PathBuf>,
    ) -> Result<Self> {
        ensure!(!command.is_empty(), "there is no command to run; put one after `--`");
        let started = review::now();
        let (files, places) = (&policy.filesystem, Places::of(&identity, policy)?);
        let mut layout = Layout::default();
        let is_nested = nested::is_inside();

        // Mounts come first: what needs a cover depends on what they show.
        grants::temporary(&mut layout, &places);
        let writable = grants::writable(&mut layout, files, &places)?;
        let readable = grants::readable(&mut layout, files, &places, &command)?;
        let lacking = if is_nested {
            nested::state(&mut layout, &files.state);
            Vec::new()
        } else {
            state::mount(&mut layout, &files.state, &places, &writable)?
        };
        grants::sockets(&mut layout, files, &places)?;

        grants::check_outputs(&layout, &places, &protect)?;

        let fixed = [&policy.files[..], &protect].concat();
        let (mut covered, found) = protected::cover(&mut layout, &places, &writable, &fixed)?;
        covered.extend(credentials::hide(&mut layout, &places, &files.state, &readable, &writable));
        let denied = deny::apply(&mut layout, files)?;
        let denied_paths = denied.iter().map(|denied| denied.path.clone()).collect();
        let hidden = denied.iter().filter(|denied| denied.cover == Cover::Hidden);
        let hidden = hidden.map(|denied| denied.path.clone()).collect();
        covered.extend(denied);
        state::hide_store(&mut layout, &places)?;
        deny::other_names(&mut layout, &places, covered)?;
        let unreadable = if is_nested {
            nested::without_mounts(&mut layout, &denied_paths)?
        } else {
            layout.mirrors = mirror::choose(&layout, &places);
            comforts::copies(&mut layout, &places, &identity);
            Vec::new()
        };

        let baseline = Baseline {
            started,
            roots: protected::roots(&layout, &places),
            found,
            absent: std::mem::take(&mut layout.absent),
            deny_write: files.deny_write.clone(),
            deny_read: files.deny_read.clone(),
            hidden,
            lacking,
            displaced: std::mem::take(&mut layout.displaced),
            named: writable,
            hints: std::mem::take(&mut layout.hints),
        };
        // A home of mounts would end git's search for a repository of dotfiles.
        let has_dotfiles = places.real_homes.iter().any(|home| home.join(".git").exists());
        let git = Vec::from_iter(
            has_dotfiles.then(|| ("GIT_DISCOVERY_ACROSS_FILESYSTEM".into(), "1".into())),
        );
        let command = command.into_iter().map(|word| CString::new(word.into_vec()));
        Ok(Self {
            identity,
            command: command.collect::<Result<_, _>>().context("the command holds a zero byte")?,
            environment: [comforts::caches(&layout, &places), git, policy.environment.clone()]
                .concat(),
            view: layout.into_view(places.working, unreadable)?,
            names_sockets: !files.sockets.is_empty(),
            is_nested,
            baseline,
        })
    }

    /// The real paths below which the command may be able to write.
    pub fn writable(&self) -> Vec<PathBuf> {
        self.baseline.roots.iter().map(|(root, _)| root.clone()).collect()
    }

    /// Keeps what may be kept of the drafts, and gives the notes for the person.
    pub(super) fn review(
        &self,
        status: u8,
        drafts: Option<BorrowedFd<'_>>,
        uncovered: &BTreeSet<usize>,
    ) -> Vec<String> {
        self.baseline.notes(&self.view, status, drafts, uncovered)
    }
}

/// Refuses an events file behind a symlink in the project. Call it before that file is made.
pub fn check_events(policy: &Policy, identity: &Identity, path: &Path) -> Result<()> {
    let (mut layout, places) = (Layout::default(), Places::of(identity, policy)?);
    grants::writable(&mut layout, &Default::default(), &places)?;
    grants::check_outputs(&layout, &places, &[places.working.join(path)])
}

/// The directories that the defaults speak of.
pub(super) struct Places {
    pub working: PathBuf,
    pub homes: Vec<PathBuf>,
    pub is_root: bool,
    /// The top of the git checkout that holds the working directory.
    pub repository: Option<PathBuf>,
    /// The directory of the project's own policy.
    project: Option<PathBuf>,
    pub real_homes: Vec<PathBuf>,
}

impl Places {
    fn of(identity: &Identity, policy: &Policy) -> Result<Self> {
        let working = std::env::current_dir()
            .context("cannot find the working directory; change to one that exists")?;
        let homes = identity.homes();
        let real_homes = homes.iter().map(|home| resolve(home).real).collect();
        let mut places = Self {
            working,
            homes,
            is_root: identity.uid == 0,
            repository: None,
            project: None,
            real_homes,
        };
        let is_project = |top: &&Path| policy.files.first() == Some(&top.join(FILE_NAME));
        let project = places.below_home(&places.working).find(is_project).map(PathBuf::from);
        (places.repository, places.project) = (places.checkout_of(&places.working), project);
        Ok(places)
    }

    /// The top of the git checkout that holds the real path `path`.
    pub fn checkout_of(&self, path: &Path) -> Option<PathBuf> {
        self.below_home(path)
            .find(|top| top.join(".git").symlink_metadata().is_ok())
            .map(PathBuf::from)
    }

    /// A repository of dotfiles is not the project's, though the project lies inside it.
    fn below_home<'a>(&self, path: &'a Path) -> impl Iterator<Item = &'a Path> {
        path.ancestors().take_while(|top| !self.holds_home(top))
    }

    /// Where another run may have written, if it started higher up than this one.
    pub fn projects(&self) -> impl Iterator<Item = PathBuf> {
        self.repository.iter().chain(&self.project).cloned()
    }

    /// Whether the real path `path` is a home or above one.
    pub fn holds_home(&self, path: &Path) -> bool {
        path == Path::new("/") || self.real_homes.iter().any(|home| home.starts_with(path))
    }

    pub fn in_homes(&self, name: &str) -> Vec<PathBuf> {
        in_homes(&self.homes, name)
    }
}

/// Each place where a tool may look for this file of the home directory.
pub(super) fn in_homes(homes: &[PathBuf], name: &str) -> Vec<PathBuf> {
    const MOVED: [(&str, &str); 13] = [
        (".config/gh/", "GH_CONFIG_DIR"),
        (".cache/huggingface/", "HF_HOME"),
        (".docker/", "DOCKER_CONFIG"),
        (".copilot/", "COPILOT_HOME"),
        (".config/", "XDG_CONFIG_HOME"),
        (".cache/", "XDG_CACHE_HOME"),
        (".local/share/", "XDG_DATA_HOME"),
        (".cargo/", "CARGO_HOME"),
        (".claude/", "CLAUDE_CONFIG_DIR"),
        (".codex/", "CODEX_HOME"),
        (".bundle/", "BUNDLE_USER_HOME"),
        (".gradle/", "GRADLE_USER_HOME"),
        (".gnupg/", "GNUPGHOME"),
    ];
    let moved = MOVED.iter().filter_map(|(usual, variable)| {
        let rest = name.strip_prefix(usual)?;
        Some(directory_in(variable)?.join(rest))
    });
    let gemini = name.starts_with(".gemini/").then(|| directory_in("GEMINI_CLI_HOME")).flatten();
    homes.iter().chain(&gemini).map(|home| home.join(name)).chain(moved).collect()
}
