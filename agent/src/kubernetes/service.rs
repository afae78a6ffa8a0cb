//! The life of the DaemonSet's process: it takes the node over, serves it, and then hands it on or
//! clears it up.

use std::convert::identity;
use std::fs::{self, File};
use std::net::IpAddr;
use std::os::fd::AsFd;
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use anyhow::{Context, Result};
use k8s_openapi::api::apps::v1::DaemonSet;
use kube::{Api, ResourceExt};
use tokio::io::AsyncReadExt;
use tokio::signal::unix::{SignalKind, signal};
use tokio::task::{JoinSet, block_in_place};
use tokio::time::sleep;

use super::api::{self, Cluster, in_time};
use super::handover::{self, Inheritance, Successors};
use super::install::{Directories, Installer, allow_missing};
use super::node::Node;
use super::pod::{GUARDED, PodExt};
use super::readiness::Readiness;
use super::{Installation, NAME, plugin, reports};
use crate::{control, daemon, engine};

const RETRY: Duration = Duration::from_secs(10);
/// How long the container runtime may take to notice that the plugin is out of the chain.
const UNCHAINING: Duration = Duration::from_secs(2);

#[derive(clap::Args)]
pub struct NodeOptions {
    #[command(flatten)]
    pub(super) installation: Installation,

    #[command(flatten)]
    pub(super) directories: Directories,

    /// This node's name
    #[arg(long)]
    pub(super) node: String,

    /// This pod's name
    #[arg(long)]
    pod: String,

    /// That of this pod's template. It takes over from no engine of a later one
    #[arg(long, value_name = "NUMBER", default_value_t = 0)]
    generation: u64,

    /// kubelet's cgroupRoot
    #[arg(long, value_name = "PATH", default_value = "/")]
    pub(super) cgroup_root: String,

    /// Serve Prometheus metrics at this address
    #[arg(long, value_name = "IP")]
    pub(super) metrics_address: Option<IpAddr>,

    #[arg(long, value_name = "PORT", default_value_t = 9464)]
    pub(super) metrics_port: u16,
}

/// Serves until it is told to stop. Pods stay guarded, unless the DaemonSet is being deleted.
pub fn serve_node(options: NodeOptions) -> Result<!> {
    // A container's own view of the cgroup tree ends at itself.
    let cgroups = File::open("/proc/1/ns/cgroup").context("cannot see the node's first process")?;
    rustix::thread::move_into_link_name_space(cgroups.as_fd(), None)
        .context("cannot enter the node's cgroup namespace")?;
    let runtime = engine::runtime()?;
    let outcome = runtime.block_on(live(options.into()));
    if let Err(error) = &outcome {
        tracing::error!("{error:#}");
    }
    // Without unwinding, which would take the pins out of the maps.
    std::process::exit(outcome.is_err().into())
}

