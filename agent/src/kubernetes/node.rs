//! The DaemonSet's process: one engine, which follows its node's pods and the cluster's policies.

use std::collections::HashSet;
use std::convert::Infallible;
use std::fs::{self, File};
use std::net::{IpAddr, SocketAddr};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use agent_common::maps::SandboxId;
use anyhow::{Context, Result, bail, ensure};
use k8s_openapi::api::apps::v1::DaemonSet;
use k8s_openapi::api::core::v1::ServiceAccount;
use kube::api::PostParams;
use kube::{Api, Client, Config, ResourceExt};
use nix::sys::statfs::{BPF_FS_MAGIC, statfs};
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::net::{UnixListener, UnixStream};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::{Notify, mpsc};
use tokio::task::{JoinSet, block_in_place};
use tokio::time::{sleep, timeout};

use super::api::{self, Mirror, in_time};
use super::guards::{FAILED, Guards};
use super::install::{Directories, allow_missing};
use super::plugin::{ACCESS, Access, Arrival, Call, POLICIES, SOCKET};
use super::pod::{self, GUARDED, Pod, PodExt};
use super::policies::{Policies, Selection};
use super::resolver::ClusterDns;
use super::{Installation, NAME, reports};
use crate::control::{self, Administrator, Attachment, Peer, Server};
use crate::daemon::{self, metrics};
use crate::engine::{self, Engine, Settings, Status, Vault};
use crate::events::Event;

const TICK: Duration = Duration::from_secs(1);
/// How long a pod's start waits for the watches to catch up, and how often it looks.
const LAG: Duration = Duration::from_secs(10);
const LOOK: Duration = Duration::from_millis(10);
/// The plugin's token outlasts any likely outage of the engine, and is renewed long before its end.
const TOKEN_LIFE: Duration = Duration::from_hours(7 * 24);
const TOKEN_RENEWAL: Duration = Duration::from_hours(6);

#[derive(clap::Args)]
pub struct NodeOptions {
    #[command(flatten)]
    installation: Installation,

    #[command(flatten)]
    directories: Directories,

    /// This node's name
    #[arg(long)]
    node: String,

    /// kubelet's cgroupRoot
    #[arg(long, value_name = "PATH", default_value = "/")]
    cgroup_root: String,

    /// Serve Prometheus metrics at this address
    #[arg(long, value_name = "IP")]
    metrics_address: Option<IpAddr>,

    #[arg(long, value_name = "PORT", default_value_t = 9464)]
    metrics_port: u16,
}

struct Node {
    options: NodeOptions,
    client: Client,
    pods: Mirror<pod::Spec, pod::Status>,
    objects: Mirror<Value, Value>,
    state: Mutex<State>,
    /// Calls wait here and not for the state, so that threads are left for the resolvers.
    turn: tokio::sync::Mutex<()>,
}

struct State {
    guards: Guards,
    policies: Policies,
    /// They come from the API server, now or before a restart.
    are_known: bool,
    is_saved: bool,
    /// Why pods could start unguarded here.
    fault: Option<String>,
    /// Every pod has been looked at once, so a missing condition means that it should have none.
    has_looked: bool,
}

