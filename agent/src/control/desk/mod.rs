//! Where a sandbox asks for more, and where a person or a reviewer answers.
//!
//! A sandbox can only send a [`Plea`]. An [`Order`] is taken only from outside every sandbox, so
//! none can answer itself or another.

mod callers;
mod grants;
mod jobs;
mod messages;
mod pleas;
mod questions;
mod watchers;

use std::collections::HashMap;
use std::os::fd::OwnedFd;
use std::sync::{Arc, OnceLock, Weak};

use agent_common::maps::SandboxId;
use anyhow::{Context, Result};
use parking_lot::Mutex;
use tokio::time::Instant;

pub use callers::{Term, approve};
pub use jobs::Job;
pub use messages::{Order, Plea, Question, Ruling, Seen, Topic};

use self::questions::Pending;
use self::watchers::Watcher;
use super::{Peer, Reply, Server};
use crate::engine::Sandbox;

#[derive(Default)]
pub(super) struct Desks {
    server: OnceLock<Weak<Server>>,
    desks: Mutex<HashMap<SandboxId, Weak<Desk>>>,
    watchers: Mutex<Vec<Weak<Watcher>>>,
}

/// One sandbox's dealings.
struct Desk {
    opened: Instant,
    /// To its `run`, which starts the reviewer and unsandboxed commands.
    jobs: Mutex<Option<super::foreign::Foreign<OwnedFd>>>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    pending: Vec<Pending>,
    /// By a keyed hash of the topic.
    rulings: HashMap<u64, Ruling>,
    hasher: std::hash::RandomState,
    /// When the reviewer was asked, in the last minute.
    reviews: Vec<Instant>,
    last_number: u64,
    /// When the log's budget is whole again.
    paid_until: Option<Instant>,
}

impl Server {
    pub(super) fn start_desks(self: &Arc<Self>) {
        self.desks.server.set(Arc::downgrade(self)).ok();
        tokio::spawn(self.clone().end_grants());
    }

    /// From now on the sandbox's lookups wait for an approver in ask mode. The first look of a
    /// `watch` does this too, which is soon enough for a sandbox that has no reviewer.
    pub(super) fn open_desk(&self, sandbox: &Sandbox) {
        self.desk(sandbox);
    }

    fn desk(&self, sandbox: &Sandbox) -> Arc<Desk> {
        let mut desks = self.desks.desks.lock();
        if let Some(desk) = desks.get(&sandbox.id()).and_then(Weak::upgrade) {
            return desk;
        }
        let desk = Desk { opened: Instant::now(), jobs: None.into(), state: Mutex::default() };
        let (desk, id) = (Arc::new(desk), sandbox.id());
        desks.retain(|_, desk| desk.strong_count() != 0);
        desks.insert(id, Arc::downgrade(&desk));
        let server = self.desks.server.get().cloned().unwrap_or_default();
        sandbox.set_asker(Arc::new(move |name| server.upgrade()?.hold_lookup(id, name)));
        // The task is the desk's owner, and goes with the sandbox.
        let kept = desk.clone();
        sandbox.spawn(async move {
            let _kept = kept;
            std::future::pending().await
        });
        desk
    }

    pub(super) fn obey(&self, order: Order, peer: &Peer) -> Result<Reply> {
        peer.check_outside()?;
        let managed = |id| {
            let sandbox = self.engine.sandbox(SandboxId(id));
            sandbox.filter(|sandbox| peer.manages(sandbox.owner)).context("that sandbox has ended")
        };
        match order {
            Order::Look => {
                return Ok(Reply::Seen(self.look(|sandbox| peer.manages(sandbox.owner))));
            }
            Order::Grant { sandbox, grant } => self.grant_for_person(&*managed(sandbox)?, grant)?,
            Order::Revoke { sandbox, rule } => self.revoke(&*managed(sandbox)?, &rule)?,
            Order::Refuse { sandbox, number } => {
                self.desk(&*managed(sandbox)?).refuse(number)?;
            }
        }
        Ok(Reply::Done(Vec::new()))
    }
}
