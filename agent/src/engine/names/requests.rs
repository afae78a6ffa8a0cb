//! Judging what the relay finds, and logging the outcome.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::BorrowedFd;
use std::sync::Arc;

use agent_common::{Access, Address, Protocol};
use foldhash::HashSet;
use parking_lot::Mutex;
use socket2::{Domain, Socket, Type};
use tokio::sync::watch;

use super::ledger::Ledger;
use crate::events::{Event, Log};
use crate::pins::QUOTA;
use crate::policy::{
    Host, HttpRefusal, HttpRequest, Mode, Name, Network, Provenance, Reason, Refusal, RuleRef,
    Scope,
};
use crate::relay::{Attempt, Flow, Gate, Keys, Speech, Trouble, Verdict};

/// The flags that open a port to more than the traffic of the name that brought them.
const SHARED: Access = Access(Access::OTHER.0 | Access::UNCHECKED.0 | Access::PROXY.0);

pub(super) struct Requests {
    ledger: Arc<Ledger>,
    log: Arc<Log>,
    keys: Keys,
    /// The hosts and ports whose first use has been logged.
    used: Mutex<HashSet<(Host, u16)>>,
}

/// One attempt, under the present policy.
struct Case<'a> {
    ledger: &'a Ledger,
    network: &'a Network,
    flow: &'a Flow,
    attempt: &'a Attempt,
    name: Option<Name>,
    port: u16,
}

