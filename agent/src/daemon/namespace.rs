//! The attachment of the daemon's own network namespace.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

use super::attachments::bundle_note;
use super::bypass::{self, Inspection};
use super::vetting::read_policy;
use crate::control::{Attachment, Target};
use crate::engine::{self, Engine, NAME_FILES, NFTABLES_ALONE, Sandbox, State, Status};
use crate::policy::{Policy, Sources};

#[derive(Serialize, Deserialize)]
pub struct Enclosure {
    pub attachment: Attachment,
    pub sources: Sources,
}

impl Enclosure {
    /// Reads the policy of an attachment that root asks for, or says why it would be in vain.
    pub fn new(engine: &Engine, attachment: Attachment) -> Result<Self> {
        engine::check_name(&attachment.name)?;
        ensure!(
            matches!(attachment.target, Target::Namespace { inode, .. } if inode == engine.home_network()),
            "the daemon is in another network namespace. Start one in this"
        );
        let enclosure = Self { sources: read_policy(&attachment.policy)?, attachment };
        enclosure.check_place()?;
        bypass::refuse(enclosure.inspect())?;
        Ok(enclosure)
    }

    fn check_place(&self) -> Result<()> {
        ensure!(
            matches!(self.attachment.target, Target::Namespace { even_on_host: true, .. })
                || !engine::is_hosts_network(),
            "this is the host's own network namespace, so every program on the machine would be \
             cut off. If you mean that, add --even-on-host"
        );
        Ok(())
    }

    /// Puts its policy in force, and gives what there is to tell.
    pub fn guard(&self, engine: &Engine) -> Result<Vec<String>> {
        self.check_place()?;
        let (name, sources) = (&self.attachment.name, self.sources.clone());
        let (sandbox, notes) = match engine.namespace_sandbox() {
            Some(sandbox) => {
                sandbox.table().context("it has no table")?.repair()?;
                let notes = set_policy(engine, &sandbox, sources)?;
                (sandbox, notes)
            }
            None => (engine.guard_namespace(name, sources)?, Vec::new()),
        };
        let done = format!("This network namespace, as {name}, is {NFTABLES_ALONE}.");
        Ok([done].into_iter().chain(bundle_note(&sandbox)).chain(notes).collect())
    }

    pub fn set_policy(&mut self, engine: &Engine, sources: Sources) -> Result<Vec<String>> {
        let sandbox = engine.namespace_sandbox();
        let outcome = sandbox.map_or(Ok(Vec::new()), |it| set_policy(engine, &it, sources.clone()));
        if engine::is_in_force(&outcome) {
            self.sources = sources;
        }
        outcome
    }

    pub fn release(engine: &Engine) -> Result<()> {
        if let Some(sandbox) = engine.namespace_sandbox() {
            engine.end_now(&sandbox)?;
            sandbox.table().context("it has no table")?.let_go();
        }
        engine::free_namespace()
    }

    fn inspect(&self) -> BTreeSet<String> {
        let mut files =
            Policy::compile(&self.sources).map(|policy| policy.files).unwrap_or_default();
        files.extend(NAME_FILES.map(PathBuf::from));
        let mut inspection =
            Inspection { cgroup: Path::new("/"), policy_files: &files, findings: BTreeSet::new() };
        inspection.any_user();
        inspection.findings
    }

    pub fn status(&self, engine: &Engine) -> Status {
        let sandbox = engine.namespace_sandbox();
        let is_in_place = sandbox
            .as_ref()
            .and_then(|sandbox| sandbox.table())
            .is_some_and(|table| table.is_in_place());
        let mut notes = Vec::from_iter(self.inspect());
        let state = match (is_in_place, notes.is_empty()) {
            (true, true) => State::Guarded,
            (true, false) => State::Bypassable,
            (false, _) => State::Unguarded,
        };
        notes.push(match is_in_place {
            true => NFTABLES_ALONE.to_owned(),
            false => "its nftables table is not as it was written. Run `attach` again".to_owned(),
        });
        Status {
            name: self.attachment.name.clone(),
            target: self.attachment.target.to_string(),
            cgroup: None,
            state,
            notes,
            ..sandbox.map(|sandbox| sandbox.status()).unwrap_or_default()
        }
    }
}

/// The table judges each flow again by itself, so the engine has no resets to count.
fn set_policy(engine: &Engine, sandbox: &Sandbox, sources: Sources) -> Result<Vec<String>> {
    let has_changed = !engine.set_policy(sandbox, sources)?.is_empty();
    Ok(Vec::from_iter(has_changed.then(|| {
        format!(
            "{}: policy changed. Rules: {}. A flow that it refuses is reset at its next packet.",
            sandbox.name,
            sandbox.policy().network.rule_count()
        )
    })))
}
