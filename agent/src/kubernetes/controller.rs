//! The one writer of each policy's status. If every node wrote it, every node would hear of each write.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;
use k8s_openapi::api::apps::v1::DaemonSet;
use k8s_openapi::api::core::v1::{Node, Taint};
use k8s_openapi::jiff::{SignedDuration, Timestamp};
use kube::api::{ApiResource, DeleteParams, Patch, PatchParams};
use kube::{Api, Client, ResourceExt};
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::{Value, json};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::Notify;
use tokio::time::sleep;

use super::api::{self, Mirror, in_time};
use super::object::Object;
use super::pod::{self, Condition, GUARDED, Pod, PodExt};
use super::policies::{EgressPolicy, Entry, Policies};
use super::{Installation, NAME};

/// Keeps pods off a new node until the plugin is there.
const TAINT: &str = "egresswall.dev/not-ready";
const COMPONENT: &str = "app.kubernetes.io/component";
const ROUND: Duration = Duration::from_secs(1);
/// How long kubelet may take, once it has registered, to say how the node's earlier pods are.
const REPORTING: SignedDuration = SignedDuration::from_secs(30);
/// A node that is down must not leave the rest half uninstalled. Helm waits for five minutes.
const UNINSTALL_WAIT: Duration = Duration::from_mins(4);

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct NodeSpec {
    taints: Vec<Taint>,
}

fn run(work: impl AsyncFnOnce(Client) -> Result<()>) -> Result<()> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    runtime.block_on(async {
        let mut terminate = signal(SignalKind::terminate())?;
        tokio::select! {
            outcome = work(Client::try_from(api::in_cluster()?)?) => outcome,
            _ = terminate.recv() => Ok(()),
        }
    })
}

pub fn control(installation: &Installation) -> Result<()> {
    run(async |client| {
        let changed = Arc::new(Notify::new());
        let live = "status.phase!=Succeeded,status.phase!=Failed";
        let pods = Mirror::<pod::Spec, pod::Status>::start(
            &client,
            api::pod_kind(),
            live,
            changed.clone(),
        );
        let objects =
            Mirror::<Value, Value>::start(&client, api::policy_kind(), "", changed.clone());
        let kind = ApiResource::erase::<Node>(&());
        let nodes = Mirror::<NodeSpec, IgnoredAny>::start(&client, kind, "", changed.clone());
        let mut policies = Policies::default();
        loop {
            changed.notified().await;
            let (Some(pods), Some(objects)) = (pods.all(), objects.all()) else { continue };
            policies = policies.succeeded_by(objects.iter().map(Arc::as_ref));
            let mut by_namespace = HashMap::<_, Vec<_>>::new();
            pods.iter().for_each(|pod| by_namespace.entry(pod.home()).or_default().push(&**pod));
            let pods_in =
                |namespace: &str| by_namespace.get(namespace).map_or(&[][..], Vec::as_slice);

            let mut outcomes = Vec::new();
            for object in &objects {
                let namespace = object.namespace().unwrap_or_default();
                let Some(entry) = policies.find(object) else { continue };
                let conditions =
                    judge(entry, pods_in(&namespace), installation.exempts(&namespace));
                outcomes.push(write_status(&client, object, entry, conditions).await);
            }
            let engines = pods_in(&installation.namespace).iter().filter(|pod| {
                pod.labels().get(COMPONENT).is_some_and(|component| component == "egresswall-node")
                    && pod.condition("Ready").is_some_and(Condition::holds)
            });
            let engines: HashMap<_, _> =
                engines.filter_map(|pod| Some((pod.spec.node_name.clone()?, *pod))).collect();
            for node in nodes.all().into_iter().flatten() {
                if node.spec.taints.iter().any(|taint| taint.key == TAINT)
                    && let Some(engine) = engines.get(&node.name_any())
                {
                    if speaks_for(engine, &node, Timestamp::now()) {
                        outcomes.push(untaint(&client, &node.name_any()).await);
                    } else {
                        changed.notify_one();
                    }
                }
            }
            if let Some(error) = outcomes.into_iter().find_map(Result::err) {
                tracing::warn!("cannot write to the API server: {error:#}");
                changed.notify_one();
            }
            sleep(ROUND).await;
        }
    })
}

/// Whether an engine's being ready says that its node is. A pod that is older than its node may have
/// been ready on another machine of that name.
pub fn speaks_for(engine: &Pod, node: &Object<NodeSpec, IgnoredAny>, now: Timestamp) -> bool {
    let registered = node.creation_timestamp();
    engine.creation_timestamp() >= registered
        || registered.is_some_and(|time| now.duration_since(time.0) > REPORTING)
}

