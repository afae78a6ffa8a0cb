//! One attachment: something to keep guarded, whether or not it is running now.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::mpsc::RecvTimeoutError;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail, ensure};
use serde::{Deserialize, Serialize};

use super::bypass::{self, Inspection};
use super::place::{self, Belief};
use super::target::{self, Found, Lookup, NotRunning};
use super::unit::{self, Unit};
use super::unit_settings::open_32_bit_calls;
use crate::control::{Attachment, Peer, Target};
use crate::engine::{
    self, Cgroup, Engine, Footprint, Origin, Orphan, Place, Process, Sandbox, State, Status,
};
use crate::policy::{Policy, Sources};

/// How often a target that is not running is looked for elsewhere.
const LOOKUP_GAP: Duration = Duration::from_secs(3);
/// No name that a person chooses has this.
const LEAVING: char = '~';

#[derive(Serialize, Deserialize)]
pub struct Entry {
    pub attachment: Attachment,
    pub sources: Sources,
    /// It comes from the configuration file.
    pub is_declared: bool,
    /// Where it was last found.
    pub cgroup: Option<PathBuf>,
    /// The `resolv.conf` and `hosts` that it last had.
    files: Option<[String; 2]>,
    /// It was found running before it was guarded.
    had_gap: bool,
    #[serde(skip)]
    pub sandbox: Option<Arc<Sandbox>>,
    /// Sandboxes that it may overlap, since they go as soon as it is guarded.
    #[serde(skip)]
    pub replaces: Vec<Arc<Sandbox>>,
    /// Why it could not be found or guarded.
    #[serde(skip)]
    pub failure: Option<String>,
    #[serde(skip)]
    looked_up: Option<Instant>,
    #[serde(skip)]
    lookup: Option<Lookup>,
    /// The settings that it runs with, if it is a unit and they are known.
    #[serde(skip)]
    unit: Option<Unit>,
}

impl Entry {
    pub fn new(attachment: Attachment, sources: Sources, is_declared: bool) -> Self {
        let (cgroup, files, sandbox, replaces, failure, looked_up) = Default::default();
        Self {
            attachment,
            sources,
            is_declared,
            cgroup,
            files,
            had_gap: false,
            sandbox,
            replaces,
            failure,
            looked_up,
            lookup: None,
            unit: None,
        }
    }

    /// An entry for a sandbox that the last daemon's state does not list, so that it stays guarded.
    pub fn for_stray(sandbox: &Sandbox) -> Self {
        let cgroup = sandbox.cgroup().to_owned();
        let policy = sandbox.policy().files.first().cloned().unwrap_or_default();
        let attachment =
            Attachment { name: sandbox.name.clone(), policy, target: Target::Cgroup(cgroup) };
        Self::new(attachment, Sources::default(), false)
    }

    fn place(&self) -> Option<&Place> {
        match &self.sandbox.as_ref()?.origin {
            Origin::Attached(place) => Some(place),
            Origin::Run { .. } | Origin::Namespace => None,
        }
    }

    /// Its place, if the programs are on the cgroup that has that path now.
    fn live_place(&self) -> Option<&Place> {
        self.place().filter(|place| Cgroup(&place.cgroup).id() == Some(place.cgroup_id))
    }

    pub fn is_brief(&self) -> bool {
        matches!(self.attachment.target, Target::Created { .. })
    }

    /// Whether its sandbox is this one, which could not be taken over.
    pub fn is_closed_as(&self, orphan: &Orphan) -> bool {
        self.cgroup.as_ref() == Some(&orphan.cgroup)
    }

    pub fn is_closed(&self, orphans: &[Orphan]) -> bool {
        orphans.iter().any(|orphan| self.is_closed_as(orphan))
    }

    /// Leaves its name to a declared attachment, and stays only until a reload can guard that.
    pub fn give_up_name(&mut self) {
        self.attachment.name.push(LEAVING);
        self.is_declared = true;
    }

    /// The name that a person gave it, and that its sandboxes have.
    pub fn given_name(&self) -> &str {
        self.attachment.name.trim_end_matches(LEAVING)
    }