/// Serves until it is told to stop. Pods stay guarded, unless the DaemonSet is being deleted.
pub fn serve_node(options: NodeOptions) -> Result<Infallible> {
    // A container's own view of the cgroup tree ends at itself.
    let cgroups = File::open("/proc/1/ns/cgroup").context("cannot see the node's first process")?;
    rustix::thread::move_into_link_name_space(cgroups.as_fd(), None)
        .context("cannot enter the node's cgroup namespace")?;
    // One that we mounted would go with this container, and the filter with it.
    ensure!(
        statfs("/sys/fs/bpf").is_ok_and(|found| found.filesystem_type() == BPF_FS_MAGIC),
        "the node has no bpffs. Mount it there with `mount -t bpf bpf /sys/fs/bpf`"
    );
    let runtime = engine::runtime()?;
    let _alone = daemon::lock()?;
    runtime.block_on(async {
        let mut terminate = signal(SignalKind::terminate())?;
        let config = api::in_cluster()?;
        let client = Client::try_from(config.clone())?;
        let dns = ClusterDns::parse(
            &fs::read_to_string("/etc/resolv.conf")?,
            &options.installation.namespace,
        )?;
        let address = options.metrics_address.map(|ip| SocketAddr::new(ip, options.metrics_port));

        let changed = Arc::new(Notify::new());
        let own = format!("spec.nodeName={}", options.node);
        let pods = Mirror::start(&client, api::pod_kind(), &own, changed.clone());
        let objects = Mirror::start(&client, api::policy_kind(), "", changed.clone());
        let started = Engine::daemon(Settings::default(), Box::new(NoVault))?;
        let engine = started.0.clone();
        let (installation, root) = (options.installation.clone(), options.cgroup_root.clone());
        let saved = engine::restore(POLICIES.as_ref()).ok();
        let state = Mutex::new(State {
            guards: block_in_place(|| Guards::new(started, installation, dns, root))?,
            are_known: saved.is_some(),
            policies: saved.unwrap_or_default(),
            is_saved: false,
            fault: Some("it is starting".into()),
            has_looked: false,
        });
        let node =
            Arc::new(Node { options, client, pods, objects, state, turn: Default::default() });

        let server = Server::new(engine.clone(), Some(node.clone()));
        let mut tasks = JoinSet::new();
        metrics::serve(address, &server, &mut tasks)?;
        tasks.spawn(server.accept(control::listen(&control::daemon_socket(), 0, 0o600)?, None));
        tasks.spawn(node.clone().accept(control::listen(SOCKET.as_ref(), 0, 0o600)?));
        let program = std::env::current_exe()?;
        block_in_place(|| {
            node.options.directories.install_program(program.parent().unwrap_or(&program))
        })?;
        tasks.spawn(node.clone().renew_access(config));
        tasks.spawn(node.clone().tend(changed));
        tasks.spawn(node.clone().report());
        tracing::info!(sandboxes = engine.sandboxes().len(), "serving {}", node.options.node);

        tokio::select! {
            _ = terminate.recv() => {}
            ended = tasks.join_next() => {
                tracing::error!("a task has ended: {ended:?}");
                std::process::exit(1)
            }
        }
        let is_uninstall = node.is_being_uninstalled().await;
        tasks.shutdown().await;
        if is_uninstall {
            node.clear_up(&engine).await?;
            tracing::info!("uninstalled; this node's pods are no longer guarded");
        } else {
            engine.freeze();
            tracing::info!("stopped; what is guarded stays closed");
        }
        // Without unwinding, which would take the pins out of the maps.
        std::process::exit(0)
    })
}

impl Node {
    /// Takes in the policies' watch, and gives the pods once both have been listed.
    fn refresh(&self, state: &mut State) -> Option<Vec<Arc<Pod>>> {
        let objects = self.objects.all()?;
        let next = state.policies.succeeded_by(objects.iter().map(Arc::as_ref));
        state.are_known = true;
        if next != state.policies {
            (state.policies, state.is_saved) = (next, false);
        }
        let mut pods = self.pods.all()?;
        pods.retain(|pod| !self.options.installation.exempts(pod.home()));
        Some(pods)
    }

    async fn tend(self: Arc<Self>, changed: Arc<Notify>) {
        let events = reports::start_sending(self.client.clone(), self.options.node.clone());
        loop {
            let fault =
                block_in_place(|| self.look(&events)).err().map(|error| format!("{error:#}"));
            if std::mem::replace(&mut self.state.lock().fault, fault.clone()) != fault {
                tracing::info!(
                    "{}",
                    fault.map_or("ready".into(), |fault| format!("not ready: {fault}"))
                );
            }
            sleep(TICK / 10).await;
            timeout(TICK, changed.notified()).await.ok();
        }
    }