/// The conditions of a policy, given the pods of its namespace. They hold no count, which would
/// change with every pod.
pub fn judge(entry: &Entry, pods: &[&Pod], is_exempt: bool) -> [Condition; 2] {
    let valid = match &entry.bad {
        None => Condition::new("Valid", true, "Valid", ""),
        Some((error, _)) => Condition::new("Valid", false, "Invalid", error),
    };
    let not_enforced = |reason, message: &str| Condition::new("Enforced", false, reason, message);
    let good = match &entry.good {
        _ if is_exempt => {
            return [valid, not_enforced("Exempt", "egresswall leaves this namespace alone.")];
        }
        None => {
            return [
                valid,
                not_enforced("NeverValid", "The pods that it selects are kept from starting."),
            ];
        }
        Some(good) => good,
    };
    let stamp = format!(" {}", entry.stamp(good));
    let faults = pods.iter().filter(|pod| entry.selects(pod)).filter_map(|pod| {
        let (reason, why) = match pod.condition(GUARDED) {
            _ if pod.metadata.deletion_timestamp.is_some() => return None,
            Some(guarded) if !guarded.holds() => {
                (guarded.reason.as_str(), guarded.message.as_str())
            }
            Some(guarded) if guarded.message.contains(&stamp) => return None,
            None if !pod.has_started() => return None,
            _ => ("Pending", "its node has not put this generation in force"),
        };
        Some((pod.name_any(), reason, why))
    });
    let enforced = match faults.min() {
        // One message for all, or it would change as each node catches up.
        Some((_, "Pending", _)) => not_enforced("Pending", "Not every node has put it in force."),
        Some((name, reason, why)) => not_enforced(reason, &format!("Pod {name}: {why}")),
        None => {
            let reason = if entry.bad.is_some() { "LastValid" } else { "Enforced" };
            let message =
                format!("Generation {} is in force on every pod that it selects.", good.generation);
            Condition::new("Enforced", true, reason, message)
        }
    };
    [valid, enforced]
}

async fn write_status(
    client: &Client,
    object: &EgressPolicy,
    entry: &Entry,
    conditions: [Condition; 2],
) -> Result<()> {
    let old = object.status.clone().unwrap_or_default();
    let conditions = conditions.iter().enumerate().map(|(index, condition)| {
        let (before, mut now) = (&old["conditions"][index], json!(condition));
        now["observedGeneration"] = json!(object.metadata.generation);
        now["lastTransitionTime"] = match Condition::deserialize(before) {
            Ok(was) if was.status == condition.status => before["lastTransitionTime"].clone(),
            _ => json!(format!("{:.0}", Timestamp::now())),
        };
        now
    });
    let mut status = json!({ "conditions": Value::from_iter(conditions) });
    if let Some(good) = &entry.good {
        status["lastValid"] = json!({ "generation": good.generation, "spec": good.spec });
    }
    if status != old {
        let mut whole = json!(object);
        whole["status"] = status;
        let policies = api::policies(client, &object.namespace().unwrap_or_default());
        let whole = serde_json::from_value(whole)?;
        in_time(policies.replace_status(&object.name_any(), &Default::default(), &whole)).await?;
    }
    Ok(())
}

async fn untaint(client: &Client, name: &str) -> Result<()> {
    let nodes = Api::<Node>::all(client.clone());
    let node = in_time(nodes.get(name)).await?;
    let mut taints = node.spec.and_then(|spec| spec.taints).unwrap_or_default();
    if taints.extract_if(.., |taint| taint.key == TAINT).count() != 0 {
        let version = node.metadata.resource_version;
        let patch =
            json!({ "metadata": { "resourceVersion": version }, "spec": { "taints": taints } });
        in_time(nodes.patch(name, &PatchParams::default(), &Patch::Merge(patch))).await?;
    }
    Ok(())
}

/// Deletes the DaemonSet while its pods can still ask why they are being stopped, and opens the
/// nodes on which it never became ready.
pub fn uninstall(installation: &Installation) -> Result<()> {
    run(async |client| {
        let sets = Api::<DaemonSet>::namespaced(client.clone(), &installation.namespace);
        let start = Instant::now();
        while let Some(set) = in_time(sets.get_metadata_opt(NAME)).await? {
            if set.metadata.deletion_timestamp.is_none() {
                in_time(sets.delete(NAME, &DeleteParams::foreground())).await?;
            } else if start.elapsed() > UNINSTALL_WAIT {
                tracing::warn!("some node has not cleared up. Its egresswall pod shows which");
                break;
            }
            sleep(ROUND).await;
        }
        for node in Api::<Node>::all(client.clone()).list(&Default::default()).await? {
            let mut taints = node.spec.iter().flat_map(|spec| spec.taints.iter().flatten());
            if taints.any(|taint| taint.key == TAINT) {
                untaint(&client, &node.name_any()).await?;
            }
        }
        Ok(())
    })
}
