//! An engine's dealings with a `run`, from the start of its sandbox to the end.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use agent_common::maps::SandboxId;
use anyhow::{Context, Result, anyhow, ensure};
use futures_util::future::join_all;
use parking_lot::Mutex;
use tokio::sync::{mpsc, oneshot};
use tokio::task::block_in_place;

use super::wire::Wire;
use super::{Peer, Reply, Request, Server, Start, Started, listen};
use crate::engine::{Launch, Process, Sandbox, is_in_force};

/// How long a `run` may take to read its policy again. One that is stopped never does.
const RELOAD_WAIT: Duration = Duration::from_secs(5);

/// Takes, once a `run` has answered, where the outcome will be. That can be long after, with many sandboxes.
type Reloaded = oneshot::Sender<oneshot::Receiver<Result<Vec<String>>>>;
type Run = (Arc<Sandbox>, mpsc::Sender<Reloaded>);

/// The sandboxes whose `run` is connected.
#[derive(Default)]
pub(super) struct Runs(Mutex<HashMap<SandboxId, Run>>);

impl Runs {
    /// Has each `run` of a user's, or for root every one, read its policy again.
    pub async fn reload(&self, uid: u32) -> Vec<Result<Vec<String>>> {
        let mut runs: Vec<_> = self.0.lock().values().cloned().collect();
        runs.retain(|(sandbox, _)| uid == 0 || sandbox.owner == uid);
        let reload = |(sandbox, run): Run| async move {
            let (reloaded, answered) = oneshot::channel();
            let asked = async { run.send(reloaded).await.ok().and(answered.await.ok()) };
            let outcome = match tokio::time::timeout(RELOAD_WAIT, asked).await {
                // With no answer at all, it has ended meanwhile.
                Ok(None) => Ok(Vec::new()),
                Ok(Some(outcome)) => outcome.await.unwrap_or(Ok(Vec::new())),
                Err(_) => Err(anyhow!("its `run` does not answer, and may be stopped")),
            };
            match is_in_force(&outcome) {
                true => outcome,
                false => outcome.with_context(|| format!("{} keeps its old policy", sandbox.name)),
            }
        };
        join_all(runs.into_iter().map(reload)).await
    }
}

impl Server {
    pub(super) async fn serve_run(
        self: &Arc<Self>,
        mut wire: Wire,
        peer: &Peer,
        mut start: Start,
    ) -> Result<()> {
        let trust = std::mem::take(&mut start.trust);
        let sandbox = match self.work(|| self.start(&mut wire, peer, start)).await {
            Ok(sandbox) => sandbox,
            Err(error) => return wire.answer(Err(error)).await,
        };
        let environment = self
            .open_sockets(&sandbox)
            .and_then(|()| block_in_place(|| self.engine.provide_trust(&sandbox, trust)));
        let started = environment.map(|environment| {
            Reply::Started(Started {
                id: sandbox.id().0,
                name: sandbox.name.clone(),
                directory: sandbox.footprint.directory.clone(),
                events: sandbox.footprint.events(),
                unix_guarded: sandbox.unix_guarded,
                environment,
            })
        });
        // Whatever goes wrong from here on, `run` hangs up, and that ends the sandbox.
        wire.answer(started).await.ok();
        self.accompany(wire, sandbox).await
    }

    fn start(&self, wire: &mut Wire, peer: &Peer, start: Start) -> Result<Arc<Sandbox>> {
        let handle = wire.descriptor.take().context("no process was given")?;
        let child = Process::of_handle(handle.try_clone()?)?;
        let [owner, ..] = child.uids;
        ensure!(
            child.parent == peer.pid
                && child.uids == [owner; 3]
                && (peer.uid == 0 || peer.uid == owner),
            "process {} is not a child of the caller, with the caller's user id",
            child.pid
        );
        let outer = self.engine.sandbox_of(&child)?;
        ensure!(
            outer.as_ref().map(|outer| outer.id()) == peer.inside.as_ref().map(|outer| outer.id()),
            "the command and its caller are in different sandboxes"
        );
        let Start { name, sources, unix_guard, .. } = start;
        // Whoever has a private engine has had root start it.
        let is_privileged = peer.uid == 0 || !self.is_daemon();
        self.engine.launch(Launch {
            name,
            sources,
            child: &child,
            outer,
            unix_guard,
            is_privileged,
        })
    }

    fn open_sockets(self: &Arc<Self>, sandbox: &Sandbox) -> Result<()> {
        // It stands in for the daemon's socket, for `status` and the like.
        if !self.is_daemon() && sandbox.outer.is_none() {
            let listener = listen(&sandbox.footprint.owner_socket(), sandbox.owner, 0o600)?;
            sandbox.spawn(self.clone().accept(listener, None));
        }
        self.open_agent_socket(sandbox)
    }

    pub(super) async fn resume_run(
        &self,
        mut wire: Wire,
        peer: &Peer,
        id: SandboxId,
    ) -> Result<()> {
        match self.engine.sandbox(id).filter(|it| peer.is_run_of(it) && !self.has_run(id)) {
            Some(sandbox) => self.accompany(wire, sandbox).await,
            None => wire.send(&Reply::Done(Vec::new())).await,
        }
    }

    pub fn has_run(&self, id: SandboxId) -> bool {
        self.runs.0.lock().contains_key(&id)
    }

    /// When this returns, the sandbox is gone.
    async fn accompany(&self, mut wire: Wire, sandbox: Arc<Sandbox>) -> Result<()> {
        let (sender, mut reloads) = mpsc::channel(1);
        self.runs.0.lock().insert(sandbox.id(), (sandbox.clone(), sender));
        let mut asked: Option<Reloaded> = None;
        loop {
            tokio::select! {
                request = wire.receive() => match (request, asked.take()) {
                    (Ok(Some(Request::Update(update))), Some(reloaded)) if !reloaded.is_closed() => {
                        let (done, outcome) = oneshot::channel();
                        reloaded.send(outcome).ok();
                        let outcome = match update {
                            Ok(Some(sources)) => self.work(|| self.engine.set_policy(&sandbox, *sources)).await,
                            Ok(None) => Ok(Vec::new()),
                            Err(message) => Err(anyhow!(message)),
                        };
                        done.send(outcome).ok();
                    }
                    // Too late: the person was told that the old policy stays.
                    (Ok(Some(Request::Update(_))), _) => {}
                    _ => break,
                },
                Some(reloaded) = reloads.recv(), if asked.is_none() => {
                    asked = Some(reloaded);
                    wire.send(&Reply::Reload).await.ok();
                }
            }
        }
        let ended = self.engine.end(&sandbox).await;
        self.runs.0.lock().remove(&sandbox.id());
        wire.answer(ended.map(|()| Reply::Done(Vec::new()))).await
    }
}
