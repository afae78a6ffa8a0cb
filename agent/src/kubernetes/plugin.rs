//! The chained CNI plugin. It changes nothing in a pod's network, and only holds its start until
//! the node's engine has guarded it.

use std::collections::BTreeSet;
use std::io::{self, BufRead, BufReader, Write};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::{Duration, Instant};
use std::{env, fs};

use anyhow::{Context, Result, anyhow, bail, ensure};
use kube::{Client, Config};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::pod::{Pod, PodExt};
use super::policies::{EgressPolicy, Policies};
use super::{Installation, api};
use crate::engine::restore;

pub const SOCKET: &str = crate::daemon::NODE_SOCKET;
/// These outlive a reboot, after which the plugin is called before there is an engine.
pub const ACCESS: &str = "/var/lib/egresswall/access.json";
pub const POLICIES: &str = "/var/lib/egresswall/policies.json";
/// The ids of the node's pods that no policy selected, when the API server was last heard.
pub const UNSELECTED: &str = "/var/lib/egresswall/unselected.json";

pub const VERSIONS: [&str; 5] = ["0.3.0", "0.3.1", "0.4.0", "1.0.0", "1.1.0"];
const TRY_AGAIN_LATER: u32 = 11;
const PATIENCE: Duration = Duration::from_secs(30);
/// Longer than one engine takes to take over from another.
const HANDOVER: Duration = Duration::from_secs(5);

/// The call to the node's engine. The answer is a `Result<(), String>`, and each is one line.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub struct Arrival {
    pub namespace: String,
    pub name: String,
    pub id: String,
    /// The file of its network namespace, on the node.
    pub network: PathBuf,
}

/// How the plugin reaches the API server while there is no engine.
#[derive(Serialize, Deserialize)]
pub struct Access {
    pub server: String,
    pub roots: Option<Vec<Vec<u8>>>,
    pub token: String,
}

/// Acts as the plugin, if a container runtime has started this process.
pub fn plugin() -> Option<ExitCode> {
    // Its only argument is the path of the script by which it is installed.
    let command = env::var("CNI_COMMAND").ok()?;
    env::args_os().skip(1).all(|word| Path::new(&word).is_absolute()).then_some(())?;
    let config: Value = serde_json::from_reader(io::stdin().lock()).unwrap_or_default();
    let version = config["cniVersion"].as_str().unwrap_or(VERSIONS[3]);
    let outcome = match command.as_str() {
        "VERSION" => Ok(json!({ "cniVersion": version, "supportedVersions": VERSIONS })),
        "ADD" => add(&config),
        // A sandbox ends with its cgroup.
        _ => return Some(ExitCode::SUCCESS),
    };
    let status = if outcome.is_ok() { ExitCode::SUCCESS } else { ExitCode::FAILURE };
    let output = outcome.unwrap_or_else(|error| {
        let message = format!("egresswall keeps this pod from starting: {error:#}");
        json!({ "cniVersion": version, "code": TRY_AGAIN_LATER, "msg": message })
    });
    Some(writeln!(io::stdout(), "{output}").map_or(ExitCode::FAILURE, |()| status))
}

fn add(config: &Value) -> Result<Value> {
    let result =
        config.get("prevResult").context("it has to come after the network's own plugin")?;
    let installation = Installation::deserialize(&config["installation"])?;
    let network = PathBuf::from(env::var_os("CNI_NETNS").context("CNI_NETNS is not set")?);
    // The engine sees the node's files under another root, where /var/run would lead astray.
    let network = fs::canonicalize(&network).unwrap_or(network);
    if let Some(arrival) = Arrival::parse(&env::var("CNI_ARGS").unwrap_or_default(), network)?
        && !installation.exempts(&arrival.namespace)
    {
        admit(&arrival)?;
    }
    Ok(result.clone())
}

fn admit(arrival: &Arrival) -> Result<()> {
    let failure = match call(arrival) {
        Ok(answer) => return answer,
        Err(failure) => failure,
    };
    let known = restore(POLICIES.as_ref()).unwrap_or_default();
    let unselected = restore(UNSELECTED.as_ref()).unwrap_or_default();
    let verdict = arrival.check_unselected(&known, &unselected, ask_server(arrival));
    let start = Instant::now();
    while verdict.is_err() && start.elapsed() < HANDOVER {
        std::thread::sleep(HANDOVER / 50);
        if let Ok(answer) = call(arrival) {
            return answer;
        }
    }
    verdict.map_err(|refusal| anyhow!("{refusal:#} ({failure:#})"))
}

impl Arrival {
    /// None for a container that is no pod.
    pub fn parse(arguments: &str, network: PathBuf) -> Result<Option<Self>> {
        let find = |key: &str| {
            let mut pairs = arguments.split(';').filter_map(|pair| pair.split_once('='));
            pairs.find(|(its, _)| *its == key).map(|(_, value)| value.to_owned())
        };
        let Some(namespace) = find("K8S_POD_NAMESPACE") else { return Ok(None) };
        let required = |key| {
            find(key).with_context(|| format!("the container runtime passes no {key}. Upgrade it"))
        };
        Ok(Some(Self {
            namespace,
            name: required("K8S_POD_NAME")?,
            id: required("K8S_POD_UID")?,
            network,
        }))
    }

    /// With no engine, lets a pod start only if no policy selects it.
    pub fn check_unselected(
        &self,
        known: &Policies,
        unselected: &BTreeSet<String>,
        now: Result<(Vec<EgressPolicy>, Option<Pod>)>,
    ) -> Result<()> {
        let down = "the egresswall pod on this node is not running";
        match now {
            Ok((policies, _)) if policies.is_empty() => {}
            Ok((policies, Some(pod))) if pod.id() == self.id => ensure!(
                known.succeeded_by(&policies).select(&pod).is_none(),
                "an EgressPolicy selects it, and {down}"
            ),
            Ok(_) => bail!("the API server does not know it, and {down}"),
            // A pod that is newer than that list may have a policy that is newer too.
            Err(_) if unselected.contains(&self.id) => {}
            Err(error) => bail!("{down}, and the policies cannot be read: {error:#}"),
        }
        Ok(())
    }
}

fn ask_server(arrival: &Arrival) -> Result<(Vec<EgressPolicy>, Option<Pod>)> {
    let Access { server, roots, token } = restore(ACCESS.as_ref())?;
    let mut config = Config::new(server.parse()?);
    (config.root_cert, config.auth_info.token) = (roots, Some(token.into()));
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    runtime.block_on(async {
        api::read_now(&Client::try_from(config)?, &arrival.namespace, &arrival.name).await
    })
}

/// The inner result is the engine's answer.
fn call(arrival: &Arrival) -> Result<Result<()>> {
    let mut stream = UnixStream::connect(SOCKET).context("its socket")?;
    stream.set_read_timeout(Some(PATIENCE))?;
    stream.write_all(format!("{}\n", json!(arrival)).as_bytes())?;
    let mut line = String::new();
    BufReader::new(stream).read_line(&mut line).context("it does not answer")?;
    Ok(serde_json::from_str::<Result<(), String>>(&line)?.map_err(|why| anyhow!(why)))
}