    fn look(&self, events: &mpsc::Sender<(Arc<Pod>, Event)>) -> Result<()> {
        let pods = self.refresh(&mut self.state.lock());
        for pod in pods.iter().flatten() {
            // Locked for one pod at a time, so that a pod that is starting does not wait for all.
            let State { guards, policies, .. } = &mut *self.state.lock();
            // Its labels may have changed since the list was taken.
            let Some(pod) = self.pods.latest(pod) else { continue };
            guards.follow(&pod, &policies.select(&pod));
            for denial in
                guards.pods.get(pod.id()).iter().flat_map(|guarded| guarded.journal.news())
            {
                events.try_send((pod.clone(), denial)).ok();
            }
        }
        let state = &mut *self.state.lock();
        state.guards.sweep()?;
        let pods = pods
            .and(self.pods.all())
            .context("the API server has not listed the pods and policies")?;
        let ids: HashSet<_> = pods.iter().map(|pod| pod.id()).collect();
        state.guards.conditions.retain(|id, _| ids.contains(id.as_str()));
        state.has_looked = true;
        if !state.is_saved {
            engine::save(POLICIES.as_ref(), &state.policies)?;
            state.is_saved = true;
        }
        self.options.directories.chain(&self.options.installation)?;
        ensure!(Path::new(ACCESS).exists(), "the CNI plugin has no token yet");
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
                state.has_looked.then(|| state.guards.conditions.clone())
            });
            let mut pause = TICK;
            if let Some(conditions) = conditions {
                for pod in self.pods.all().into_iter().flatten().filter(|pod| !pod.has_ended()) {
                    let wanted = conditions.get(pod.id());
                    if wanted != pod.condition(GUARDED)
                        && pod.metadata.deletion_timestamp.is_none()
                        && let Err(error) = reports::set_condition(&self.client, &pod, wanted).await
                    {
                        tracing::warn!("cannot set the condition of {}: {error:#}", pod.name_any());
                        pause = 5 * TICK;
                    }
                }
            }
            sleep(pause).await;
        }
    }

    async fn accept(self: Arc<Self>, listener: UnixListener) {
        loop {
            match listener.accept().await {
                Ok((stream, _)) => drop(tokio::spawn(self.clone().answer(stream))),
                Err(_) => sleep(TICK / 10).await,
            }
        }
    }

    async fn answer(self: Arc<Self>, stream: UnixStream) -> Result<()> {
        let (mut stream, mut line) = (BufReader::new(stream), String::new());
        stream.read_line(&mut line).await?;
        let answer = match serde_json::from_str(&line)? {
            Call::Ready => {
                self.in_turn(|| self.state.lock().fault.clone()).await.map_or(Ok(()), Err)
            }
            Call::Add(arrival) => self.add(&arrival).await.map_err(|error| format!("{error:#}")),
        };
        Ok(stream.write_all(format!("{}\n", json!(answer)).as_bytes()).await?)
    }

    async fn in_turn<T>(&self, work: impl FnOnce() -> T) -> T {
        let _turn = self.turn.lock().await;
        block_in_place(work)
    }

    async fn add(&self, arrival: &Arrival) -> Result<()> {
        let start = Instant::now();
        // In an outage, what the watches last said has to do.
        let now = api::read_now(&self.client, &arrival.namespace, &arrival.name).await.ok();
        let network = Path::new("/proc/1/root").join(arrival.network.strip_prefix("/")?);
        let attempt = || {
            let state = &mut *self.state.lock();
            let is_guarded = state.guards.pods.contains_key(&arrival.id);
            let is_unselected = match &now {
                Some((objects, Some(pod))) if pod.id() == arrival.id => {
                    matches!(state.policies.succeeded_by(objects).select(pod), Selection::None)
                }
                Some((objects, _)) => objects.is_empty(),
                None => state.are_known && state.policies.of(&arrival.namespace).is_empty(),
            };
            if is_unselected && !is_guarded {
                return Some(Ok(()));
            }
            let pod = self.refresh(state)?.into_iter().find(|pod| pod.id() == arrival.id)?;
            let has_caught_up = now.as_ref().is_none_or(|(objects, now)| {
                objects.iter().all(|object| state.policies.has_seen(object))
                    && now.as_ref().is_none_or(|now| now.labels() == pod.labels())
            });
            has_caught_up.then(|| state.guards.admit(&pod, &state.policies.select(&pod), &network))
        };
        loop {
            if let Some(outcome) = self.in_turn(attempt).await {
                tracing::info!(pod = arrival.name, took = ?start.elapsed(), admitted = outcome.is_ok(), "network added");
                return outcome;
            }
            ensure!(
                start.elapsed() < LAG,
                "this node has not yet heard of it, or of its policies, from the API server"
            );
            sleep(LOOK).await;
        }
    }

    /// Gives the plugin a token of its own: ours ends with this pod, just when the plugin needs one.
    async fn renew_access(self: Arc<Self>, config: Config) {
        let accounts = Api::<ServiceAccount>::namespaced(
            self.client.clone(),
            &self.options.installation.namespace,
        );
        let renew = async || {
            let request = json!({
                "apiVersion": "authentication.k8s.io/v1",
                "kind": "TokenRequest",
                "spec": { "expirationSeconds": TOKEN_LIFE.as_secs() },
            });
            let (account, options) = (format!("{NAME}-cni"), PostParams::default());
            let granted: Value =
                in_time(accounts.create_subresource("token", &account, &options, &request)).await?;
            let token =
                granted["status"]["token"].as_str().context("the answer has no token")?.to_owned();
            let (server, roots) = (config.cluster_url.to_string(), config.root_cert.clone());
            engine::save(ACCESS.as_ref(), &Access { server, roots, token })
        };
        loop {
            let renewed = renew().await.inspect_err(|error| {
                tracing::warn!("cannot get a token for the CNI plugin: {error:#}")
            });
            sleep(if renewed.is_ok() { TOKEN_RENEWAL } else { 5 * TICK }).await;
        }
    }

    /// Only the API server's word counts. Whatever else stops this pod leaves the others guarded.
    async fn is_being_uninstalled(&self) -> bool {
        let sets =
            Api::<DaemonSet>::namespaced(self.client.clone(), &self.options.installation.namespace);
        let found = in_time(sets.get_metadata_opt(NAME)).await;
        found.is_ok_and(|set| set.is_none_or(|set| set.metadata.deletion_timestamp.is_some()))
    }

    async fn clear_up(&self, engine: &Engine) -> Result<()> {
        self.options.directories.unchain()?;
        engine.freeze();
        daemon::remove_files()?;
        for pod in
            self.pods.all().into_iter().flatten().filter(|pod| pod.condition(GUARDED).is_some())
        {
            if reports::set_condition(&self.client, &pod, None).await.is_err() {
                tracing::warn!("cannot remove the condition of {}", pod.name_any());
            }
        }
        sleep(2 * TICK).await;
        self.options.directories.remove_program()?;
        let files = [ACCESS.into(), POLICIES.into(), SOCKET.into(), control::daemon_socket()];
        files.iter().try_for_each(|file| allow_missing(fs::remove_file(file)))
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

/// Nothing outlives this container that could hold the listeners, so the next opens its own.
struct NoVault;

impl Vault for NoVault {
    fn keep(&self, _: SandboxId, _: &[BorrowedFd<'_>]) {}

    fn take(&self, _: SandboxId) -> Option<Vec<OwnedFd>> {
        None
    }

    fn discard(&self, _: SandboxId) {}
}