impl Case<'_> {
    fn decide(&self) -> Result<(Verdict, Option<RuleRef>), HttpRefusal> {
        let speech = self.attempt.speech;
        let at_destination = self.at_destination();
        let (own, shared) = match (&self.attempt.behind, at_destination.has(Access::PROXY)) {
            (None, false) => (
                self.name.as_ref().and_then(|name| self.pinned(name, self.attempt.earned)),
                at_destination,
            ),
            (Some((target, _)), true) => self.behind_proxy(target)?,
            (None, true) => {
                return Err(worded(
                    Reason::ProtocolNotAllowed,
                    format!(
                        "{} is a proxy, and takes only proxy requests in plain HTTP.",
                        self.flow.destination
                    ),
                ));
            }
            (Some(_), false) => {
                return Err(worded(
                    Reason::AddressNotAllowed,
                    format!("{} is no longer this sandbox's proxy.", self.flow.destination),
                ));
            }
        };
        let needed = Access::UNCHECKED
            | match speech {
                Speech::Tls | Speech::Https => Access::TLS,
                Speech::Http => Access::HTTP | Access::OTHER,
                Speech::Other => Access::OTHER,
                Speech::Tunnel => Access::TLS | Access::HTTP | Access::OTHER,
            };
        if let (Some(name), true) = (&self.name, own.is_some_and(|own| own.has(needed))) {
            return self.decide_name(name);
        }

        // What the kernel would have let through by address and port, had it not come here for a
        // neighbour's sake. Where a name is decrypted, an unknown one may lead to the same site.
        let passes = match speech {
            Speech::Other | Speech::Tunnel => shared.has(needed),
            _ if shared.has(Access::DECRYPT)
                || self.name.as_ref().is_some_and(|name| self.network.has_http_rule(name)) =>
            {
                false
            }
            _ => shared.has(Access(needed.0 & SHARED.0)),
        };
        if passes {
            return Ok((Verdict::Unchecked, None));
        }
        let Some(name) = &self.name else {
            return Err(match speech {
                Speech::Tls => worded(
                    Reason::ServerNameNotAllowed,
                    format!(
                        "A connection to {} was ended: its TLS hello has no readable server name.",
                        self.flow.destination
                    ),
                ),
                Speech::Other | Speech::Tunnel => Refusal::from(Reason::ProtocolNotAllowed).into(),
                Speech::Http | Speech::Https => Refusal::from(Reason::ServerNameNotAllowed).into(),
            });
        };
        let refusal = match self.network.decide_name(name, Protocol::Tcp, self.port) {
            Err(refusal) if refusal.reason == Reason::DeniedByRule || own.is_some() => refusal,
            Ok(_) if own.is_some() => Reason::ProtocolNotAllowed.into(),
            _ => Reason::ServerNameNotAllowed.into(),
        };
        Err(refusal.into())
    }

    /// For a name that may use the port at this server.
    fn decide_name(&self, name: &Name) -> Result<(Verdict, Option<RuleRef>), HttpRefusal> {
        let Attempt { speech, behind, request, .. } = self.attempt;
        let Some(head) = request.as_ref().filter(|_| *speech != Speech::Tunnel) else {
            let (access, rule) = self.network.decide_name(name, Protocol::Tcp, self.port)?;
            let decrypt = *speech == Speech::Tls && access.has(Access::DECRYPT);
            return Ok((if decrypt { Verdict::Decrypt } else { Verdict::Allowed }, Some(rule)));
        };
        let address = self.address();
        let rule = self.network.decide_request(&HttpRequest {
            name,
            port: self.port,
            tls: *speech == Speech::Https,
            private: behind.is_none()
                && !name.is_local()
                && (Scope::of(address) == Scope::Private || self.ledger.is_own(address)),
            method: head.method.as_str(),
            target: head.target.path_and_query().map_or("/", |target| target.as_str()),
            websocket: head.websocket,
            disguise: head.disguise,
        })?;
        Ok((Verdict::Allowed, Some(rule)))
    }

    /// What a proxy's target opens for the attempt's name, and for anything. The proxy resolves
    /// it, so there are no pins.
    fn behind_proxy(&self, target: &[u8]) -> Result<(Option<Access>, Access), HttpRefusal> {
        let (name, address) = (Name::from_ascii(target), literal(target));
        if address.is_some_and(|address| address.is_loopback() || address.is_unspecified())
            || name.as_ref().is_some_and(|name| name.as_str() == "localhost")
        {
            return Err(worded(
                Reason::LoopbackNotAllowed,
                "A proxy's own loopback is not allowed. List localhost in NO_PROXY.".to_owned(),
            ));
        }
        let (access, _) = match (address, &name) {
            (Some(address), _) => self.network.decide_address(address, Protocol::Tcp, self.port)?,
            (None, Some(name)) => self.network.decide_name(name, Protocol::Tcp, self.port)?,
            (None, None) => return Err(Refusal::from(Reason::NameNotAllowed).into()),
        };
        if access.has(Access::PROXY) {
            return Err(worded(
                Reason::ProtocolNotAllowed,
                "One proxy cannot be reached through another.".to_owned(),
            ));
        }
        Ok(((address.is_none() && name == self.name).then_some(access), access))
    }

    fn address(&self) -> Address {
        self.flow.destination.ip().into()
    }

    /// What the name opens at the flow's destination, if it was resolved to that address.
    fn pinned(&self, name: &Name, earned: bool) -> Option<Access> {
        let lapsed = || {
            earned.then(|| self.network.pin(name, self.address(), Provenance::default()).ok())?
        };
        let ports = self
            .ledger
            .ports(name, self.address())
            .or_else(lapsed)
            .filter(|ports| !ports.is_empty())?;
        Some(ports.get(Protocol::Tcp, self.flow.destination.port()))
    }

    fn at_destination(&self) -> Access {
        let granted = self.flow.grantor.as_ref().and_then(|name| self.pinned(name, true));
        access_at(self.ledger, self.network, self.flow.destination) | granted.unwrap_or_default()
    }
}

/// What the address rules and all pins together say of a destination.
fn access_at(ledger: &Ledger, network: &Network, destination: SocketAddr) -> Access {
    let (address, port) = (destination.ip().into(), destination.port());
    let ruled = network.decide_address(address, Protocol::Tcp, port).map(|(access, _)| access);
    ledger.ports_at(address).get(Protocol::Tcp, port) | ruled.unwrap_or_default()
}

/// The address that a host is, in a URL's spelling.
fn literal(host: &[u8]) -> Option<Address> {
    let host = str::from_utf8(host).ok()?;
    let ip = match host.strip_prefix('[') {
        Some(rest) => IpAddr::V6(rest.strip_suffix(']')?.parse().ok()?),
        None => IpAddr::V4(host.parse().ok()?),
    };
    Some(ip.into())
}

fn worded(reason: Reason, message: String) -> HttpRefusal {
    HttpRefusal { refusal: reason.into(), message: message.into(), fix: None }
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
        let event = describe(event, flow, attempt).worded();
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
