//! The daemon's configuration and attachments, and the requests that change them.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail, ensure};
use parking_lot::Mutex;

use super::attachments::Entry;
use super::config::Loaded;
use super::namespace::Enclosure;
use super::saved::Saved;
use super::target::{self, Found};
use super::vetting::read_policy;
use crate::control::{Administrator, Attachment, Peer, Target, gather};
use crate::engine::{self, Cgroup, Engine, Footprint, Origin, Orphan, State, Status};

/// How long a start waits to hear where its targets are. At boot, Docker in turn waits for us.
const START_PATIENCE: Duration = Duration::from_secs(3);

pub struct Daemon {
    engine: Arc<Engine>,
    config_path: Option<PathBuf>,
    state: Mutex<Saved>,
    orphans: Mutex<Vec<Orphan>>,
}

impl Daemon {
    /// Takes up the last daemon's attachments, and puts the configuration in force.
    pub fn new(
        engine: Arc<Engine>,
        config_path: Option<PathBuf>,
        loaded: Loaded,
        saved: Option<Saved>,
        orphans: Vec<Orphan>,
    ) -> Result<Self> {
        let mut state =
            saved.unwrap_or(Saved { loaded: loaded.clone(), entries: Vec::new(), namespace: None });
        if let Some(Err(error)) = state.namespace.as_ref().map(|namespace| namespace.guard(&engine))
        {
            tracing::error!("cannot guard this network namespace again: {error:#}");
        }
        for sandbox in engine.sandboxes() {
            let Origin::Attached(_) = sandbox.origin else { continue };
            let index = state.find_owner(&sandbox).unwrap_or_else(|| {
                state.entries.push(Entry::for_stray(&sandbox));
                state.entries.len() - 1
            });
            let entry = &mut state.entries[index];
            (entry.sources, entry.cgroup) =
                ((*sandbox.sources()).clone(), Some(sandbox.cgroup().to_owned()));
            // The last daemon died while it moved this one. The two had one configuration.
            if let Some(twin) = entry.sandbox.replace(sandbox.clone()) {
                engine.end_now(&twin)?;
                engine.refit(&sandbox)?;
            }
        }
        let is_new_ceiling = loaded.host_policy != state.loaded.host_policy;
        let refitted = engine.set_settings(loaded.settings()?, is_new_ceiling);
        let daemon = Self { engine, config_path, state: state.into(), orphans: orphans.into() };
        let applied =
            daemon.apply(&daemon.orphans.lock(), &mut daemon.state.lock(), loaded, START_PATIENCE);
        if let Err(error) = gather([refitted.map(|()| Vec::new()), applied]) {
            tracing::error!("{error:#}");
        }
        Ok(daemon)
    }

    /// Makes the declared attachments those of `loaded`.
    fn apply(
        &self,
        orphans: &[Orphan],
        state: &mut Saved,
        loaded: Loaded,
        patience: Duration,
    ) -> Result<Vec<String>> {
        let mut outcomes = Vec::new();
        let is_kept = |entry: &Entry| {
            let same =
                loaded.declared.iter().find(|(declared, _)| declared.name == entry.attachment.name);
            same.map_or(!entry.is_declared, |(declared, _)| {
                declared.target == entry.attachment.target
            })
        };
        let gone: Vec<_> = state.entries.extract_if(.., |entry| !is_kept(entry)).collect();
        for (attachment, sources) in loaded.declared.iter().cloned() {
            let Some(index) = state.find(&attachment.name) else {
                state.entries.push(Entry::new(attachment, sources, true));
                continue;
            };
            let entry = &mut state.entries[index];
            (entry.attachment, entry.is_declared) = (attachment, true);
            outcomes.push(entry.set_policy(&self.engine, sources));
        }
        state.loaded = loaded;
        // What is taken out stays guarded until what comes in is, since the two may overlap. That
        // may have come in with an earlier reload, which could not guard it.
        let mut are_guarded = true;
        let is_due = |entry: &&mut Entry| {
            entry.cgroup.is_none()
                || (entry.is_declared && entry.sandbox.is_none() && !entry.is_closed(orphans))
        };
        let mut due: Vec<_> = state.entries.iter_mut().filter(is_due).collect();
        due.iter_mut().for_each(|entry| entry.start_lookup());
        let deadline = Instant::now() + patience;
        for entry in due {
            entry.replaces = gone.iter().filter_map(|old| old.sandbox.clone()).collect();
            entry.tend(&self.engine, entry.cgroup.is_none().then_some(deadline));
            entry.replaces.clear();
            if let Some(failure) = &entry.failure {
                outcomes.push(Err(anyhow!("cannot guard {}: {failure}", entry.attachment.target)));
                are_guarded = false;
            }
        }
        for mut entry in gone {
            // One that is not running may start at any time.
            let is_renamed = entry.sandbox.is_none()
                && state.entries.iter().any(|new| new.attachment.target == entry.attachment.target);
            if are_guarded || is_renamed {
                let note = format!("{}: detached.", entry.attachment.name);
                outcomes.push(entry.release(&self.engine).map(|()| vec![note]));
            } else {
                while state.find(&entry.attachment.name).is_some() {
                    entry.give_up_name();
                }
                state.entries.push(entry);
            }
        }
        outcomes.push(state.save().map(|()| Vec::new()));
        gather(outcomes)
    }

