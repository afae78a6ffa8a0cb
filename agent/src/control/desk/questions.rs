//! A question's way: to the reviewer, then to the person, and back to all who asked it.

use std::hash::BuildHasher;
use std::sync::Arc;
use std::time::Duration;

use agent_common::maps::SandboxId;
use anyhow::{Context, Result, ensure};
use futures_util::future::BoxFuture;
use tokio::sync::watch;
use tokio::task::block_in_place;
use tokio::time::{Instant, sleep, timeout};

use super::{Desk, Question, Ruling, State, Topic};
use crate::control::Server;
use crate::engine::Sandbox;
use crate::policy::{Grant, Mode, Name};

const MOST_PENDING: usize = 16;
const MOST_RULINGS: usize = 10_000;
const REVIEWS_A_MINUTE: usize = 120;
/// How long the person has.
const PATIENCE: Duration = Duration::from_secs(300);
/// No client waits longer for a lookup. The question stays open after it.
const LONGEST_LOOKUP: Duration = Duration::from_secs(30);
/// A `watch` needs a moment to find a new engine.
const DISCOVERY: Duration = Duration::from_millis(400);
const GLANCE: Duration = Duration::from_millis(50);

pub(super) struct Pending {
    number: u64,
    question: Question,
    is_with_person: bool,
    ruling: watch::Sender<Option<Ruling>>,
}

impl Server {
    pub(super) fn hold_lookup(
        self: Arc<Self>,
        id: SandboxId,
        name: &Name,
    ) -> Option<BoxFuture<'static, ()>> {
        let sandbox =
            self.engine.sandbox(id).filter(|sandbox| sandbox.policy().mode == Mode::Ask)?;
        let is_new = self.desk(&sandbox).opened.elapsed() < DISCOVERY;
        if !is_new && sandbox.policy().reviewer.is_none() && !self.is_watched(&sandbox) {
            return None;
        }
        let topic = Topic::Network { rule: Grant::new(name.as_str()).ok()?.rule };
        Some(Box::pin(async move {
            let asked = self.ask(&sandbox, topic, "A program is looking this name up.".to_owned());
            timeout(LONGEST_LOOKUP, asked).await.ok();
        }))
    }

    /// If a rule is allowed, it is in force when this returns.
    pub(super) async fn ask(
        self: &Arc<Self>,
        sandbox: &Arc<Sandbox>,
        topic: Topic,
        reason: String,
    ) -> Ruling {
        let desk = self.desk(sandbox);
        let mut ruling = {
            let mut state = desk.state.lock();
            if let Some(ruling) = state.rulings.get(&state.hasher.hash_one(&topic)) {
                return ruling.clone();
            }
            if let Some(same) = state.pending.iter().find(|other| other.question.topic == topic) {
                same.ruling.subscribe()
            } else if state.pending.len() == MOST_PENDING {
                return Ruling::Unanswered(format!(
                    "{MOST_PENDING} questions are open, which is the limit."
                ));
            } else if !state.make_room() {
                return Ruling::Unanswered(format!(
                    "{MOST_RULINGS} questions have been refused, which is the limit."
                ));
            } else {
                state.last_number += 1;
                let (number, (ruling, receiver)) = (state.last_number, watch::channel(None));
                let question = Question::new(&sandbox.name, topic, reason);
                state.pending.push(Pending {
                    number,
                    question: question.clone(),
                    is_with_person: false,
                    ruling,
                });
                sandbox.spawn(self.clone().pursue(sandbox.clone(), number, question));
                receiver
            }
        };
        drop(desk);
        let ruling = ruling.wait_for(Option::is_some).await.ok().and_then(|ruling| ruling.clone());
        ruling.unwrap_or_else(|| Ruling::Unanswered("The sandbox is ending.".to_owned()))
    }

    async fn pursue(self: Arc<Self>, sandbox: Arc<Sandbox>, number: u64, question: Question) {
        let desk = self.desk(&sandbox);
        let reviewed =
            match sandbox.policy().reviewer.as_ref().filter(|_| question.is_for_reviewer()) {
                None => Ok(Ruling::Pass),
                Some(reviewer) => {
                    async {
                        desk.count_review()?;
                        desk.review(&question, reviewer.timeout).await
                    }
                    .await
                }
            };
        let failed = |error| Ruling::Unanswered(format!("The reviewer failed: {error:#}."));
        let ruling = match (reviewed.unwrap_or_else(failed), &question.topic) {
            (Ruling::Pass, Topic::Network { .. }) => {
                self.wait_for_person(&sandbox, &desk, number).await
            }
            // The person may have spoken first.
            (Ruling::Allow(words), Topic::Network { rule }) if desk.is_open(number) => {
                let purpose = Some(question.reason.clone());
                let grant = || self.grant(&sandbox, &Grant::new(rule)?, &words, purpose);
                block_in_place(grant)
                    .unwrap_or_else(|error| Ruling::Unanswered(format!("{error:#}.")))
            }
            (ruling, _) => ruling,
        };
        desk.state.lock().settle(|pending| pending.number == number, &ruling);
    }

    /// An answer settles the question by itself, so this tells only why there was none.
    async fn wait_for_person(&self, sandbox: &Sandbox, desk: &Desk, number: u64) -> Ruling {
        let start = Instant::now();
        for pending in &mut desk.state.lock().pending {
            pending.is_with_person |= pending.number == number;
        }
        while desk.is_open(number) && start.elapsed() < PATIENCE {
            if !self.is_watched(sandbox) && desk.opened.elapsed() > DISCOVERY {
                return Ruling::Unanswered("Nobody is there to approve it.".to_owned());
            }
            sleep(GLANCE).await;
        }
        Ruling::Unanswered("Nobody answered in 5 minutes.".to_owned())
    }
}

