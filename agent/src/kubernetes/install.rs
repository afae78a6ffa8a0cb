//! Puts the CNI plugin on the node, and takes it off.
//!
//! The network's own configuration is never edited. Ours is a copy of it with one more plugin, under
//! a name that the runtime finds first, so a network that rewrites its file cannot drop us.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, ensure};
use k8s_openapi::api::core::v1::ServiceAccount;
use kube::Api;
use kube::api::PostParams;
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::task::block_in_place;

use super::api::{Cluster, in_time};
use super::plugin::{ACCESS, Access, VERSIONS};
use super::{Installation, NAME, NodeOptions};

const CONFIG: &str = "00-egresswall.conflist";
const COPIES: &str = "egresswall.d";
const TICK: Duration = Duration::from_secs(1);
/// The plugin's token outlasts any likely outage of the engine, and is renewed long before its end.
const TOKEN_LIFE: Duration = Duration::from_hours(7 * 24);
const TOKEN_RENEWAL: Duration = Duration::from_hours(6);
/// For how long after something has removed our configuration it is not to be relied on.
const DOUBT: Duration = Duration::from_secs(60);

/// Keeps the program, its token and its place in the chain.
pub struct Installer {
    options: Arc<NodeOptions>,
    cluster: Arc<Cluster>,
    since: Mutex<Result<Instant, String>>,
}

impl Installer {
    pub fn new(options: Arc<NodeOptions>, cluster: Arc<Cluster>) -> Self {
        Self { options, cluster, since: Err("the CNI plugin is being installed".into()).into() }
    }

    pub fn installed_since(&self) -> Result<Instant> {
        self.since.lock().clone().map_err(|why| anyhow!(why))
    }

    pub async fn keep_installed(self: Arc<Self>) -> Result<!> {
        let NodeOptions { directories, installation, .. } = &*self.options;
        let program = std::env::current_exe()?;
        while let Err(error) =
            block_in_place(|| directories.install_program(program.parent().unwrap_or(&program)))
        {
            *self.since.lock() = Err(format!("{error:#}"));
            tokio::time::sleep(10 * TICK).await;
        }
        let (mut renewal, mut was_chained, mut removal) = (Instant::now(), false, None);
        loop {
            if renewal <= Instant::now() {
                let renewed = self.renew_access().await.inspect_err(|error| {
                    tracing::warn!("cannot get a token for the CNI plugin: {error:#}")
                });
                renewal = Instant::now() + if renewed.is_ok() { TOKEN_RENEWAL } else { 5 * TICK };
            }
            if was_chained && !directories.is_chained() {
                removal = Some(Instant::now());
            }
            let chain = || {
                ensure!(Path::new(ACCESS).exists(), "the CNI plugin has no token yet");
                directories.chain(installation)?;
                ensure!(
                    removal.is_none_or(|time| time.elapsed() > DOUBT),
                    "something removes {CONFIG}. If that is Cilium, set its cni.exclusive to false"
                );
                Ok(self.installed_since().unwrap_or_else(|_| Instant::now()))
            };
            let since = block_in_place(chain);
            was_chained = directories.is_chained() || since.is_ok();
            *self.since.lock() = since.map_err(|error| format!("{error:#}"));
            tokio::time::sleep(TICK).await;
        }
    }

    /// Gives the plugin a token of its own: ours ends with this pod, just when the plugin needs one.
    async fn renew_access(&self) -> Result<()> {
        let (Cluster { client, config, .. }, options) = (&*self.cluster, &self.options);
        let accounts =
            Api::<ServiceAccount>::namespaced(client.clone(), &options.installation.namespace);
        let node = json!({ "apiVersion": "v1", "kind": "Node", "name": options.node });
        let request = json!({
            "apiVersion": "authentication.k8s.io/v1",
            "kind": "TokenRequest",
            "spec": { "expirationSeconds": TOKEN_LIFE.as_secs(), "boundObjectRef": node },
        });
        let (account, plain) = (format!("{NAME}-cni"), PostParams::default());
        let granted: Value =
            in_time(accounts.create_subresource("token", &account, &plain, &request)).await?;
        let token = granted["status"]["token"].as_str().context("the answer has no token")?;
        let (server, roots) = (config.cluster_url.to_string(), config.root_cert.clone());
        crate::engine::save(ACCESS.as_ref(), &Access { server, roots, token: token.to_owned() })
    }
}

#[derive(Clone, clap::Args)]
pub struct Directories {
    /// Where the container runtime looks for CNI plugins
    #[arg(long, value_name = "DIRECTORY", default_value = "/opt/cni/bin")]
    pub cni_bin: PathBuf,

    /// Where it looks for their configuration
    #[arg(long, value_name = "DIRECTORY", default_value = "/etc/cni/net.d")]
    pub cni_config: PathBuf,
}