    /// Guards the target as it stands, because root asks, or says why that would be in vain.
    /// `caller` is the process that asks, which a unit runs inside its own cgroup.
    pub fn guard_as_asked(
        &mut self,
        engine: &Engine,
        Found { cgroup, unit }: Found,
        peer: &Peer,
    ) -> Result<Vec<String>> {
        let (cgroup, caller) = (cgroup.as_path(), peer.pid);
        let target = &self.attachment.target;
        let is_starting = Cgroup(cgroup).processes().any(|process| process.pid == caller);
        let ours = is_starting.then_some(caller);
        bypass::refuse(self.inspect(engine, cgroup, unit.as_ref(), ours))?;
        let advice = match target {
            Target::Unit(unit) if !is_starting && !unit.ends_with(".slice") => Some(format!(
                "To guard it from its first packet at every start, add to the unit: \
                 ExecStartPre=+egresswall attach --policy {} --unit %n",
                self.attachment.policy.display()
            )),
            Target::Container(_) => Some(
                "To guard a container from its first packet at every start, give Docker the egresswall runtime.".into(),
            ),
            _ => None,
        };
        self.cgroup = Some(cgroup.to_owned());
        if unit.is_none() || Cgroup(cgroup).id().is_some() {
            self.guard(engine, cgroup, peer.inside.is_none())?;
            // These show only once the programs are on.
            let foreign = self.sandbox.as_ref().map_or(Ok(None), |it| it.foreign_socket())?;
            let calls = unit.as_ref().and_then(|unit| open_32_bit_calls(unit, engine));
            bypass::refuse(foreign.into_iter().chain(calls).collect())?;
        }
        self.unit = unit;
        // Nothing but the caller has run in it.
        self.had_gap &= !Cgroup(cgroup).processes().all(|process| process.pid == caller);
        let state = if self.live_place().is_some() {
            "is guarded"
        } else {
            "will be guarded when it starts"
        };
        let done = format!("{} {state}, as {}.", self.attachment.target, self.attachment.name);
        let bundle = self.sandbox.as_deref().and_then(bundle_note);
        Ok([done].into_iter().chain(bundle).chain(advice).collect())
    }

    /// Follows the target as it stops, starts and moves. Returns whether anything has changed.
    /// A first look waits for systemd or Docker, until the time that is given.
    pub fn tend(&mut self, engine: &Engine, first_look: Option<Instant>) -> bool {
        let before = self.sandbox.as_ref().map(|sandbox| sandbox.id());
        let failure = self.follow(engine, first_look).err().map(|error| format!("{error:#}"));
        if let Some(failure) = failure.as_ref().filter(|_| failure != self.failure) {
            tracing::warn!(sandbox = self.attachment.name, "{}: {failure}", self.attachment.target);
        }
        // That of a lookup stands until the next one has been answered.
        let is_sought =
            self.cgroup.is_none() || matches!(self.attachment.target, Target::Container(_));
        if failure.is_some() || self.sandbox.is_some() || !is_sought {
            self.failure = failure;
        }
        before != self.sandbox.as_ref().map(|sandbox| sandbox.id())
    }

    /// Whether its cgroup is not where it was last found.
    fn is_lost(&self) -> bool {
        self.cgroup.as_ref().is_none_or(|cgroup| Cgroup(cgroup).id().is_none())
    }

    /// Looks for it, or for a running unit's settings, if that is due.
    pub fn start_lookup(&mut self) {
        if self.lookup.is_some() || self.looked_up.is_some_and(|time| time.elapsed() < LOOKUP_GAP) {
            return;
        }
        let ask = || Some(target::find_later(self.attachment.target.clone()));
        match (&self.attachment.target, &self.cgroup) {
            (_, None) => self.lookup = ask(),
            (Target::Container(_), _) if self.is_lost() => self.lookup = ask(),
            (Target::Unit(_), Some(old)) if self.is_lost() => {
                self.cgroup = unit::moved_from(old).or(self.cgroup.clone());
            }
            (Target::Unit(_), _) if self.unit.is_none() => self.lookup = ask(),
            _ => return,
        }
        self.looked_up = Some(Instant::now());
    }

