//! The sandboxes of one node's pods.

use std::collections::HashMap;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use kube::ResourceExt;

use super::journal::Journal;
use super::linger::Lingering;
use super::pod::{Condition, GUARDED, Pod, PodExt};
use super::policies::{Entry, Part, Selection, merge};
use super::resolver::ClusterDns;
use super::{Installation, cgroups};
use crate::engine::{
    self, Cgroup, Engine, Footprint, Origin, Orphan, Place, Sandbox, State, Status,
};

/// The reason of a condition that is the node's fault, and not the pod's or its policy's.
pub const FAILED: &str = "Failed";
const BYPASSABLE: &str = "Bypassable";

pub struct Guarded {
    sandbox: Arc<Sandbox>,
    pub journal: Arc<Journal>,
    /// Names the versions that are in force. A sandbox that was taken over has none yet.
    stamp: Option<String>,
    lingering: Lingering,
}

pub struct Guards {
    engine: Arc<Engine>,
    installation: Installation,
    dns: ClusterDns,
    kubelet_root: String,
    orphans: Vec<Orphan>,
    /// Both by the pod's id.
    pub pods: HashMap<String, Guarded>,
    pub conditions: HashMap<String, Condition>,
}

impl Guards {
    /// Refuses a node that has sandboxes which are no pods.
    pub fn check_leftovers() -> Result<()> {
        ensure!(
            Footprint::recorded().iter().all(|found| cgroups::id_of(&found.guarded()).is_some()),
            "a host daemon has left sandboxes on this node. Run `egresswall daemon --remove` there \
             while this pod is off the node, or restart the node"
        );
        Ok(())
    }

    /// Starts with the sandboxes that the engine has taken over.
    pub fn new(
        engine: Arc<Engine>,
        orphans: Vec<Orphan>,
        installation: Installation,
        dns: ClusterDns,
        kubelet_root: &str,
    ) -> Self {
        let mut sandboxes = engine.sandboxes();
        let ((pods, conditions), kubelet_root) = (Default::default(), kubelet_root.to_owned());
        let mut guards =
            Self { engine, installation, dns, kubelet_root, orphans, pods, conditions };
        // A crash can leave two for a pod that was changing its network. The later one stays.
        let has_network =
            |place: &Place| place.network_file.as_ref().is_some_and(|file| file.exists());
        sandboxes.sort_by_key(|sandbox| place(sandbox).is_some_and(has_network));
        for sandbox in sandboxes {
            if let Some(id) = cgroups::id_of(sandbox.cgroup())
                && let Err(error) = guards.insert(id, sandbox, None)
            {
                tracing::error!("{error:#}");
            }
        }
        guards
    }

    /// Guards a pod whose network has just been made, or says why it must not start.
    pub fn admit(&mut self, pod: &Pod, selection: &Selection<'_>, network: &Path) -> Result<()> {
        let loopholes = pod.loopholes(&self.installation);
        let former = self.former(pod, selection);
        let (condition, may_start) = match selection.invalid {
            None if selection.is_none() && former.is_empty() => return self.release(pod.id()),
            Some(entry) => (invalid(entry), false),
            // Audit mode has nothing to get round.
            None if !loopholes.is_empty() && !selection.is_audit() => {
                (bypassable(&loopholes), false)
            }
            None => match self.guard(pod, selection, &former, Some(network)) {
                Ok(condition) => (condition.context("the pod has no cgroup")?, true),
                Err(error) => (failed(&error), false),
            },
        };
        self.conditions.insert(pod.id().to_owned(), condition.clone());
        ensure!(may_start, condition.message);
        Ok(())
    }

