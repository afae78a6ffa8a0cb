//! One node's engine, which follows that node's pods and the cluster's policies.

use std::collections::{BTreeSet, HashSet};
use std::fs;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use kube::ResourceExt;
use nix::sys::statfs::{BPF_FS_MAGIC, statfs};
use parking_lot::Mutex;
use tokio::sync::{Notify, mpsc};
use tokio::task::{JoinSet, block_in_place};
use tokio::time::{sleep, timeout};

use super::api::Cluster;
use super::arrivals::Attendance;
use super::guards::{FAILED, Guards};
use super::handover::Listeners;
use super::install::Installer;
use super::plugin::{POLICIES, SOCKET, UNSELECTED};
use super::pod::{GUARDED, Pod, PodExt};
use super::policies::{Policies, Selection};
use super::readiness::Readiness;
use super::resolver::ClusterDns;
use super::{NodeOptions, reports};
use crate::control::{self, Administrator, Attachment, Peer, Server};
use crate::daemon::metrics;
use crate::engine::{self, Engine, Settings, Status};
use crate::events::Event;

const TICK: Duration = Duration::from_secs(1);
/// Of each pod's two event files. They are in the node's `/run`, which containers need to start.
const EVENT_FILE: u64 = 512 << 10;

pub struct Node {
    options: Arc<NodeOptions>,
    installer: Arc<Installer>,
    pub cluster: Arc<Cluster>,
    pub engine: Arc<Engine>,
    pub state: Mutex<State>,
    pub turn: tokio::sync::Mutex<()>,
    pub conditions_changed: Notify,
}

pub struct State {
    pub guards: Guards,
    /// These two come from the API server, now or before a restart.
    pub policies: Policies,
    pub unselected: BTreeSet<String>,
    /// How many changes to the policies have been taken in, and how many written down.
    revision: Option<u64>,
    saved: Option<u64>,
    pub attendance: Attendance,
    /// Every pod has been looked at once, so a missing condition means that it should have none.
    looking_since: Option<Instant>,
}

impl Node {
    /// Checks all that can be checked while another engine serves the node.
    pub fn rehearse(options: &NodeOptions) -> Result<()> {
        Self::survey(options).and_then(|_| Engine::rehearse())
    }

    fn survey(options: &NodeOptions) -> Result<ClusterDns> {
        // One that we mounted would go with this container, and the filter with it.
        ensure!(
            statfs("/sys/fs/bpf").is_ok_and(|found| found.filesystem_type() == BPF_FS_MAGIC),
            "the node has no bpffs. Mount it there with `mount -t bpf bpf /sys/fs/bpf`, and delete this pod"
        );
        Guards::check_leftovers()?;
        ClusterDns::parse(&fs::read_to_string("/etc/resolv.conf")?, &options.installation.namespace)
    }

    /// Starts the engine, with every sandbox that the last one left.
    pub fn start(
        options: &Arc<NodeOptions>,
        cluster: &Arc<Cluster>,
        installer: &Arc<Installer>,
        listeners: &Listeners,
    ) -> Result<Arc<Self>> {
        let (dns, installation) = (Self::survey(options)?, options.installation.clone());
        let settings = Settings { event_file: Some(EVENT_FILE), ..Settings::default() };
        let (engine, orphans) = Engine::daemon(settings, Box::new(listeners.clone()))?;
        // Dropping it would take the pins out of the maps.
        std::mem::forget(engine.clone());
        let state = State {
            guards: Guards::new(engine.clone(), orphans, installation, dns, &options.cgroup_root),
            policies: engine::restore(POLICIES.as_ref()).unwrap_or_default(),
            unselected: engine::restore(UNSELECTED.as_ref()).unwrap_or_default(),
            revision: None,
            saved: None,
            attendance: Attendance::default(),
            looking_since: None,
        };
        Ok(Arc::new(Self {
            options: options.clone(),
            installer: installer.clone(),
            cluster: cluster.clone(),
            engine,
            state: state.into(),
            turn: Default::default(),
            conditions_changed: Notify::new(),
        }))
    }

    pub async fn serve(self: Arc<Self>, readiness: Arc<Readiness>) -> Result<!> {
        let NodeOptions { metrics_address, metrics_port, node, .. } = &*self.options;
        let server = Server::new(self.engine.clone(), Some(self.clone()));
        let mut tasks = JoinSet::new();
        let address = metrics_address.map(|ip| SocketAddr::new(ip, *metrics_port));
        metrics::serve(address, &server, &mut tasks)?;
        tasks.spawn(server.accept(control::listen(&control::daemon_socket(), 0, 0o600)?, None));
        tasks.spawn(self.clone().tend(readiness));
        tasks.spawn(self.clone().report());
        let calls = control::listen(SOCKET.as_ref(), 0, 0o600)?;
        tracing::info!(sandboxes = self.engine.sandboxes().len(), "serving {node}");
        tokio::select! {
            ended = self.clone().accept(calls) => ended,
            ended = tasks.join_next() => bail!("a task has ended: {ended:?}"),
        }
    }

