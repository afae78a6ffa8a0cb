//! Serves the relay of one sandbox, and logs what it finds.

use std::io;
use std::net::SocketAddr;
use std::os::fd::BorrowedFd;
use std::sync::Arc;

use agent_common::{Access, Protocol};
use foldhash::HashSet;
use parking_lot::Mutex;
use socket2::{Domain, Socket, Type};
use tokio::sync::watch;

use super::case::{Case, SHARED, access_at, literal, worded};
use super::ledger::Ledger;
use crate::events::{Event, Log};
use crate::pins::QUOTA;
use crate::policy::{Host, HttpRefusal, Mode, Name, Reason};
use crate::relay::{Attempt, Flow, Gate, Keys, Speech, Trouble, Verdict};

pub(super) struct Requests {
    ledger: Arc<Ledger>,
    log: Arc<Log>,
    keys: Keys,
    /// The hosts and ports whose first use has been logged.
    used: Mutex<HashSet<(Host, u16)>>,
}

impl Requests {
    pub(super) fn new(ledger: Arc<Ledger>, log: Arc<Log>) -> Self {
        Self { ledger, log, keys: Keys::default(), used: Mutex::default() }
    }

    fn is_first_use(&self, case: &Case) -> bool {
        let mut used = self.used.lock();
        if used.len() >= QUOTA {
            used.clear();
        }
        used.insert((
            case.name.clone().map_or(Host::Address(case.address()), Host::Name),
            case.port,
        ))
    }

    /// Logs a denial, and returns the text for the client.
    fn record(&self, event: Event, flow: &Flow, attempt: &Attempt) -> String {
        let event = describe(event, flow, attempt);
        let is_foreign =
            attempt.speech == Speech::Other && event.reason == Some(Reason::ProtocolNotAllowed);
        let event = if is_foreign { event.unchecked() } else { event }.worded();
        let lines =
            [Some(format!("egresswall: {}", event.message)), event.hint.clone(), event.fix.clone()];
        self.log.record(event);
        lines.into_iter().flatten().map(|line| line + "\n").collect()
    }

    fn refuse(&self, mode: Mode, refused: HttpRefusal, flow: &Flow, attempt: &Attempt) -> Verdict {
        let mut event = Event::refused(mode, refused.refusal).message(refused.message);
        event.fix = refused.fix.map(Into::into);
        let text = self.record(event, flow, attempt);
        if mode == Mode::Audit { Verdict::Excused } else { Verdict::Refused(text) }
    }
}

impl Gate for Requests {
    fn flow(&self, peer: SocketAddr, listener_port: u16) -> Option<Flow> {
        let asker = self.ledger.guard.asker(peer, listener_port)?;
        let destination =
            SocketAddr::new(asker.destination.ip().to_canonical(), asker.destination.port());
        let (address, port) = (destination.ip().into(), destination.port());
        let access = access_at(&self.ledger, &self.ledger.policy().network, destination);
        let wanted = if access.has(Access::PROXY) { Access::PROXY } else { SHARED };
        let grants = |name: &Name| {
            self.ledger
                .ports(name, address)
                .is_some_and(|ports| ports.get(Protocol::Tcp, port).has(wanted))
        };
        let grantor = access
            .has(SHARED)
            .then(|| self.ledger.names_at(address, QUOTA).into_iter().find(grants))
            .flatten();
        Some(Flow { destination, pid: asker.pid, process: asker.process, access, grantor })
    }

    fn welcome(&self, client: BorrowedFd<'_>) {
        if let Err(error) = self.ledger.guard.welcome(client) {
            tracing::debug!(%error, "cannot ready a relayed connection");
        }
    }

    fn judge(&self, flow: &Flow, attempt: &Attempt) -> Verdict {
        let policy = self.ledger.policy();
        let (name, port) = (Name::from_ascii(&attempt.host), port(flow, attempt));
        let case =
            Case { ledger: &self.ledger, network: &policy.network, flow, attempt, name, port };
        match case.decide() {
            Ok((verdict, rule)) => {
                if !attempt.earned && self.is_first_use(&case) {
                    self.log.record(describe(Event::allowed(rule.as_ref()), flow, attempt));
                }
                verdict
            }
            Err(refused) => self.refuse(policy.mode, refused, flow, attempt),
        }
    }