    /// Follows targets that come and go.
    pub fn tend(&self) {
        let mut orphans = self.orphans.lock();
        orphans.retain(|orphan| {
            Cgroup(&orphan.cgroup).is_populated() || orphan.footprint.remove().is_err()
        });
        let mut state = self.state.lock();
        let mut has_changed = false;
        state.entries.retain_mut(|entry| {
            if !entry.is_closed(&orphans) {
                has_changed |= entry.tend(&self.engine, None);
            }
            entry.sandbox.is_some() || !entry.is_brief()
        });
        if has_changed {
            state.save_or_log();
        }
    }

    /// Logs what is pending, and lets nothing change any more.
    pub fn freeze(&self) {
        std::mem::forget(self.orphans.lock());
        self.engine.freeze();
    }

    pub fn has_nothing_to_hand_over(&self) -> bool {
        let has_no_entries = self.state.try_lock().is_some_and(|state| {
            state.namespace.is_none() && state.entries.iter().all(|entry| entry.is_declared)
        });
        has_no_entries && Footprint::recorded().is_empty()
    }

    /// Whether its configuration names a policy, which the next daemon may find broken.
    pub fn has_policies(&self) -> bool {
        self.state.try_lock().is_none_or(|state| {
            state.loaded.host_policy.is_some() || !state.loaded.declared.is_empty()
        })
    }

    fn enclose(&self, state: &mut Saved, attachment: Attachment) -> Result<Vec<String>> {
        let name = &attachment.name;
        if let Some(old) = state.namespace.as_ref().map(|old| &old.attachment.name) {
            ensure!(old == name, "it is attached as {old} already");
        }
        ensure!(state.find(name).is_none(), "{name} is attached already. Choose another --name");
        let enclosure = Enclosure::new(&self.engine, attachment)?;
        let outcome = enclosure.guard(&self.engine);
        if engine::is_in_force(&outcome) {
            state.namespace = Some(enclosure);
        }
        outcome
    }

    fn guard(
        &self,
        state: &mut Saved,
        attachment: Attachment,
        found: Result<Found>,
        peer: &Peer,
    ) -> Result<Vec<String>> {
        if let Target::Namespace { .. } = attachment.target {
            return peer.check_outside().and_then(|()| self.enclose(state, attachment));
        }
        self.engine.datapath()?;
        engine::check_name(&attachment.name)?;
        let found = found?;
        let Some(index) = state.find(&attachment.name) else {
            peer.check_outside()?;
            let is_taken = Footprint::list().iter().any(|(name, _)| *name == attachment.name);
            ensure!(
                !is_taken,
                "a sandbox named {} is running already. Choose another --name",
                attachment.name
            );
            let sources = read_policy(&attachment.policy)?;
            state.entries.push(Entry::new(attachment, sources, false));
            let index = state.entries.len() - 1;
            let guarded = state
                .save()
                .and_then(|()| state.entries[index].guard_as_asked(&self.engine, found, peer));
            if guarded.is_err() {
                state.entries.remove(index).release(&self.engine)?;
            }
            return guarded;
        };

        let entry = &mut state.entries[index];
        let is_same = entry.attachment.target == attachment.target
            || entry.cgroup.as_ref() == Some(&found.cgroup)
            || matches!((&entry.attachment.target, &attachment.target), (Target::Created { id, .. }, Target::Created { id: new, .. }) if id == new);
        ensure!(
            is_same,
            "{} is attached as {} already. Choose another --name",
            entry.attachment.target,
            attachment.name
        );
        let mut notes = Vec::new();
        if entry.attachment.policy != attachment.policy {
            peer.check_outside()?;
            ensure!(
                !entry.is_declared,
                "the daemon's configuration gives it another policy. Change it there"
            );
        }
        match &peer.inside {
            // A unit that is starting, and that the daemon has already found. It only asks whether all is well.
            Some(inside) if inside.cgroup() == found.cgroup && inside.name == attachment.name => {}
            Some(_) => peer.check_outside()?,
            None => {
                let outcome = entry.set_policy(&self.engine, read_policy(&attachment.policy)?);
                if engine::is_in_force(&outcome) {
                    state.loaded.unread.remove(&attachment.name);
                    entry.attachment = attachment;
                }
                notes = outcome?;
            }
        }
        let guarded = entry.guard_as_asked(&self.engine, found, peer)?;
        Ok([guarded, notes].concat())
    }
}