async fn live(options: Arc<NodeOptions>) -> Result<()> {
    let (cluster, readiness) = (Arc::new(Cluster::watch(&options.node)?), Readiness::serve()?);
    let Inheritance { listeners, lock, mut predecessor } = block_in_place(|| {
        handover::take_over(options.generation, || Node::rehearse(&options), &readiness)
    });
    let mut terminate = signal(SignalKind::terminate())?;
    let successors = Successors::listen()?;

    // The plugin does not wait for the engine: where that cannot start, selected pods must not.
    let installer = Arc::new(Installer::new(options.clone(), cluster.clone()));
    let mut tasks = JoinSet::new();
    tasks.spawn(installer.clone().keep_installed());
    let node = Arc::new(OnceLock::new());
    tasks.spawn({
        let (options, cluster, node) = (options.clone(), cluster.clone(), node.clone());
        let (listeners, readiness) = (listeners.clone(), readiness.clone());
        // After a failure, one that is still there serves again.
        let may_retry = predecessor.is_none();
        async move {
            let started = loop {
                match block_in_place(|| Node::start(&options, &cluster, &installer, &listeners)) {
                    Err(error) if may_retry => readiness.set(Err(error)),
                    started => break started?,
                }
                sleep(RETRY).await;
            };
            node.get_or_init(|| started).clone().serve(readiness).await
        }
    });

    let mut is_stopping = false;
    let heir = loop {
        let earliest = if is_stopping { 0 } else { options.generation };
        tokio::select! {
            heir = successors.next(earliest) => break Some(heir),
            Some(ended) = tasks.join_next() => match ended?? {},
            // After a rollback the earlier pod is the one that stays, and this is its cue.
            _ = terminate.recv() => (is_stopping, predecessor) = (true, None),
            () = sleep(RETRY), if is_stopping => {}
        }
        let has_pods = node.get().is_some_and(|node| !node.engine.sandboxes().is_empty());
        if !has_pods || !may_be_replaced(&options, &cluster).await {
            break None;
        }
    };
    let is_uninstall = heir.is_none() && is_being_uninstalled(&options, &cluster).await;
    drop(successors);
    tasks.shutdown().await;
    if let Some(node) = node.get() {
        node.retire().await;
    }
    let Some(heir) = heir else {
        tracing::info!("stopped; what is guarded stays closed");
        return if is_uninstall { clear_up(&options, &cluster).await } else { Ok(()) };
    };
    let mut heir = block_in_place(|| listeners.hand_to(heir))
        .map_err(|error| if is_stopping { error } else { start_again() })?;
    drop(lock);
    // Were this pod not ready, the update would go on to other nodes whether or not the new one works.
    readiness.set(Ok(()));
    tracing::info!("the next engine has taken over");

    let finish = async {
        if let Some(node) = node.get() {
            node.engine.finish_relaying().await;
        }
        Ok(())
    };
    let dismissal = async {
        if !is_stopping {
            tokio::select! {
                _ = terminate.recv() => drop(predecessor),
                _ = heir.read_u8() => return Err(start_again()),
            }
        }
        Ok(())
    };
    tokio::try_join!(finish, dismissal).map(drop)
}

/// In place, since a pod whose container exits is given up by the update. Returns only on failure.
fn start_again() -> anyhow::Error {
    tracing::warn!("the engine that took over has gone, so this one serves again");
    let failure = std::env::current_exe().map_or_else(identity, |program| {
        Command::new(program).args(std::env::args_os().skip(1)).exec()
    });
    anyhow::Error::new(failure).context("cannot start again")
}

/// Whether another pod may come, for which this one should serve on. If this pod is not being
/// deleted, kubelet is waiting to start it again or to shut the node down.
async fn may_be_replaced(options: &NodeOptions, cluster: &Cluster) -> bool {
    let pods = api::pods(&cluster.client, &options.installation.namespace);
    let own = in_time(pods.get(&options.pod)).await;
    own.is_ok_and(|own| own.is_ending()) && !is_being_uninstalled(options, cluster).await
}

/// Only the API server's word counts. Whatever else stops this pod leaves the others guarded.
async fn is_being_uninstalled(options: &NodeOptions, cluster: &Cluster) -> bool {
    let sets =
        Api::<DaemonSet>::namespaced(cluster.client.clone(), &options.installation.namespace);
    let found = in_time(sets.get_metadata_opt(NAME)).await;
    found.is_ok_and(|set| set.is_none_or(|set| set.metadata.deletion_timestamp.is_some()))
}

async fn clear_up(options: &NodeOptions, cluster: &Cluster) -> Result<()> {
    options.directories.unchain()?;
    block_in_place(daemon::remove_files)?;
    for pod in cluster.pods.all().into_iter().flatten() {
        if pod.condition(GUARDED).is_some()
            && reports::set_condition(&cluster.client, &pod, None).await.is_err()
        {
            tracing::warn!("cannot remove the condition of {}", pod.name_any());
        }
    }
    sleep(UNCHAINING).await;
    options.directories.remove_program()?;
    let files =
        [plugin::ACCESS, plugin::POLICIES, plugin::UNSELECTED, plugin::SOCKET, handover::SOCKET];
    for file in files.map(Into::into).into_iter().chain([control::daemon_socket()]) {
        allow_missing(fs::remove_file(file))?;
    }
    tracing::info!("uninstalled; this node's pods are no longer guarded");
    Ok(())
}
