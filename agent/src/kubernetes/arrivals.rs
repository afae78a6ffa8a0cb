//! The node's answers to the CNI plugin.

use std::collections::HashMap;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use kube::ResourceExt;
use serde_json::json;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::net::{UnixListener, UnixStream};
use tokio::task::{JoinSet, block_in_place};
use tokio::time::sleep;

use super::api;
use super::node::Node;
use super::plugin::Arrival;
use super::pod::{Pod, PodExt};

/// How long a pod's start waits for the watches to catch up, and how often it looks.
const LAG: Duration = Duration::from_secs(10);
const LOOK: Duration = Duration::from_millis(10);

impl Node {
    pub async fn accept(self: Arc<Self>, listener: UnixListener) -> Result<!> {
        let mut calls = JoinSet::new();
        loop {
            let (stream, _) = crate::accept::next(|| listener.accept()).await;
            calls.spawn(self.clone().answer(stream));
            while calls.try_join_next().is_some() {}
        }
    }

    async fn answer(self: Arc<Self>, stream: UnixStream) -> Result<()> {
        let (mut stream, mut line) = (BufReader::new(stream), String::new());
        stream.read_line(&mut line).await?;
        let answer =
            self.add(&serde_json::from_str(&line)?).await.map_err(|error| format!("{error:#}"));
        Ok(stream.write_all(format!("{}\n", json!(answer)).as_bytes()).await?)
    }

    /// Calls wait here and not for the state, so that threads are left for the resolvers.
    async fn in_turn<T>(&self, work: impl FnOnce() -> T) -> T {
        let _turn = self.turn.lock().await;
        block_in_place(work)
    }

    async fn add(&self, arrival: &Arrival) -> Result<()> {
        let start = Instant::now();
        self.in_turn(|| self.state.lock().attendance.note(&arrival.id, start)).await;
        // In an outage, what the watches last said has to do.
        let now = api::read_now(&self.cluster.client, &arrival.namespace, &arrival.name).await.ok();
        let network = Path::new("/proc/1/root").join(arrival.network.strip_prefix("/")?);
        let attempt = || {
            let state = &mut *self.state.lock();
            let is_unselected = match &now {
                Some((objects, Some(pod))) if pod.id() == arrival.id => {
                    state.policies.succeeded_by(objects).select(pod).is_none()
                }
                Some((objects, _)) => objects.is_empty(),
                None => state.unselected.contains(&arrival.id),
            };
            if is_unselected && !state.guards.pods.contains_key(&arrival.id) {
                return Some(Ok(()));
            }
            let pod = self.refresh(state)?.into_iter().find(|pod| pod.id() == arrival.id)?;
            let has_caught_up = now.as_ref().is_none_or(|(objects, now)| {
                objects.iter().all(|object| state.policies.has_seen(object))
                    && now.as_ref().is_none_or(|now| now.labels() == pod.labels())
            });
            has_caught_up.then(|| state.guards.admit(&pod, &state.policies.select(&pod), &network))
        };
        let outcome = loop {
            match self.in_turn(attempt).await {
                None if start.elapsed() < LAG => sleep(LOOK).await,
                outcome => break outcome,
            }
        };
        let outcome = outcome.context(
            "this node has not yet heard of it, or of its policies, from the API server",
        )?;
        self.conditions_changed.notify_one();
        tracing::info!(pod = arrival.name, took = ?start.elapsed(), admitted = outcome.is_ok(), "network added");
        outcome
    }
}

/// Notices a container runtime that starts pods without calling the plugin. Nothing else shows that
/// it reads the configuration that we write.
#[derive(Default)]
pub struct Attendance(HashMap<String, Roll>);

#[derive(Clone, Copy, PartialEq)]
enum Roll {
    /// It may have got its network before the plugin was there, or the engine.
    Excused,
    Awaited,
    Arrived(Instant),
}

impl Attendance {
    /// The runtime has this long to take up a new configuration.
    pub const SETTLING: Duration = Duration::from_secs(30);
    /// And the watch, to show a pod that has arrived.
    const MEMORY: Duration = Duration::from_hours(1);

    /// Any call shows that the plugin is in the chain now.
    pub fn note(&mut self, id: &str, now: Instant) {
        self.0
            .values_mut()
            .filter(|roll| **roll == Roll::Awaited)
            .for_each(|roll| *roll = Roll::Excused);
        self.0.insert(id.to_owned(), Roll::Arrived(now));
    }

    /// `pods` are all that the plugin should call about, and it has been installed `since` then.
    pub fn check(&mut self, pods: &[&Pod], since: Instant, now: Instant) -> Result<()> {
        let mut old = std::mem::take(&mut self.0);
        let mut absent = None;
        for pod in pods {
            let is_new = !pod.has_started() && now - since > Self::SETTLING;
            let roll =
                old.remove(pod.id()).unwrap_or(if is_new { Roll::Awaited } else { Roll::Excused });
            absent = absent.or((roll == Roll::Awaited && pod.has_started()).then_some(pod));
            self.0.insert(pod.id().to_owned(), roll);
        }
        old.retain(|_, roll| matches!(roll, Roll::Arrived(time) if now - *time < Self::MEMORY));
        self.0.extend(old);
        match absent {
            Some(pod) => bail!(
                "the container runtime started the pod {} without calling the CNI plugin. Set the \
                 chart's cni.configDirectory to the runtime's",
                pod.name_any()
            ),
            None => Ok(()),
        }
    }
}