impl Administrator for Daemon {
    fn attach(&self, attachment: Attachment, peer: &Peer) -> Result<Vec<String>> {
        // Before the lock is taken, since it may take long.
        let found = target::find(&attachment.target);
        let mut state = self.state.lock();
        let target = attachment.target.to_string();
        let guarded = self.guard(&mut state, attachment, found, peer);
        state.save_or_log();
        guarded.with_context(|| format!("cannot attach {target}"))
    }

    fn detach(&self, name: &str) -> Result<Vec<String>> {
        let mut orphans = self.orphans.lock();
        let mut state = self.state.lock();
        if state.namespace.as_ref().is_some_and(|namespace| namespace.attachment.name == name) {
            Enclosure::release(&self.engine)?;
            state.namespace = None;
            state.save()?;
            return Ok(vec!["This network namespace is no longer guarded.".to_owned()]);
        }
        let Some(index) = state.find(name) else {
            bail!("nothing is attached as {name:?}. `egresswall status` lists the names");
        };
        let entry = &mut state.entries[index];
        ensure!(
            !entry.is_declared,
            "{name} is in the daemon's configuration. Take it out there, and reload"
        );
        entry.release(&self.engine)?;
        for orphan in orphans.extract_if(.., |orphan| entry.is_closed_as(orphan)) {
            orphan.footprint.remove()?;
        }
        let entry = state.entries.remove(index);
        state.save()?;
        Ok(vec![format!("{} is no longer guarded.", entry.attachment.target)])
    }

    fn reload(&self) -> Result<Vec<String>> {
        let orphans = self.orphans.lock();
        let mut state = self.state.lock();
        // Everything is read before anything changes.
        let read = || {
            let loaded = Loaded::read(self.config_path.as_deref())?;
            state.loaded.config.check_change(&loaded.config)?;
            let others = state
                .entries
                .iter()
                .map(|entry| (!entry.is_declared).then(|| read_policy(&entry.attachment.policy)));
            let others = others.map(Option::transpose).collect::<Result<Vec<_>>>()?;
            let enclosed = state.namespace.as_ref().map(|it| read_policy(&it.attachment.policy));
            anyhow::Ok((loaded.settings()?, loaded, others, enclosed.transpose()?))
        };
        let (settings, loaded, others, enclosed) =
            read().context("the old configuration and policies stay in force")?;

        loaded.config.keep();
        let is_new_ceiling = loaded.host_policy != state.loaded.host_policy;
        let note = is_new_ceiling.then(|| "The host policy has changed.".to_owned());
        let refitted = self.engine.set_settings(settings, is_new_ceiling);
        let mut outcomes = vec![refitted.map(|()| Vec::from_iter(note))];
        for (entry, sources) in state.entries.iter_mut().zip(others) {
            outcomes.extend(sources.map(|sources| entry.set_policy(&self.engine, sources)));
        }
        if let Some((namespace, sources)) = state.namespace.as_mut().zip(enclosed) {
            outcomes.push(namespace.set_policy(&self.engine, sources));
        }
        outcomes.push(self.apply(&orphans, &mut state, loaded, target::PATIENCE));
        gather(outcomes)
    }

    fn statuses(&self, with_attachments: bool) -> Vec<Status> {
        let orphans = self.orphans.lock();
        let closed = orphans.iter().map(|orphan| Status {
            name: orphan.name.clone(),
            owner: orphan.owner,
            state: State::Closed,
            cgroup: Some(orphan.cgroup.clone()),
            notes: vec![orphan.cause.clone()],
            ..Status::default()
        });
        let mut statuses: Vec<_> = closed.collect();
        if with_attachments {
            let state = self.state.lock();
            let entries = state.entries.iter().filter(|entry| !entry.is_closed(&orphans));
            let unread = |entry: &Entry| state.loaded.unread.get(&entry.attachment.name);
            statuses.extend(entries.map(|entry| entry.status(&self.engine, unread(entry))));
            statuses.extend(state.loaded.faults().map(|(key, note)| Status {
                name: key.to_owned(),
                state: State::Closed,
                target: "configuration".to_owned(),
                notes: vec![note],
                ..Status::default()
            }));
            statuses.extend(state.namespace.iter().map(|namespace| namespace.status(&self.engine)));
        }
        statuses
    }
}