    fn object(&self, flow: &Flow, attempt: &Attempt, objection: &str) -> Verdict {
        let is_nameless =
            attempt.host.is_empty() && attempt.request.is_some() && !flow.access.has(Access::PROXY);
        let reason =
            if is_nameless { Reason::ServerNameNotAllowed } else { Reason::HttpNotAllowed };
        let what = if attempt.speech == Speech::Tls { "connection" } else { "request" };
        let message =
            format!("A {what} to {} is not allowed: {objection}.", subject(flow, attempt));
        self.refuse(self.ledger.policy().mode, worded(reason, message), flow, attempt)
    }

    fn report(&self, flow: &Flow, attempt: &Attempt, trouble: Trouble<'_>) -> String {
        let subject = subject(flow, attempt);
        let (reason, message, fix) = match trouble {
            Trouble::TooMany(limit, what) => (
                Reason::Overloaded,
                format!(
                    "This sandbox already has {limit} {what} open through the HTTP relay, which is the limit."
                ),
                "Let some finish, and try again.",
            ),
            Trouble::Stalled(seconds) => (
                Reason::HttpNotAllowed,
                format!(
                    "An upload to {subject} was ended, since it stood still for {seconds} seconds."
                ),
                "Send it again.",
            ),
            Trouble::Distrusted => (
                Reason::HttpNotAllowed,
                format!(
                    "The client hung up on the sandbox's certificate for {subject}, which is decrypted to check its \
                     requests. Unless it was interrupted, it must pin certificates, or have a trust store of its own."
                ),
                "Have it trust the file in $SSL_CERT_FILE, or allow this name with no HTTP rule. A sandbox that \
                 began with no HTTP rule has to be started again.",
            ),
            Trouble::Unverified(cause) => (
                Reason::ServerNameNotAllowed,
                format!(
                    "The certificate of {subject} did not verify against this host's roots: {}.",
                    crate::events::printable(cause)
                ),
                "If its CA is a private one, add that to the host's trust store, and start the sandbox again.",
            ),
        };
        self.record(
            Event::refused(Mode::Enforce, reason.into()).message(message).fix(fix),
            flow,
            attempt,
        )
    }

    fn changes(&self) -> watch::Receiver<()> {
        self.ledger.changes()
    }

    fn keys(&self) -> &Keys {
        &self.keys
    }

    fn socket(&self, domain: Domain, kind: Type) -> io::Result<Socket> {
        self.ledger.socket(domain, kind)
    }
}

fn port(flow: &Flow, attempt: &Attempt) -> u16 {
    attempt.behind.as_ref().map_or(flow.destination.port(), |(_, port)| *port)
}

/// The name if it is a valid one, and so safe to show, or else the address.
fn subject(flow: &Flow, attempt: &Attempt) -> String {
    Name::from_ascii(&attempt.host)
        .map_or_else(|| flow.destination.to_string(), |name| name.to_string())
}

fn describe(event: Event, flow: &Flow, attempt: &Attempt) -> Event {
    let protocol = match attempt.speech {
        Speech::Tls => "tls",
        Speech::Http | Speech::Https => "http",
        Speech::Tunnel | Speech::Other => "tcp",
    };
    let mut event =
        event.protocol(protocol).port(port(flow, attempt)).process(flow.pid, &flow.process);
    // Behind a proxy, the address is the target's own or is not known.
    let (host, address) = match &attempt.behind {
        None => (&attempt.host[..], Some(flow.destination.ip().into())),
        Some((target, _)) => match literal(target) {
            Some(address) if attempt.host == *target => (&[][..], Some(address)),
            None if attempt.host.is_empty() => (&target[..], None),
            address => (&attempt.host[..], address),
        },
    };
    if let Some(address) = address {
        event = event.ip(address);
    }
    if !host.is_empty() {
        event = event
            .host(Name::from_ascii(host).as_ref().map_or(host, |name| name.as_str().as_bytes()));
    }
    if let Some(head) = attempt.request.as_ref().filter(|_| attempt.speech != Speech::Tunnel) {
        event = event.request(head.method.as_str(), head.target.path());
    }
    event
}