    /// Brings a pod into line with its policies, whether or not it runs.
    pub fn follow(&mut self, pod: &Pod, selection: &Selection<'_>) {
        let former = self.former(pod, selection);
        let is_guarded = self.pods.contains_key(pod.id());
        let outcome = match selection.invalid {
            // An invalid policy changes nothing for a pod that runs.
            Some(entry) if selection.chosen.is_empty() => Ok(is_guarded.then(|| invalid(entry))),
            _ if !selection.is_none() || !former.is_empty() => {
                self.guard(pod, selection, &former, None)
            }
            _ if pod.is_ending() => Ok(None),
            _ => self.release(pod.id()).map(|()| None),
        };
        let Some(condition) = outcome.unwrap_or_else(|error| Some(failed(&error))) else {
            if pod.is_ending() {
                self.conditions.remove(pod.id());
            }
            return;
        };
        let before = self.conditions.insert(pod.id().to_owned(), condition.clone());
        if !condition.holds() && before.as_ref() != Some(&condition) {
            tracing::warn!(sandbox = name(pod), "{}", condition.message);
        }
    }

    fn former(&mut self, pod: &Pod, selection: &Selection<'_>) -> Vec<Part> {
        let Some(guarded) = self.pods.get_mut(pod.id()) else { return Vec::new() };
        guarded.lingering.parts(&guarded.sandbox.sources(), pod, selection, Instant::now())
    }

    /// Gives the pod's condition, or none if there is nothing to guard yet.
    fn guard(
        &mut self,
        pod: &Pod,
        selection: &Selection<'_>,
        former: &[Part],
        new_network: Option<&Path>,
    ) -> Result<Option<Condition>> {
        let chosen = &selection.chosen;
        let stamps = chosen.iter().map(|(entry, version)| entry.stamp(version));
        let lingering = former.iter().map(|part| format!("{} (no longer selects it)", part.name));
        let stamp = Vec::from_iter(stamps.chain(lingering)).join(", ");
        let sources = || merge(chosen, former, &self.dns.domain);
        let inode = |file: &Path| {
            let found =
                fs::metadata(file).with_context(|| format!("cannot find {}", file.display()));
            found.map(|found| found.ino())
        };
        let network = new_network.map(inode).transpose()?;
        let is_current =
            |place: &Place| is_live(place) && network.is_none_or(|new| new == place.network);

        match self.pods.get_mut(pod.id()) {
            Some(guarded) if place(&guarded.sandbox).is_some_and(is_current) => {
                if guarded.stamp.as_ref() != Some(&stamp) {
                    let notes = self.engine.set_policy(&guarded.sandbox, sources())?;
                    notes.iter().for_each(|note| tracing::info!("{note}"));
                    guarded.stamp = Some(stamp.clone());
                }
            }
            _ => {
                let cgroup = match self.cgroup(pod) {
                    Err(_) if network.is_none() && (!pod.has_started() || pod.is_ending()) => {
                        return Ok(None);
                    }
                    found => found?,
                };
                let founder = match network {
                    Some(_) => None,
                    None => {
                        cgroups::founder(&cgroup, self.engine.home_network(), pod.spec.host_network)
                    }
                };
                let network = match (network, &founder) {
                    (Some(network), _) => network,
                    (None, Some(founder)) => founder.namespace("net")?,
                    (None, None) => return Ok(None),
                };
                let place = Place {
                    cgroup_id: Cgroup(&cgroup).id().context("its cgroup has gone")?,
                    cgroup: cgroup.clone(),
                    network,
                    network_file: new_network.map(Into::into),
                    files: Some(self.dns.files(pod.home())),
                    is_brief: true,
                };
                let sandbox = self.engine.attach(&name(pod), sources(), place, founder.as_ref())?;
                self.insert(pod.id().to_owned(), sandbox, Some(stamp.clone()))?;
                self.remove_orphans(|orphan| orphan.cgroup == cgroup)?;
            }
        }
        let loopholes = pod.loopholes(&self.installation);
        Ok(Some(if loopholes.is_empty() {
            Condition::new(GUARDED, true, "Guarded", format!("Guarded by {stamp}"))
        } else {
            bypassable(&loopholes)
        }))
    }

    fn cgroup(&self, pod: &Pod) -> Result<PathBuf> {
        let found = cgroups::find(&engine::cgroups()?.root, &self.kubelet_root, pod.id());
        found.context("cannot find the pod's cgroup. Set the chart's cgroupRoot to kubelet's")
    }

