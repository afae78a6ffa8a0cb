//! Reading from the API server.

use std::fmt::Debug;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use anyhow::{Context, Result};
use futures_util::{FutureExt, StreamExt};
use kube::api::{Api, ApiResource, GroupVersionKind, ListParams};
use kube::runtime::reflector::{ObjectRef, Store, store::Writer};
use kube::runtime::{WatchStreamExt, watcher};
use kube::{Client, Config};
use serde::de::DeserializeOwned;
use serde_json::Value;
use tokio::sync::Notify;

use super::object::Object;
use super::pod::{self, Pod};
use super::policies::EgressPolicy;

pub const GROUP: &str = "egresswall.dev";
/// How long a call may take that something is waiting for.
const PATIENCE: Duration = Duration::from_secs(5);

pub fn pod_kind() -> ApiResource {
    ApiResource::erase::<k8s_openapi::api::core::v1::Pod>(&())
}

pub fn policy_kind() -> ApiResource {
    let kind = GroupVersionKind::gvk(GROUP, "v1alpha1", "EgressPolicy");
    ApiResource::from_gvk_with_plural(&kind, "egresspolicies")
}

pub fn pods(client: &Client, namespace: &str) -> Api<Pod> {
    Api::namespaced_with(client.clone(), namespace, &pod_kind())
}

pub fn policies(client: &Client, namespace: &str) -> Api<EgressPolicy> {
    Api::namespaced_with(client.clone(), namespace, &policy_kind())
}

pub fn in_cluster() -> Result<Config> {
    Config::incluster().context("this runs only in a pod, with its service account")
}

pub async fn in_time<T>(call: impl Future<Output = kube::Result<T>>) -> Result<T> {
    let answer = tokio::time::timeout(PATIENCE, call).await;
    Ok(answer.context("the API server does not answer")??)
}

/// A namespace's policies as they are now, and if it has any, one of its pods. A watch may lag
/// behind, and so miss a policy that was made just before the pod.
pub async fn read_now(
    client: &Client,
    namespace: &str,
    name: &str,
) -> Result<(Vec<EgressPolicy>, Option<Pod>)> {
    let policies = in_time(policies(client, namespace).list(&ListParams::default())).await?.items;
    if policies.is_empty() {
        return Ok((policies, None));
    }
    Ok((policies, in_time(pods(client, namespace).get_opt(name)).await?))
}

/// What one node knows of the cluster.
pub struct Cluster {
    pub config: Config,
    pub client: Client,
    /// Only the node's own.
    pub pods: Mirror<pod::Spec, pod::Status>,
    pub policies: Mirror<Value, Value>,
    pub changed: Arc<Notify>,
}

impl Cluster {
    pub fn watch(node: &str) -> Result<Self> {
        let (config, changed) = (in_cluster()?, Arc::new(Notify::new()));
        let client = Client::try_from(config.clone())?;
        let own = format!("spec.nodeName={node}");
        let pods = Mirror::start(&client, pod_kind(), &own, changed.clone());
        let policies = Mirror::start(&client, policy_kind(), "", changed.clone());
        Ok(Self { config, client, pods, policies, changed })
    }
}

/// A copy of some objects that follows the API server, and outlasts its outages.
pub struct Mirror<S: Clone + 'static, T: Clone + 'static> {
    store: Store<Object<S, T>>,
    kind: ApiResource,
    revision: Arc<AtomicU64>,
}

impl<S, T> Mirror<S, T>
where
    S: Clone + Debug + DeserializeOwned + Send + Sync,
    T: Clone + Debug + DeserializeOwned + Send + Sync,
{
    pub fn start(client: &Client, kind: ApiResource, fields: &str, changed: Arc<Notify>) -> Self {
        let api = Api::<Object<S, T>>::all_with(client.clone(), &kind);
        let (writer, revision) = (Writer::new(kind.clone()), Arc::new(AtomicU64::new(0)));
        let mirror =
            Self { store: writer.as_reader(), kind: kind.clone(), revision: revision.clone() };
        let field_selector = (!fields.is_empty()).then(|| fields.to_owned());
        let config = watcher::Config { field_selector, ..Default::default() };
        let events = watcher(api, config).default_backoff().reflect(writer);
        tokio::spawn(events.for_each(move |event| {
            match event {
                Ok(_) => {
                    revision.fetch_add(1, Ordering::Release);
                    changed.notify_one();
                }
                Err(error) => tracing::warn!("cannot watch {}: {error}", kind.plural),
            }
            std::future::ready(())
        }));
        mirror
    }

    /// A number that grows after each change.
    pub fn revision(&self) -> u64 {
        self.revision.load(Ordering::Acquire)
    }

    pub fn latest(&self, object: &Object<S, T>) -> Option<Arc<Object<S, T>>> {
        self.store.get(&ObjectRef::from_obj_with(object, self.kind.clone()))
    }

    /// None until they have been listed once.
    pub fn all(&self) -> Option<Vec<Arc<Object<S, T>>>> {
        self.store.wait_until_ready().now_or_never()?.ok().map(|()| self.store.state())
    }
}
