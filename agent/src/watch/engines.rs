//! Keeps in touch with the daemon and with each private engine, as they come and go.

use std::collections::{BTreeMap, HashMap};
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, ensure};

use super::board::{Board, Row};
use crate::control::{self, Client, Order, Request, Seen, Term};
use crate::engine::Footprint;
use crate::events::Tail;

/// An engine that is slower than this must not freeze the screen.
const PATIENCE: Duration = Duration::from_secs(2);
const EVENTS_A_TICK: usize = 20_000;

pub struct Engines {
    only: Option<String>,
    clients: HashMap<PathBuf, Client>,
    /// Each with its engine's socket.
    sandboxes: BTreeMap<u32, (Seen, PathBuf)>,
    tails: HashMap<u32, Tail>,
}

impl Engines {
    pub fn new(only: Option<String>) -> Result<Self> {
        let is_inside = control::own_events().is_some();
        ensure!(
            !is_inside,
            "this cannot be done from inside a sandbox. Use `egresswall denials --follow`"
        );
        Ok(Self {
            only,
            clients: HashMap::new(),
            sandboxes: BTreeMap::new(),
            tails: HashMap::new(),
        })
    }

    pub fn refresh(&mut self, board: &mut Board) {
        for path in Footprint::owner_sockets().into_iter().chain([control::daemon_socket()]) {
            if !self.clients.contains_key(&path)
                && let Ok(Some(client)) = Client::connect(&path)
                && client.set_patience(PATIENCE).is_ok()
            {
                self.clients.insert(path, client);
            }
        }
        let (request, mut sandboxes) =
            (Request::Watch { only: self.only.clone() }, BTreeMap::new());
        self.clients.retain(|path, client| {
            let seen = client
                .look(&request)
                .map(|seen| seen.into_iter().map(|s| (s.id, (s, path.clone()))));
            seen.map(|seen| sandboxes.extend(seen)).is_ok()
        });
        for (id, (seen, _)) in &sandboxes {
            if !self.tails.contains_key(id) {
                self.tails.extend(Tail::open(&seen.events).map(|tail| (*id, tail)));
            }
        }
        // The last events of a sandbox that has ended are read too.
        self.tails.retain(|id, tail| {
            let events = std::iter::from_fn(|| tail.read().ok().flatten()).take(EVENTS_A_TICK);
            events.for_each(|event| board.add(*id, event));
            !tail.has_ended()
        });
        board.show(sandboxes.values().map(|(seen, _)| seen.clone()).collect());
        self.sandboxes = sandboxes;
    }

    /// Grants the row's rule for `term`, or with none refuses its request.
    pub fn answer(&self, row: &Row, term: Option<Term>) -> Result<String> {
        let (sandbox, path) = self.sandboxes.get(&row.sandbox).context("that sandbox has ended")?;
        let mut engine = Client::connect(path)?.context("that sandbox's engine is not running")?;
        let grant = row.grant.clone().context("no grant would change this")?;
        if let Some(term) = term {
            return control::approve(&mut engine, sandbox, grant, term);
        }
        let number = row.request.context("this is denied already")?;
        engine.order(&Request::Order(Order::Refuse { sandbox: sandbox.id, number }))?;
        Ok(format!("{} is refused {}.", sandbox.name, grant.rule))
    }
}