    fn finish_lookup(&mut self, deadline: Option<Instant>) -> Result<()> {
        let Some(lookup) = &self.lookup else { return Ok(()) };
        let wait = deadline.map(|time| time.saturating_duration_since(Instant::now()));
        let found = match lookup.recv_timeout(wait.unwrap_or_default()) {
            Ok(found) => found,
            Err(RecvTimeoutError::Timeout) if wait.is_none() => return Ok(()),
            Err(RecvTimeoutError::Timeout) => {
                bail!("systemd or Docker has not yet said where it is")
            }
            Err(RecvTimeoutError::Disconnected) => Err(anyhow!("cannot start a thread")),
        };
        (self.lookup, self.failure) = (None, None);
        match found {
            Ok(found) if self.is_lost() => {
                (self.cgroup, self.unit) = (Some(found.cgroup), found.unit)
            }
            Ok(found) => self.unit = found.unit,
            Err(error) if error.is::<NotRunning>() || !self.is_lost() => {}
            Err(error) => return Err(error),
        }
        Ok(())
    }

    fn follow(&mut self, engine: &Engine, first_look: Option<Instant>) -> Result<()> {
        self.start_lookup();
        let looked = self.finish_lookup(first_look);
        if let Some(place) = self.live_place() {
            return self.guard(engine, &place.cgroup.clone(), false);
        }
        self.release(engine).and(looked)?;
        let is_first_look = first_look.is_some();
        // It may start with other settings.
        if !is_first_look || self.is_lost() {
            self.unit = None;
        }
        let Some(cgroup) = self.cgroup.clone().filter(|_| !self.is_lost() && !self.is_brief())
        else {
            return Ok(());
        };
        let is_running = Cgroup(&cgroup).is_populated();
        self.guard(engine, &cgroup, is_first_look)?;
        self.had_gap = is_running && !is_first_look;
        if self.had_gap {
            tracing::warn!(sandbox = self.attachment.name, "{GAP}");
        }
        Ok(())
    }

    /// Has the cgroup guarded, in the network namespace that its processes use.
    fn guard(&mut self, engine: &Engine, cgroup: &Path, is_asked: bool) -> Result<()> {
        let live = self.live_place().filter(|place| place.cgroup == cgroup);
        let member = place::member(cgroup, live.map(|place| place.network));
        // In a network namespace of its own making, it could answer the engine's lookups.
        let member = member.filter(|member| is_asked || member.is_in_our_user_namespace());
        let network = member.as_ref().and_then(|member| member.namespace("net").ok());
        if live.is_some_and(|place| network.is_none_or(|network| network == place.network)) {
            return Ok(());
        }
        self.check_alone(engine, cgroup)?;
        let belief = if is_asked { Belief::AsTheyStand } else { Belief::IfOutOfReach(&self.files) };
        let place = Place {
            is_brief: self.is_brief(),
            ..place::find(engine, cgroup, member.as_ref(), belief)?
        };
        let files = place.files.clone();
        // Grants end with their sandbox, and these sources may have been taken from one.
        let sources = self.sources.with_grants([]);
        // The old programs go only once the new ones are on.
        let new = engine.attach(self.given_name(), sources, place, member.as_ref())?;
        self.files = files;
        self.sandbox.replace(new).map_or(Ok(()), |old| engine.end_now(&old))
    }

    /// Two sets of programs over one socket would undo each other's redirects.
    fn check_alone(&self, engine: &Engine, cgroup: &Path) -> Result<()> {
        let own = Process::open(std::process::id())?.cgroup()?;
        ensure!(
            !own.is_some_and(|own| own.starts_with(cgroup)),
            "the daemon itself runs in that cgroup"
        );
        ensure!(!Footprint::is_in_a_run(cgroup)?, "that cgroup belongs to a `run` sandbox");
        for other in engine.sandboxes() {
            let overlaps = other.cgroup().starts_with(cgroup) || cgroup.starts_with(other.cgroup());
            let is_ours =
                self.sandbox.iter().chain(&self.replaces).any(|ours| ours.id() == other.id());
            ensure!(
                !overlaps || is_ours,
                "it overlaps {}, which is guarded already. Detach that first",
                other.name
            );
        }
        Ok(())
    }

