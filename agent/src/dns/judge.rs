//! Holds questions and answers against the policy, has addresses pinned, and logs refusals.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use agent_common::Address;
use futures_util::future::BoxFuture;
use hickory_proto::op::{Query, ResponseCode};
use parking_lot::Mutex;

use super::aliases::{Aliases, Owner};
use super::answer::Answer;
use super::request::{Question, policy_name};
use super::search::Search;
use super::{Client, Config, Denial, Gate};
use crate::pins::GRACE;
use crate::policy::{Mode, Name, Policy, Reason, Refusal};

pub(super) struct Judge {
    gate: Arc<dyn Gate>,
    aliases: Mutex<Aliases>,
    /// Grows when a hop gains an owner, for whom its cached answer must be pinned too.
    alias_generation: AtomicU64,
    search: Mutex<Search>,
}

/// A question, and what the policy says of it.
pub(super) struct Lookup {
    /// In lower case.
    pub(super) question: Question,
    pub(super) query: Query,
    pub(super) policy: Arc<Policy>,
    name: Option<Name>,
    /// Who is asking. A renewal has nobody, and logs nothing.
    client: Option<Client>,
    /// The names under which its addresses are pinned.
    owners: Vec<Owner>,
    /// If there is one, only audit mode lets it through.
    refusal: Option<Refusal>,
    generation: u64,
}

impl Judge {
    pub(super) fn new(gate: Arc<dyn Gate>, config: &Config) -> Self {
        Self {
            gate,
            aliases: Mutex::new(Aliases::new()),
            alias_generation: AtomicU64::new(0),
            search: Mutex::new(Search::new(config.search.clone(), config.ndots)),
        }
    }

    pub(super) fn configure(&self, config: &Config) {
        *self.search.lock() = Search::new(config.search.clone(), config.ndots);
    }

    pub(super) fn sweep(&self, now: Duration) {
        self.aliases.lock().sweep(now);
    }

    /// Whether nothing has changed since all of the answer was found allowed, and was pinned.
    pub(super) fn is_clear(&self, answer: &Answer) -> bool {
        answer.cleared.load(Ordering::Acquire) == self.generation()
    }

    /// Judges the name asked for.
    pub(super) fn examine(
        &self,
        question: Question,
        query: Query,
        client: Option<Client>,
        now: Duration,
    ) -> Lookup {
        // In this order, a verdict of the old policy never carries the new one's generation.
        let generation = self.generation();
        let policy = self.gate.policy();
        let name = policy_name(&query.name);
        let mut owners = Vec::new();
        let mut verdict = Err(Reason::NameNotAllowed.into());
        if let Some(name) = &name {
            verdict = policy.network.lookup(name);
            owners = self.aliases.lock().owners(name, now);
            owners.retain(|owner| {
                policy.network.lookup(&owner.name).is_ok()
                    && denied_hop(&policy, &*owner.via).is_none()
            });
            let is_hop = !owners.is_empty();
            // In audit mode a refused name is remembered, so that its connections can be put down to it.
            if verdict.is_ok() || (policy.mode == Mode::Audit && !is_hop) {
                owners.push(Owner {
                    name: name.clone(),
                    via: Arc::default(),
                    until: Duration::MAX,
                });
            }
            if is_hop {
                verdict = Ok(());
            }
        }
        Lookup { question, query, policy, name, client, owners, refusal: verdict.err(), generation }
    }

    pub(super) fn reexamine(&self, lookup: Lookup, now: Duration) -> Lookup {
        self.examine(lookup.question, lookup.query, lookup.client, now)
    }

