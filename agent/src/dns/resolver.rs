//! From a query to its reply.

use std::net::{TcpListener, UdpSocket};
use std::sync::Arc;
use std::time::Duration;

use agent_common::Address;
use futures_util::future::BoxFuture;
use hickory_proto::op::{Query, ResponseCode};
use hickory_proto::rr::rdata::PTR;
use hickory_proto::rr::{RData, RecordType};
use parking_lot::RwLock;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, watch};
use tokio::task::JoinSet;

use super::answer::Answer;
use super::forwarder::Forwarder;
use super::judge::{Judge, Lookup, is_housekeeping};
use super::request::{Question, Request, Transport};
use super::{Client, Config, Gate, tcp, udp};
use crate::policy::{Mode, Name, Reason};

/// Queries that may be waiting for upstream or for a person. More get SERVFAIL.
pub(super) const MAX_WAITING: usize = 1024;

/// One sandbox's resolver.
pub struct Resolver {
    gate: Arc<dyn Gate>,
    judge: Judge,
    forwarder: RwLock<Arc<Forwarder>>,
    waiting: Arc<Semaphore>,
    /// Each listener's task holds a receiver until it has answered all that it has read.
    pub(super) is_closed: watch::Sender<bool>,
}

/// A query whose reply must wait: see [`Resolver::finish`].
pub(super) struct Waiting {
    request: Request,
    lookup: Lookup,
    /// If there is none, it waits for upstream.
    appeal: Option<BoxFuture<'static, ()>>,
    _place: OwnedSemaphorePermit,
}

impl Resolver {
    pub fn new(gate: Arc<dyn Gate>, config: &Config) -> Arc<Self> {
        Arc::new(Self {
            judge: Judge::new(gate.clone(), config),
            forwarder: Arc::new(Forwarder::new(gate.clone(), config)).into(),
            waiting: Arc::new(Semaphore::new(MAX_WAITING)),
            is_closed: watch::Sender::default(),
            gate,
        })
    }

    /// Turns to other servers and search domains, and forgets what the old servers said.
    pub fn configure(&self, config: &Config) {
        self.judge.configure(config);
        *self.forwarder.write() = Arc::new(Forwarder::new(self.gate.clone(), config));
    }

    /// Answers on non-blocking listeners until `tasks` is dropped.
    pub fn serve(
        self: &Arc<Self>,
        udp: Vec<UdpSocket>,
        tcp: Vec<TcpListener>,
        tasks: &mut JoinSet<()>,
    ) {
        let report = |error| tracing::error!(%error, "a DNS listener failed; its sandbox's lookups will time out");
        for socket in udp {
            let resolver = self.clone();
            tasks.spawn(async move { udp::serve(resolver, socket).await.unwrap_or_else(report) });
        }
        let connections = Arc::new(Semaphore::new(tcp::MAX_CONNECTIONS));
        for listener in tcp {
            let (resolver, connections) = (self.clone(), connections.clone());
            tasks.spawn(async move {
                tcp::serve(resolver, listener, connections).await.unwrap_or_else(report)
            });
        }
    }

    /// Leaves further queries to whoever else has the listeners, and answers those that it has.
    pub async fn close(&self) {
        self.is_closed.send_replace(true);
        self.is_closed.closed().await;
    }

    /// Looks `name` up again in the family of `address`, and pins what it finds.
    pub async fn renew(&self, name: &Name, address: Address) {
        let kind = if address.is_v4() { RecordType::A } else { RecordType::AAAA };
        let Some(question) = Question::new(name, kind) else { return };
        let query = question.to_query();
        if let Some(lookup) =
            self.judge.admit(self.judge.examine(question, query, None, self.now()))
        {
            // If this fails the pin lapses, and the next connection is refused with a reason.
            let _ = self.resolve(lookup).await;
        }
    }

    /// Gives back the memory of answers and aliases that have run out.
    pub fn sweep(&self) {
        let now = self.now();
        self.forwarder.read().sweep(now);
        self.judge.sweep(now);
    }

    pub(super) fn now(&self) -> Duration {
        self.gate.now()
    }