    /// Lets nothing change any more.
    pub async fn retire(&self) {
        block_in_place(|| std::mem::forget(self.state.lock()));
        self.engine.retire().await;
    }

    /// Takes in the policies' watch, and gives the pods once both have been listed.
    pub fn refresh(&self, state: &mut State) -> Option<Vec<Arc<Pod>>> {
        let revision = Some(self.cluster.policies.revision());
        if state.revision != revision {
            let objects = self.cluster.policies.all()?;
            state.policies = state.policies.succeeded_by(objects.iter().map(Arc::as_ref));
            state.revision = revision;
        }
        self.cluster.pods.all()
    }

    async fn tend(self: Arc<Self>, readiness: Arc<Readiness>) {
        let events = reports::start_sending(self.cluster.client.clone(), self.options.node.clone());
        loop {
            readiness.set(block_in_place(|| self.look(&events)));
            sleep(TICK / 10).await;
            timeout(TICK, self.cluster.changed.notified()).await.ok();
        }
    }

    fn look(&self, events: &mpsc::Sender<(Arc<Pod>, Event)>) -> Result<()> {
        let is_exempt = |pod: &Pod| self.options.installation.exempts(pod.home());
        let pods = self.refresh(&mut self.state.lock());
        let mut unselected = BTreeSet::new();
        for pod in pods.iter().flatten() {
            // Locked for one pod at a time, so that a pod that is starting does not wait for all.
            let State { guards, policies, .. } = &mut *self.state.lock();
            // Its labels may have changed since the list was taken.
            let Some(pod) = self.cluster.pods.latest(pod) else { continue };
            let selection =
                if is_exempt(&pod) { Selection::default() } else { policies.select(&pod) };
            unselected.extend(selection.is_none().then(|| pod.id().to_owned()));
            guards.follow(&pod, &selection);
            for denial in
                guards.pods.get(pod.id()).iter().flat_map(|guarded| guarded.journal.news())
            {
                events.try_send((pod.clone(), denial)).ok();
            }
        }
        let state = &mut *self.state.lock();
        state.guards.sweep()?;
        let pods = pods
            .and(self.cluster.pods.all())
            .context("the API server has not listed the pods and policies")?;
        let ids: HashSet<_> = pods.iter().map(|pod| pod.id()).collect();
        state.guards.conditions.retain(|id, _| ids.contains(id.as_str()));
        let looking_since = *state.looking_since.get_or_insert_with(Instant::now);
        state.save(unselected)?;

        let since = self.installer.installed_since()?.max(looking_since);
        let calls = |pod: &&Pod| !is_exempt(pod) && !pod.spec.host_network && !pod.is_static();
        let calling: Vec<_> = pods.iter().map(Arc::as_ref).filter(calls).collect();
        state.attendance.check(&calling, since, Instant::now())?;
        match state.guards.conditions.iter().find(|(_, condition)| condition.reason == FAILED) {
            Some((id, condition)) => bail!("pod {id}: {}", condition.message),
            None => Ok(()),
        }
    }

    /// Keeps each pod's condition as it should be.
    async fn report(self: Arc<Self>) {
        loop {
            let conditions = block_in_place(|| {
                let state = self.state.lock();
                state.looking_since.map(|_| state.guards.conditions.clone())
            });
            let mut pause = TICK / 10;
            if let Some(conditions) = conditions {
                for pod in self.cluster.pods.all().into_iter().flatten() {
                    let wanted = conditions.get(pod.id());
                    if wanted != pod.condition(GUARDED)
                        && !pod.is_ending()
                        && let Err(error) =
                            reports::set_condition(&self.cluster.client, &pod, wanted).await
                    {
                        tracing::warn!("cannot set the condition of {}: {error:#}", pod.name_any());
                        pause = 5 * TICK;
                    }
                }
            }
            // Time for the watch to show what has been written.
            sleep(pause).await;
            // A pod that has an address and no condition would turn its policy to Pending.
            timeout(TICK, self.conditions_changed.notified()).await.ok();
        }
    }
}

impl State {
    /// Writes down what the plugin and the next engine need in an outage.
    fn save(&mut self, unselected: BTreeSet<String>) -> Result<()> {
        let is_behind = self.saved != self.revision;
        if is_behind {
            engine::save(POLICIES.as_ref(), &self.policies)?;
        }
        if is_behind || unselected != self.unselected {
            (self.unselected, self.saved) = (unselected, None);
            engine::save(UNSELECTED.as_ref(), &self.unselected)?;
        }
        self.saved = self.revision;
        Ok(())
    }
}

const MANAGED: &str = "this engine follows the cluster's EgressPolicies. Change those";

impl Administrator for Node {
    fn attach(&self, _: Attachment, _: &Peer) -> Result<Vec<String>> {
        bail!(MANAGED)
    }

    fn detach(&self, _: &str) -> Result<Vec<String>> {
        bail!(MANAGED)
    }

    fn reload(&self) -> Result<Vec<String>> {
        bail!(MANAGED)
    }

    fn statuses(&self, _: bool) -> Vec<Status> {
        self.state.lock().guards.statuses()
    }
}