    /// Takes the programs off.
    pub fn release(&mut self, engine: &Engine) -> Result<()> {
        self.sandbox
            .take()
            .map_or(Ok(()), |sandbox| engine.end_now(&sandbox))
            .context("cannot detach it")
    }

    /// Gives the attachment another policy.
    pub fn set_policy(&mut self, engine: &Engine, sources: Sources) -> Result<Vec<String>> {
        let sandbox = self.sandbox.as_ref();
        let outcome = sandbox.map_or(Ok(Vec::new()), |it| engine.set_policy(it, sources.clone()));
        if engine::is_in_force(&outcome) {
            self.sources = sources;
        }
        outcome
    }

    fn inspect(
        &self,
        engine: &Engine,
        cgroup: &Path,
        unit: Option<&Unit>,
        caller: Option<u32>,
    ) -> BTreeSet<String> {
        let policy_files = &match &self.sandbox {
            Some(sandbox) => sandbox.policy().files.clone(),
            None => Policy::compile(&self.sources).map(|policy| policy.files).unwrap_or_default(),
        };
        let mut inspection = Inspection { cgroup, policy_files, findings: BTreeSet::new() };
        inspection.processes(|process| Some(process.pid) == caller);
        unit.iter().for_each(|unit| inspection.unit(unit, engine));
        inspection.findings
    }

    /// `unread` says why its policy could not be read.
    pub fn status(&self, engine: &Engine, unread: Option<&String>) -> Status {
        let mut status = match (&self.sandbox, self.live_place()) {
            (Some(sandbox), Some(place)) => {
                let mut notes =
                    Vec::from_iter(self.inspect(engine, &place.cgroup, self.unit.as_ref(), None));
                notes.extend(
                    sandbox.foreign_socket().unwrap_or_else(|error| Some(format!("{error:#}"))),
                );
                let state = if notes.is_empty() { State::Guarded } else { State::Bypassable };
                Status { state, notes, ..sandbox.status() }
            }
            _ => {
                let is_running =
                    self.cgroup.as_ref().is_some_and(|cgroup| Cgroup(cgroup).is_populated());
                let (state, note) = match is_running {
                    true => (State::Unguarded, "its cgroup was recreated, and is not guarded yet"),
                    false if self.failure.is_some() => {
                        (State::Unguarded, "it may be running, but cannot be found")
                    }
                    false => (State::Waiting, "it is not running"),
                };
                let cgroup = self.cgroup.clone();
                Status { cgroup, state, notes: vec![note.to_owned()], ..Status::default() }
            }
        };
        if self.had_gap && status.state == State::Guarded {
            status.state = State::Late;
            status.notes.push(GAP.to_owned());
        }
        if let Some(error) = unread {
            status.state = if status.state.is_healthy() { State::Closed } else { status.state };
            status.notes.push(format!("it is allowed nothing until a reload: {error}"));
        }
        status.notes.extend(self.failure.clone());
        let Attachment { name, target, .. } = &self.attachment;
        Status { name: name.clone(), target: target.to_string(), ..status }
    }
}

/// What to tell of a sandbox that decrypts TLS.
pub fn bundle_note(sandbox: &Sandbox) -> Option<String> {
    sandbox.policy().network.decrypts().then(|| {
        let bundle = sandbox.footprint.directory.join(crate::relay::BUNDLE);
        format!("Its HTTP rules decrypt TLS. Have it trust the bundle {}", bundle.display())
    })
}

const GAP: &str = "its cgroup was recreated, and ran unguarded until the daemon noticed. Have it attach \
    itself as it starts: ExecStartPre in a unit, the egresswall runtime in Docker";