    /// The wait for a person's decision, if the name is merely unlisted and somebody can be asked.
    pub(super) fn appeal(&self, lookup: &Lookup) -> Option<BoxFuture<'static, ()>> {
        let unlisted = lookup.refusal.as_ref()?.reason == Reason::NameNotAllowed;
        self.gate.ask(lookup.name.as_ref().filter(|_| unlisted && !self.is_expansion(lookup))?)
    }

    /// Logs a refusal, and returns the lookup if it may go on.
    pub(super) fn admit(&self, lookup: Lookup) -> Option<Lookup> {
        let Some(refusal) = &lookup.refusal else { return Some(lookup) };
        if !is_housekeeping(&lookup.query) {
            self.record(&lookup, None, None, refusal.clone());
        }
        (lookup.policy.mode == Mode::Audit).then_some(lookup)
    }

    /// Judges a lookup again, if the policy has changed while it waited.
    pub(super) fn readmit(&self, lookup: Lookup, now: Duration) -> Option<Lookup> {
        if Arc::ptr_eq(&lookup.policy, &self.gate.policy()) {
            return Some(lookup);
        }
        self.admit(self.reexamine(lookup, now))
    }

    /// Judges an answer's hops and addresses, pins those, and returns what the client may be told.
    pub(super) fn clear(
        &self,
        lookup: &Lookup,
        answer: Arc<Answer>,
        now: Duration,
    ) -> Result<Arc<Answer>, ResponseCode> {
        let enforce = lookup.policy.mode != Mode::Audit;
        let mut excused = lookup.refusal.is_some();
        if !excused && let Some((hop, refusal)) = refused_hop(&lookup.policy, &answer) {
            self.record(lookup, None, hop, refusal);
            if enforce {
                return Err(ResponseCode::NXDomain);
            }
            excused = true;
        }
        let owners: Vec<_> =
            lookup.owners.iter().map(|owner| self.follow(owner, &answer, now)).collect();

        let mut refused = Vec::new();
        for &address in &answer.addresses {
            if let Err(refusal) = self.pin(lookup, &owners, address, answer.stale)?
                && !excused
            {
                self.record(lookup, Some(address), None, refusal);
                refused.push(address);
            }
        }
        if enforce && !refused.is_empty() {
            return answer.without(&refused).map(Arc::new).ok_or(ResponseCode::ServFail);
        }
        // An answer that is logged must be judged each time, or its repeats would not be counted.
        if !excused && refused.is_empty() {
            answer.cleared.store(lookup.generation, Ordering::Release);
        }
        Ok(answer)
    }

    pub(super) fn record(
        &self,
        lookup: &Lookup,
        address: Option<Address>,
        hop: Option<&Name>,
        refusal: Refusal,
    ) {
        let Some(client) = lookup.client else { return };
        let expansion = self.is_expansion(lookup);
        let escaped;
        let host = match &lookup.name {
            Some(name) => name.as_str(),
            None => {
                escaped = lookup.query.name.to_ascii();
                escaped.trim_suffix('.')
            }
        };
        self.gate.record(Denial { client, host, address, hop, refusal, expansion });
    }

    fn is_expansion(&self, lookup: &Lookup) -> bool {
        let allowed = |name: &Name| lookup.policy.network.lookup(name).is_ok();
        let refused = lookup.name.as_ref().filter(|_| lookup.refusal.is_some());
        refused.is_some_and(|name| self.search.lock().is_expansion(name, allowed))
    }

    fn generation(&self) -> u64 {
        self.gate.generation() + self.alias_generation.load(Ordering::Acquire)
    }

    /// Lets `owner` vouch for each hop of the answer, and returns it as it stands at the last.
    fn follow(&self, owner: &Owner, answer: &Answer, now: Duration) -> Owner {
        let mut owner = Owner { until: owner.until.min(answer.stale + GRACE), ..owner.clone() };
        for hop in answer.hops.iter().flatten() {
            owner.via = owner.via.iter().chain([hop]).cloned().collect();
            if self.aliases.lock().learn(hop, owner.clone(), now) {
                self.alias_generation.fetch_add(1, Ordering::Release);
            }
        }
        owner
    }

    /// Pins `address` under each owner. It is refused only if none of them may have it.
    fn pin(
        &self,
        lookup: &Lookup,
        owners: &[Owner],
        address: Address,
        stale: Duration,
    ) -> Result<Result<(), Refusal>, ResponseCode> {
        let mut verdict = Err(Reason::NameNotAllowed.into());
        for owner in owners {
            let pinned = self.gate.pin(&owner.name, &owner.via, address, stale).map_err(|error| {
                tracing::debug!(name = %owner.name, %address, %error, "the kernel would not take a pin");
                self.record(lookup, Some(address), None, Reason::Overloaded.into());
                ResponseCode::ServFail
            })?;
            verdict = verdict.or(pinned);
        }
        Ok(verdict)
    }
}

/// A hop needs no rule of its own, but a deny rule is not escaped by way of a CNAME.
pub fn denied_hop<'a>(
    policy: &Policy,
    hops: impl IntoIterator<Item = &'a Name>,
) -> Option<(&'a Name, Refusal)> {
    hops.into_iter().find_map(|hop| {
        let refusal = policy.network.lookup(hop).err()?;
        (refusal.reason == Reason::DeniedByRule).then_some((hop, refusal))
    })
}

fn refused_hop<'a>(policy: &Policy, answer: &'a Answer) -> Option<(Option<&'a Name>, Refusal)> {
    if answer.hops.contains(&None) {
        return Some((None, Reason::NameNotAllowed.into()));
    }
    denied_hop(policy, answer.hops.iter().flatten()).map(|(hop, refusal)| (Some(hop), refusal))
}

/// Whether the question is about the root or lies in a reverse zone.
pub(super) fn is_housekeeping(query: &Query) -> bool {
    let mut labels = query.name.iter().rev();
    matches!((labels.next(), labels.next()), (None, _) | (Some(b"arpa"), Some(b"in-addr" | b"ip6")))
}