    /// Appends the reply to `packet`, if it gets one, to `out`, unless that must wait.
    pub(super) fn begin(
        &self,
        packet: &[u8],
        transport: Transport,
        client: Client,
        now: Duration,
        out: &mut Vec<u8>,
    ) -> Option<Box<Waiting>> {
        let request = Request::read(packet, transport, out)?;
        let question = request.question.to_lowercase();
        let cached = self.forwarder.read().cached(&question, now);
        if let Some(answer) = cached.as_ref().filter(|answer| self.judge.is_clear(answer)) {
            request.reply(answer, answer.ttl(now), out);
            return None;
        }

        let query = question.to_query();
        if self.answer_locally(&request, &query, out) {
            return None;
        }
        let lookup = self.judge.examine(question, query, Some(client), now);
        match self.judge.appeal(&lookup) {
            Some(appeal) => self.defer(request, lookup, Some(appeal), out),
            None => self.proceed(request, lookup, cached, now, out),
        }
    }

    /// Waits, and returns the reply for the client.
    pub(super) async fn finish(&self, mut waiting: Box<Waiting>) -> Vec<u8> {
        let mut out = Vec::with_capacity(128);
        if let Some(appeal) = waiting.appeal.take() {
            appeal.await;
            let now = self.now();
            let lookup = self.judge.reexamine(waiting.lookup, now);
            match self.proceed(waiting.request, lookup, None, now, &mut out) {
                Some(next) => waiting = next,
                None => return out,
            }
        }
        let outcome = self.resolve(waiting.lookup).await;
        reply(&waiting.request, outcome, self.now(), &mut out);
        out
    }

    /// Acts on the policy's verdict.
    fn proceed(
        &self,
        request: Request,
        lookup: Lookup,
        cached: Option<Arc<Answer>>,
        now: Duration,
        out: &mut Vec<u8>,
    ) -> Option<Box<Waiting>> {
        let Some(lookup) = self.judge.admit(lookup) else {
            // REFUSED would make musl give up its search.
            request.reply_empty(ResponseCode::NXDomain, out);
            return None;
        };
        let withheld = match lookup.query.query_type {
            // These would bring the keys with which a client hides the server name.
            RecordType::HTTPS | RecordType::SVCB => true,
            RecordType::PTR => lookup.policy.mode != Mode::Audit,
            _ => false,
        };
        match cached {
            _ if withheld => request.reply_empty(ResponseCode::NoError, out),
            Some(answer) => reply(&request, self.judge.clear(&lookup, answer, now), now, out),
            None => return self.defer(request, lookup, None, out),
        }
        None
    }

    fn defer(
        &self,
        request: Request,
        lookup: Lookup,
        appeal: Option<BoxFuture<'static, ()>>,
        out: &mut Vec<u8>,
    ) -> Option<Box<Waiting>> {
        let Ok(place) = self.waiting.clone().try_acquire_owned() else {
            self.judge.record(&lookup, None, None, Reason::Overloaded.into());
            request.reply_empty(ResponseCode::ServFail, out);
            return None;
        };
        Some(Box::new(Waiting { request, lookup, appeal, _place: place }))
    }

    async fn resolve(&self, lookup: Lookup) -> Result<Arc<Answer>, ResponseCode> {
        let forwarder = self.forwarder.read().clone();
        let answer =
            forwarder.fetch(&lookup.question, &lookup.query).await.ok_or(ResponseCode::ServFail)?;
        let now = self.now();
        let lookup = self.judge.readmit(lookup, now).ok_or(ResponseCode::NXDomain)?;
        self.judge.clear(&lookup, answer, now)
    }

    /// Handles the root and the reverse zones. Programs ask about those of their own accord, so a
    /// denial would be noise, yet an address in a question can carry data as well as a name can.
    fn answer_locally(&self, request: &Request, query: &Query, out: &mut Vec<u8>) -> bool {
        if !is_housekeeping(query) || self.gate.policy().mode == Mode::Audit {
            return false;
        }
        let network = query
            .name
            .parse_arpa_name()
            .ok()
            .filter(|net| net.prefix_len() == net.max_prefix_len());
        let answer = (network.filter(|_| query.query_type == RecordType::PTR))
            .and_then(|network| self.gate.name_at(network.addr().into()))
            .and_then(|name| Question::new(&name, RecordType::PTR))
            .and_then(|target| {
                Answer::local(query.clone(), RData::PTR(PTR(target.to_query().name)))
            });
        match answer {
            Some(answer) => request.reply(&answer, 0, out),
            None if query.name.is_root() => request.reply_empty(ResponseCode::NoError, out),
            None => request.reply_empty(ResponseCode::NXDomain, out),
        }
        true
    }
}

fn reply(
    request: &Request,
    outcome: Result<Arc<Answer>, ResponseCode>,
    now: Duration,
    out: &mut Vec<u8>,
) {
    match outcome {
        Ok(answer) => request.reply(&answer, answer.ttl(now), out),
        Err(code) => request.reply_empty(code, out),
    }
}
