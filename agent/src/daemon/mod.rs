//! The host service: one engine for every user's `run`, and for attached units and containers.

mod attachments;
mod bypass;
mod config;
pub(crate) mod metrics;
mod namespace;
mod oci;
mod place;
mod saved;
mod state;
mod systemd;
mod target;
#[cfg(test)]
mod tests;
mod unit;
mod unit_settings;
mod vetting;

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use sd_notify::NotifyState;
use tokio::signal::unix::{SignalKind, signal};
use tokio::task::{JoinSet, block_in_place};

pub use oci::prepare as prepare_container;
pub use target::default_name;

use self::config::Loaded;
use self::saved::Saved;
use self::state::Daemon;
use self::systemd::Store;
use crate::control::Server;
use crate::engine::{self, Cgroup, Engine, Origin, RUNTIME};

/// How often the daemon looks for targets that have come or gone.
const TICK: Duration = Duration::from_millis(500);

/// Serves until it is told to stop, and then ends the process. Sandboxes stay guarded.
pub fn serve(config: Option<PathBuf>) -> Result<!> {
    ensure!(
        rustix::process::geteuid().is_root(),
        "the daemon needs root. Start it with sudo or systemd"
    );
    let store = Store::inherit();
    let config = config.map(std::path::absolute).transpose()?;
    std::env::set_current_dir("/")?;
    let runtime = engine::runtime()?;
    let _alone = lock_host()?;
    runtime.block_on(async {
        // Caught from the start, since their default is to kill.
        let mut hangup = signal(SignalKind::hangup())?;
        let (mut terminate, mut interrupt) =
            (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);

        let saved = Saved::restore()?;
        let loaded = match (Loaded::read(config.as_deref()), &saved) {
            (Ok(loaded), _) => loaded,
            (Err(error), Some(saved)) => {
                tracing::error!("the last good configuration stays in force: {error:#}");
                saved.loaded.clone().in_place_of_unread(&error)
            }
            (Err(error), None) => {
                let loaded = Loaded::read_or_close(config.as_deref())?;
                tracing::error!(
                    "it starts without what cannot be read, and `status` says so: {error:#}"
                );
                loaded
            }
        };
        let socket = loaded.config.socket();
        let listener = store.control_socket(&socket)?;
        let settled = loaded.config.clone();
        let (settings, vault) = (loaded.settings()?, Box::new(store.clone()));
        // What has been asked of eBPF is never quietly left undone.
        let needs_bpf = settings.ceiling.is_some()
            || !loaded.declared.is_empty()
            || !engine::Footprint::recorded().is_empty();
        let (engine, orphans) = if !needs_bpf && engine::has_nftables_only() {
            (Engine::without_bpf(settings, vault)?, Vec::new())
        } else {
            Engine::daemon(settings, vault)?
        };
        store.discard_unclaimed();
        let daemon = Arc::new(block_in_place(|| {
            Daemon::new(engine.clone(), config, loaded, saved, orphans)
        })?);
        let server = Server::new(engine.clone(), Some(daemon.clone()));
        for sandbox in engine.sandboxes() {
            if matches!(sandbox.origin, Origin::Run { .. })
                && let Err(error) = server.open_agent_socket(&sandbox)
            {
                tracing::warn!(sandbox = sandbox.name, "{error:#}");
            }
        }
        let mut tasks = JoinSet::new();
        tasks.spawn(server.clone().accept(listener, None));
        tasks.spawn(tend(engine.clone(), daemon.clone(), server.clone()));
        metrics::serve(settled.metrics, &server, &mut tasks)?;
        settled.keep();
        systemd::keep_watchdog_fed(&engine);
        tracing::info!(sandboxes = engine.sandboxes().len(), "listening on {}", socket.display());
        systemd::notify(NotifyState::Ready);

        loop {
            tokio::select! {
                _ = hangup.recv() => drop(tokio::spawn(reload(server.clone()))),
                _ = terminate.recv() => break,
                _ = interrupt.recv() => break,
            }
        }
        systemd::notify(NotifyState::Stopping);
        daemon.freeze();
        if engine.sandboxes().is_empty() && daemon.has_nothing_to_hand_over() {
            if store.is_in_use() || daemon.has_policies() {
                // The last good configuration stays, for the next daemon.
                engine::remove_all()?;
            } else {
                remove_files()?;
                fs::remove_file(&socket).ok();
                fs::remove_dir(RUNTIME).ok();
            }
        }
        tracing::info!(
            sandboxes = engine.sandboxes().len(),
            "stopped; what is guarded stays closed"
        );
        // Without unwinding, which would take the pins out of the maps.
        std::process::exit(0)
    })
}

