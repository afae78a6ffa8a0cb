//! The verdict on what the relay finds, from the policy's answers and the sandbox's pins.

use std::net::{IpAddr, SocketAddr};

use agent_common::{Access, Address, Protocol};

use super::ledger::Ledger;
use crate::policy::{
    HttpRefusal, HttpRequest, Name, Network, Provenance, Reason, Refusal, RuleRef, Scope,
};
use crate::relay::{Attempt, Flow, Speech, Verdict};

/// The flags that open a port to more than the traffic of the name that brought them.
pub(super) const SHARED: Access = Access(Access::OTHER.0 | Access::UNCHECKED.0 | Access::PROXY.0);

/// One attempt, under the present policy.
pub(super) struct Case<'a> {
    pub ledger: &'a Ledger,
    pub network: &'a Network,
    pub flow: &'a Flow,
    pub attempt: &'a Attempt,
    pub name: Option<Name>,
    pub port: u16,
}

impl Case<'_> {
    pub fn decide(&self) -> Result<(Verdict, Option<RuleRef>), HttpRefusal> {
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
            // It was not read, and may hold requests that a rule now covers.
            Speech::Other if self.flow.access.is_direct() && !at_destination.is_direct() => false,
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

    pub fn address(&self) -> Address {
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
pub(super) fn access_at(ledger: &Ledger, network: &Network, destination: SocketAddr) -> Access {
    let (address, port) = (destination.ip().into(), destination.port());
    let ruled = network.decide_address(address, Protocol::Tcp, port).map(|(access, _)| access);
    ledger.ports_at(address).get(Protocol::Tcp, port) | ruled.unwrap_or_default()
}

/// The address that a host is, in a URL's spelling.
pub(super) fn literal(host: &[u8]) -> Option<Address> {
    let host = str::from_utf8(host).ok()?;
    let ip = match host.strip_prefix('[') {
        Some(rest) => IpAddr::V6(rest.strip_suffix(']')?.parse().ok()?),
        None => IpAddr::V4(host.parse().ok()?),
    };
    Some(ip.into())
}

pub(super) fn worded(reason: Reason, message: String) -> HttpRefusal {
    HttpRefusal { refusal: reason.into(), message: message.into(), fix: None }
}