impl Desk {
    fn is_open(&self, number: u64) -> bool {
        self.state.lock().pending.iter().any(|pending| pending.number == number)
    }

    fn count_review(&self) -> Result<()> {
        let reviews = &mut self.state.lock().reviews;
        reviews.retain(|time| time.elapsed() < Duration::from_secs(60));
        ensure!(
            reviews.len() < REVIEWS_A_MINUTE,
            "it takes at most {REVIEWS_A_MINUTE} questions a minute"
        );
        reviews.push(Instant::now());
        Ok(())
    }

    pub(super) fn for_person(&self) -> Vec<(u64, String, String)> {
        let state = self.state.lock();
        let waiting = state.pending.iter().filter(|pending| pending.is_with_person);
        let rules = waiting.filter_map(|Pending { number, question, .. }| match &question.topic {
            Topic::Network { rule } => Some((*number, rule.clone(), question.reason.clone())),
            Topic::Tool { .. } => None,
        });
        rules.collect()
    }

    pub(super) fn refuse(&self, number: u64) -> Result<()> {
        let ruling = Ruling::Deny("The person refused it.".to_owned());
        let settled = self.state.lock().settle(|pending| pending.number == number, &ruling);
        settled.then_some(()).context("that request is no longer open")
    }

    /// Tells those who wait for a rule that it is granted, and forgets that it was ever refused.
    pub(super) fn settle_rule(&self, grant: &Grant, ruling: &Ruling) {
        let (mut state, topic) = (self.state.lock(), Topic::Network { rule: grant.rule.clone() });
        let key = state.hasher.hash_one(&topic);
        state.rulings.remove(&key);
        state.settle(|pending| pending.question.topic == topic, ruling);
    }
}

impl State {
    /// Whether one more ruling can be remembered. A refusal is never forgotten, or the question
    /// could be put until it is allowed.
    fn make_room(&mut self) -> bool {
        if self.rulings.len() >= MOST_RULINGS {
            self.rulings.retain(|_, ruling| matches!(ruling, Ruling::Deny(_)));
        }
        self.rulings.len() < MOST_RULINGS
    }

    /// Returns whether there was such a question.
    fn settle(&mut self, is_it: impl Fn(&Pending) -> bool, ruling: &Ruling) -> bool {
        let Some(index) = self.pending.iter().position(is_it) else { return false };
        let Pending { question, ruling: waiters, .. } = self.pending.remove(index);
        // A grant is its own memory, and may run out.
        let is_kept = match ruling {
            Ruling::Deny(_) => true,
            Ruling::Unanswered(_) => false,
            _ => matches!(question.topic, Topic::Tool { .. }),
        };
        if is_kept {
            self.rulings.insert(self.hasher.hash_one(&question.topic), ruling.clone());
        }
        waiters.send_replace(Some(ruling.clone()));
        true
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn approvals_make_way_for_refusals_and_refusals_for_nothing() {
        let (mut state, refusal) = (State::default(), Ruling::Deny(String::new()));
        let topic = Topic::Network { rule: "a.example".to_owned() };
        let key = state.hasher.hash_one(&topic);
        let (question, ruling) =
            (Question::new("box", topic, String::new()), watch::channel(None).0);
        state.pending.push(Pending { number: 1, question, is_with_person: true, ruling });
        let keys = 0..MOST_RULINGS as u64;
        state.rulings.extend(keys.clone().map(|key| (key, Ruling::Allow(String::new()))));

        state.settle(|_| true, &refusal);

        assert!(state.make_room());
        assert_eq!(Vec::from_iter(state.rulings.keys()), [&key]);
        state.rulings.extend(keys.map(|key| (key, refusal.clone())));
        assert!(!state.make_room() && state.rulings.contains_key(&key));
    }
}