async fn reload(server: Arc<Server>) {
    match server.reload(0).await {
        Ok(notes) => tracing::info!("reloaded. {}", notes.join(" ")),
        Err(error) => tracing::error!("{error:#}"),
    }
}

async fn tend(engine: Arc<Engine>, daemon: Arc<Daemon>, server: Arc<Server>) {
    let is_abandoned = |sandbox: &Arc<engine::Sandbox>| {
        matches!(sandbox.origin, Origin::Run { .. })
            && !server.has_run(sandbox.id())
            && !Cgroup(sandbox.cgroup()).is_populated()
    };
    let mut abandoned = Vec::new();
    loop {
        block_in_place(|| daemon.tend());
        // These lost their `run` while no daemon was there to see it. One that is being started
        // looks the same, but not for two rounds.
        for sandbox in std::mem::take(&mut abandoned).into_iter().filter(is_abandoned) {
            if let Err(error) = engine.end(&sandbox).await {
                tracing::warn!(sandbox = sandbox.name, "{error:#}");
            }
        }
        abandoned.extend(engine.sandboxes().into_iter().filter(is_abandoned));
        tokio::time::sleep(TICK).await;
    }
}

/// Ends every `run` sandbox of a daemon that has stopped, frees every attached one, and returns
/// how many there were.
pub fn remove() -> Result<usize> {
    ensure!(rustix::process::geteuid().is_root(), "this takes root. Put sudo in front");
    let _alone = lock_host()?;
    let saved = Saved::restore().ok().flatten();
    let has_namespace = saved.as_ref().is_some_and(|saved| saved.namespace.is_some());
    if has_namespace {
        engine::free_namespace()?;
    }
    let socket = saved.map(|saved| saved.loaded.config.socket());
    fs::remove_file(socket.unwrap_or_else(crate::control::daemon_socket)).ok();
    let count = remove_files()? + usize::from(has_namespace);
    fs::remove_dir(RUNTIME).ok();
    Ok(count)
}

pub(crate) fn remove_files() -> Result<usize> {
    let count = engine::remove_all()?;
    for name in [saved::FILE, saved::STALE, metrics::SOCKET, LOCK] {
        fs::remove_file(Path::new(RUNTIME).join(name)).ok();
    }
    Ok(count)
}

const LOCK: &str = "daemon.lock";

/// Where a Kubernetes node's engine answers the CNI plugin. The file stays until that is uninstalled,
/// and so shows whose the sandboxes are. The package's unit and `prerm` look for it too.
pub(crate) const NODE_SOCKET: &str = "/run/egresswall/cni.sock";

/// The lock alone would not do, since it is free whenever a node's engine is down.
fn lock_host() -> Result<File> {
    let lock = lock();
    ensure!(
        !Path::new(NODE_SOCKET).exists(),
        "this is a Kubernetes node, and its sandboxes are the egresswall DaemonSet's. Uninstall \
         that first. If it has gone and left them behind, remove {NODE_SOCKET}"
    );
    lock
}

pub(crate) fn lock() -> Result<File> {
    let path = Path::new(RUNTIME).join(LOCK);
    let mut options = File::options();
    std::os::unix::fs::OpenOptionsExt::mode(options.write(true).create(true), 0o600);
    let file = fs::create_dir_all(RUNTIME).and_then(|()| options.open(&path));
    let file = file.with_context(|| format!("cannot write {}", path.display()))?;
    // One that has just been killed may take a moment to go.
    for _ in 0..100 {
        if file.try_lock().is_ok() {
            return Ok(file);
        }
        std::thread::sleep(Duration::from_millis(10));
    }
    anyhow::bail!("a daemon is running already. Stop it first")
}
