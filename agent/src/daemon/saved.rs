//! What a daemon hands over to the next, besides its sandboxes.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::Result;
use serde::{Deserialize, Serialize};

use super::attachments::Entry;
use super::config::Loaded;
use super::namespace::Enclosure;
use super::vetting::read_policy;
use crate::engine::{self, RUNTIME, Sandbox};
use crate::policy::Sources;

pub const FILE: &str = "daemon.json";
pub const STALE: &str = "daemon.stale";

#[derive(Serialize, Deserialize)]
pub struct Saved {
    pub loaded: Loaded,
    pub entries: Vec<Entry>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub namespace: Option<Enclosure>,
}

impl Saved {
    fn path() -> PathBuf {
        Path::new(RUNTIME).join(FILE)
    }

    pub fn restore() -> Result<Option<Self>> {
        let mut saved: Option<Self> =
            Self::path().exists().then(|| engine::restore(&Self::path())).transpose()?;
        // The last daemon could not save its last change, so what it did save may allow too much.
        if let Some(saved) = saved.as_mut().filter(|_| Path::new(RUNTIME).join(STALE).exists()) {
            let closed = Sources::default;
            saved.loaded.host_policy = saved.loaded.host_policy.take().map(|_| closed());
            saved.loaded.declared.iter_mut().for_each(|(_, sources)| *sources = closed());
            for entry in &mut saved.entries {
                entry.sources = read_policy(&entry.attachment.policy).unwrap_or_default();
            }
            if let Some(namespace) = &mut saved.namespace {
                namespace.sources = read_policy(&namespace.attachment.policy).unwrap_or_default();
            }
        }
        Ok(saved)
    }

    pub fn save(&self) -> Result<()> {
        let (saved, stale) = (engine::save(&Self::path(), self), Path::new(RUNTIME).join(STALE));
        // An empty file takes no room.
        if saved.is_ok() { fs::remove_file(stale) } else { fs::write(stale, "") }.ok();
        saved
    }

    pub fn save_or_log(&self) {
        if let Err(error) = self.save() {
            tracing::error!("{error:#}");
        }
    }

    pub fn find(&self, name: &str) -> Option<usize> {
        self.entries.iter().position(|entry| entry.attachment.name == name)
    }

    /// The entry of a sandbox that the last daemon left. One that is leaving has a sandbox of the
    /// same name as its replacement.
    pub fn find_owner(&self, sandbox: &Sandbox) -> Option<usize> {
        let is_there = |entry: &Entry| {
            entry.cgroup.as_deref() == Some(sandbox.cgroup()) && entry.given_name() == sandbox.name
        };
        self.entries.iter().position(is_there).or_else(|| self.find(&sandbox.name))
    }
}
