//! The little that is kept of a pod, and what in it would get round the filter.

use kube::ResourceExt;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::Installation;
use super::object::{MIRROR, Object};

pub type Pod = Object<Spec, Status>;

/// The condition that a node sets on each selected pod.
pub const GUARDED: &str = "egresswall.dev/Guarded";

/// What a selected pod may add: Pod Security's baseline, and three that only lift limits.
pub const HARMLESS: &str = "AUDIT_WRITE|CHOWN|DAC_OVERRIDE|FOWNER|FSETID|KILL|MKNOD|\
    NET_BIND_SERVICE|SETFCAP|SETGID|SETPCAP|SETUID|SYS_CHROOT|IPC_LOCK|SYS_NICE|SYS_RESOURCE";

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Spec {
    pub node_name: Option<String>,
    pub host_network: bool,
    #[serde(rename = "hostPID")]
    host_pid: bool,
    #[serde(rename = "hostIPC")]
    host_ipc: bool,
    runtime_class_name: Option<String>,
    volumes: Vec<Volume>,
    containers: Vec<Container>,
    init_containers: Vec<Container>,
    ephemeral_containers: Vec<Container>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Volume {
    name: String,
    host_path: Option<Value>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Container {
    name: String,
    security_context: SecurityContext,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
struct SecurityContext {
    privileged: bool,
    capabilities: Capabilities,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
struct Capabilities {
    add: Vec<String>,
    drop: Vec<String>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct Status {
    phase: String,
    #[serde(rename = "podIP")]
    address: Option<String>,
    conditions: Vec<Condition>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Condition {
    pub r#type: String,
    pub status: String,
    pub reason: String,
    pub message: String,
}

impl Condition {
    pub fn new(kind: &str, holds: bool, reason: &str, message: impl Into<String>) -> Self {
        let status = if holds { "True" } else { "False" }.to_owned();
        Self { r#type: kind.to_owned(), status, reason: reason.to_owned(), message: message.into() }
    }

    pub fn holds(&self) -> bool {
        self.status == "True"
    }
}

pub trait PodExt {
    /// The id in its cgroup's name, and in calls to the CNI plugin.
    fn id(&self) -> &str;
    fn home(&self) -> &str;
    fn condition(&self, kind: &str) -> Option<&Condition>;
    fn has_started(&self) -> bool;
    fn is_ending(&self) -> bool;
    fn is_static(&self) -> bool;
    /// How it could get round the filter, each with its remedy. The admission policy in the chart
    /// has the same list.
    fn loopholes(&self, installation: &Installation) -> Vec<String>;
}

impl PodExt for Pod {
    fn id(&self) -> &str {
        // Any other pod's id has dashes, and must not be claimed through an annotation.
        let hash = self.annotations().get(MIRROR).filter(|hash| !hash.contains(['-', '_']));
        hash.or(self.metadata.uid.as_ref()).map_or("", String::as_str)
    }

    fn home(&self) -> &str {
        self.metadata.namespace.as_deref().unwrap_or_default()
    }

    fn condition(&self, kind: &str) -> Option<&Condition> {
        self.status.as_ref()?.conditions.iter().find(|condition| condition.r#type == kind)
    }

    fn has_started(&self) -> bool {
        self.status.as_ref().is_some_and(|status| status.address.is_some())
    }

    fn is_ending(&self) -> bool {
        let phase = self.status.as_ref().map(|status| status.phase.as_str());
        matches!(phase, Some("Succeeded" | "Failed")) || self.metadata.deletion_timestamp.is_some()
    }

    fn is_static(&self) -> bool {
        self.annotations().contains_key(MIRROR)
    }

    fn loopholes(&self, installation: &Installation) -> Vec<String> {
        let spec = &self.spec;
        let shared = [
            ("hostNetwork", spec.host_network),
            ("hostPID", spec.host_pid),
            ("hostIPC", spec.host_ipc),
        ];
        let mut found: Vec<_> = (shared.iter().filter(|(_, is_set)| *is_set))
            .map(|(key, _)| format!("it has {key}. Remove that"))
            .collect();
        if let Some(class) = &spec.runtime_class_name
            && !installation.runtime_classes.contains(class)
        {
            found.push(format!(
                "its RuntimeClass {class} may have a network stack of its own. If it does not, add \
                 it to the chart's runtimeClasses"
            ));
        }
        for Volume { name, .. } in spec.volumes.iter().filter(|volume| volume.host_path.is_some()) {
            found.push(format!("its volume {name} is a hostPath. Use another kind"));
        }
        let containers = [&spec.init_containers, &spec.containers, &spec.ephemeral_containers];
        for Container { name, security_context } in containers.into_iter().flatten() {
            let SecurityContext { privileged, capabilities: Capabilities { add, drop } } =
                security_context;
            if *privileged {
                found.push(format!("its container {name} is privileged. Remove that"));
            }
            for added in add.iter().map(|added| added.to_ascii_uppercase()) {
                let bare = added.trim_start_matches("CAP_");
                if HARMLESS.split('|').all(|name| name != bare) {
                    found.push(format!("its container {name} adds {bare}. Remove that"));
                }
            }
            // containerd puts CAP_ before every name, so CAP_NET_RAW drops nothing.
            if !drop.iter().any(|name| matches!(&*name.to_ascii_uppercase(), "ALL" | "NET_RAW")) {
                found.push(format!(
                    "its container {name} has NET_RAW. Add that to securityContext.capabilities.drop"
                ));
            }
        }
        found
    }
}