    /// The old programs go only once the new ones are on.
    fn insert(&mut self, id: String, sandbox: Arc<Sandbox>, stamp: Option<String>) -> Result<()> {
        let journal = Journal::new(&self.engine, &sandbox);
        let guarded = Guarded {
            sandbox: sandbox.clone(),
            journal: journal.clone(),
            stamp,
            lingering: Lingering::default(),
        };
        if let Some(old) = self.pods.insert(id, guarded) {
            self.engine.end_now(&old.sandbox)?;
        }
        // On the node's own network, anyone could read it.
        if place(&sandbox).is_some_and(|place| place.network != self.engine.home_network())
            && let Err(error) = journal.serve(&sandbox)
        {
            tracing::warn!(sandbox = sandbox.name, "it cannot read its denials: {error:#}");
        }
        Ok(())
    }

    fn release(&mut self, id: &str) -> Result<()> {
        self.conditions.remove(id);
        self.remove_orphans(|orphan| cgroups::id_of(&orphan.cgroup).is_some_and(|its| its == id))?;
        self.pods.remove(id).map_or(Ok(()), |guarded| self.engine.end_now(&guarded.sandbox))
    }

    fn remove_orphans(&mut self, chosen: impl Fn(&Orphan) -> bool) -> Result<()> {
        let mut removed = self.orphans.extract_if(.., |orphan| chosen(orphan));
        removed.try_for_each(|orphan| orphan.footprint.remove())
    }

    /// Ends the sandboxes whose cgroup has gone. Nothing else shows that a pod has: its processes
    /// can outlive its object, and a DEL can come after the ADD of its next network.
    pub fn sweep(&mut self) -> Result<()> {
        let gone =
            self.pods.iter().filter(|(_, guarded)| !place(&guarded.sandbox).is_some_and(is_live));
        for id in Vec::from_iter(gone.map(|(id, _)| id.clone())) {
            self.release(&id)?;
        }
        self.remove_orphans(|orphan| !orphan.cgroup.exists())
    }

    pub fn statuses(&self) -> Vec<Status> {
        let guarded = self.pods.iter().map(|(id, guarded)| {
            let fault = self.conditions.get(id).filter(|condition| !condition.holds());
            let state = match fault.map(|fault| fault.reason.as_str()) {
                Some(BYPASSABLE) => State::Bypassable,
                _ => State::Guarded,
            };
            let notes = fault.iter().map(|fault| fault.message.clone()).collect();
            Status { state, notes, target: "pod".into(), ..guarded.sandbox.status() }
        });
        let closed = self.orphans.iter().map(|orphan| Status {
            name: orphan.name.clone(),
            state: State::Closed,
            notes: vec![orphan.cause.clone()],
            ..Status::default()
        });
        guarded.chain(closed).collect()
    }
}

/// Neither part can hold an underscore.
fn name(pod: &Pod) -> String {
    format!("{}_{}", pod.home(), pod.name_any())
}

fn place(sandbox: &Sandbox) -> Option<&Place> {
    match &sandbox.origin {
        Origin::Attached(place) => Some(place),
        Origin::Run { .. } | Origin::Namespace => None,
    }
}

fn is_live(place: &Place) -> bool {
    Cgroup(&place.cgroup).id() == Some(place.cgroup_id)
}

fn invalid(entry: &Entry) -> Condition {
    let message = format!("the EgressPolicy {} is not valid. Its status says why", entry.name);
    Condition::new(GUARDED, false, "InvalidPolicy", message)
}

fn bypassable(loopholes: &[String]) -> Condition {
    let message = format!("it could get round the firewall: {}", loopholes.join("; "));
    Condition::new(GUARDED, false, BYPASSABLE, message)
}

fn failed(error: &anyhow::Error) -> Condition {
    Condition::new(GUARDED, false, FAILED, format!("cannot guard it: {error:#}"))
}