impl Directories {
    /// Copies the image's directory that holds this program, its libraries and their loader, since
    /// the node may have none of them, nor a shell.
    fn install_program(&self, from: &Path) -> Result<()> {
        ensure!(
            from.join("ld.so").exists(),
            "this is not the image that `cargo xtask image` makes"
        );
        let copies = self.cni_bin.join(COPIES);
        let copy = copies.join(format!("{:08x}", crate::engine::new_id().0));
        let install = || {
            fs::create_dir_all(&copy)?;
            for entry in fs::read_dir(from)? {
                let name = entry?.file_name();
                fs::copy(from.join(&name), copy.join(&name))?;
                File::open(copy.join(name))?.sync_all()?;
            }
            let script = format!("#!{0}/ld.so {0}/{NAME}\n", copy.display());
            replace(&self.cni_bin.join(NAME), 0o755, &script)
        };
        let installed = install();
        // The older copies, or after a failure the new one.
        for entry in fs::read_dir(&copies).into_iter().flatten().flatten() {
            if (entry.path() == copy) != installed.is_ok() {
                fs::remove_dir_all(entry.path()).ok();
            }
        }
        installed
            .with_context(|| format!("cannot install the CNI plugin in {}", self.cni_bin.display()))
    }

    fn is_chained(&self) -> bool {
        self.cni_config.join(CONFIG).exists()
    }

    /// Makes our configuration follow the network's. While that cannot be read, ours stays as it is.
    pub fn chain(&self, installation: &Installation) -> Result<()> {
        let ours = self.cni_config.join(CONFIG);
        let is_config = |path: &PathBuf| {
            *path != ours
                && path
                    .extension()
                    .is_some_and(|its| its == "conflist" || its == "conf" || its == "json")
        };
        let shown = self.cni_config.display();
        let entries =
            fs::read_dir(&self.cni_config).with_context(|| format!("cannot read {shown}"))?;
        let first = entries.flatten().map(|entry| entry.path()).filter(is_config).min();
        let first = first.with_context(|| format!("{shown} has no network configuration yet"))?;
        let chain = || {
            ensure!(
                first > ours,
                "the runtime would find it before {CONFIG}. Give it a later name"
            );
            let list = chained(serde_json::from_slice(&fs::read(&first)?)?, installation)?;
            // A plugin that the runtime cannot find would stop every pod on the node.
            let kinds = list["plugins"].as_array().into_iter().flatten();
            ensure!(
                (kinds.filter_map(|plugin| plugin["type"].as_str()))
                    .any(|kind| kind != NAME && self.cni_bin.join(kind).exists()),
                "{} has none of its plugins. Set the chart's cni.binDirectory to the runtime's",
                self.cni_bin.display()
            );
            let text = format!("{list:#}\n");
            if fs::read_to_string(&ours).ok().as_ref() != Some(&text) {
                // The network's own may hold secrets.
                replace(&ours, 0o600, &text)?;
                tracing::info!("the CNI plugin follows {}", first.display());
            }
            Ok(())
        };
        chain().with_context(|| format!("cannot add the CNI plugin to {}", first.display()))
    }

    /// The runtime needs a moment to notice, before the program can go too.
    pub fn unchain(&self) -> Result<()> {
        allow_missing(fs::remove_file(self.cni_config.join(CONFIG)))
    }

    pub fn remove_program(&self) -> Result<()> {
        // CRI-O takes a pod's network down by the chain that set it up, and stops at a missing plugin.
        if Path::new("/proc/1/root/run/crio").exists() {
            return Ok(());
        }
        allow_missing(fs::remove_file(self.cni_bin.join(NAME)))?;
        allow_missing(fs::remove_dir_all(self.cni_bin.join(COPIES)))
    }
}

pub fn allow_missing(removed: io::Result<()>) -> Result<()> {
    match removed {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        removed => removed.context("cannot clear up the node"),
    }
}

fn chained(network: Value, installation: &Installation) -> Result<Value> {
    let mut list = match network.get("plugins") {
        Some(_) => network,
        None => {
            json!({ "cniVersion": network["cniVersion"], "name": network["name"], "plugins": [network] })
        }
    };
    ensure!(
        VERSIONS.iter().any(|version| list["cniVersion"] == *version),
        "its cniVersion is not one of {}",
        VERSIONS.join(", ")
    );
    let plugins = list["plugins"]
        .as_array_mut()
        .filter(|plugins| plugins.iter().any(|plugin| plugin["type"].is_string()));
    let plugins = plugins.context("it names no plugin")?;
    // It would take our file for the network's, and call itself without end.
    let is_multus =
        |plugin: &Value| plugin["type"].as_str().is_some_and(|kind| kind.starts_with("multus"));
    ensure!(!plugins.iter().any(is_multus), "Multus is not supported");
    plugins.retain(|plugin| plugin["type"] != NAME);
    plugins.push(json!({ "type": NAME, "installation": installation }));
    Ok(list)
}

/// Replaces a file in one step, and so that a power cut leaves it whole.
fn replace(path: &Path, mode: u32, text: &str) -> io::Result<()> {
    let next = path.with_extension("next");
    let mut file =
        File::options().write(true).create(true).truncate(true).mode(mode).open(&next)?;
    file.write_all(text.as_bytes())?;
    file.sync_all()?;
    // A program cannot be run while it is open for writing.
    drop(file);
    fs::rename(next, path)
}
