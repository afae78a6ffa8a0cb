//! Finds the name, reason and rule behind a report, which holds little more than an address.

use std::sync::atomic::Ordering;

use agent_common::maps::Endpoint;
use agent_common::report::{Finding, Report};
use agent_common::{Address, Protocol};

use super::Sandbox;
use crate::datapath::{Reports, c_text};
use crate::events::Event;
use crate::policy::{Name, Policy, Reason, Refusal};

struct Flow<'a> {
    sandbox: &'a Sandbox,
    policy: &'a Policy,
    address: Address,
    protocol: Protocol,
    port: u16,
}

pub fn explain(sandbox: &Sandbox, report: &Report) -> Event {
    let kind = &report.kind;
    let protocols = [Protocol::Icmp, Protocol::Tcp, Protocol::Udp];
    let protocol = protocols.into_iter().find(|&protocol| protocol as u8 == kind.protocol);
    let (address, port) = (kind.destination.address, kind.destination.port as u16);
    let policy = &sandbox.policy();
    let flow =
        Flow { sandbox, policy, address, protocol: protocol.unwrap_or(Protocol::Icmp), port };
    let server_name = c_text(&report.name);

    let mut event = match kind.finding {
        Finding::ALLOWED => flow.allowed(Name::from_ascii(server_name)),
        Finding::DESTINATION => flow.refused_destination(),
        Finding::WRONG_NAME => flow.refused_name(server_name).protocol("tls"),
        Finding::NO_NAME => {
            flow.refused_opening(Reason::ServerNameNotAllowed, "its TLS hello names no server")
        }
        Finding::BAD_HELLO => {
            flow.refused_opening(Reason::ServerNameNotAllowed, "its TLS hello cannot be checked")
        }
        Finding::NOT_TLS => {
            flow.refused_opening(Reason::ProtocolNotAllowed, "the port is open to TLS only")
        }
        Finding::SHARED_PAGES => {
            let why = "it began with splice, sendfile or a zero-copy send, whose bytes can change after a check";
            flow.refused_opening(Reason::ProtocolNotAllowed, why)
                .fix("Try again. From now on the relay checks a copy of them.")
        }
        Finding::INBOUND => {
            let message = format!("{address} may not connect to port {port} of this sandbox.");
            let event = flow.refused(Reason::AddressNotAllowed).message(message);
            event.fix(format!("Add \"{address}\" to network.inbound."))
        }
        Finding::FOREIGN_SOURCE => {
            // Or the address is new.
            sandbox.is_stale.store(true, Ordering::Relaxed);
            let message =
                format!("A packet to {address} had a source address that is not this host's.");
            flow.refused(Reason::ProtocolNotAllowed)
                .message(message)
                .fix("Send from this host's own address.")
        }
        _ => {
            let message = format!(
                "A packet to {address} had IP options, or a protocol that no rule can allow."
            );
            flow.refused(Reason::ProtocolNotAllowed)
                .message(message)
                .fix("Send plain TCP, UDP or pings.")
        }
    }
    .ip(address);
    if let (None, Some(protocol)) = (&event.protocol, protocol) {
        event = event.transport(protocol);
    }
    if flow.protocol != Protocol::Icmp {
        event = event.port(port);
    }
    // A socket that predates the sandbox, or was accepted, has no known process.
    if report.process.pid != 0 {
        event = event.process(report.process.pid, Reports::process_name(report));
    }
    event
}

impl Flow<'_> {
    fn refused(&self, reason: Reason) -> Event {
        self.event(Refusal { reason, rule: None })
    }

    fn event(&self, refusal: Refusal) -> Event {
        Event::refused(self.policy.mode, refusal)
    }

    /// The names that were resolved to the address, most recent first.
    fn names(&self) -> Vec<Name> {
        self.sandbox.names.names_at(self.address)
    }

    fn allowed(&self, server_name: Option<Name>) -> Event {
        let network = &self.policy.network;
        let is_unnamed_stream = server_name.is_none() && self.protocol == Protocol::Tcp;
        let names = server_name.map_or_else(|| self.names(), |name| vec![name]);
        for name in &names {
            if let Ok((_, rule)) = network.decide_name(name, self.protocol, self.port) {
                if is_unnamed_stream {
                    let destination = Endpoint { address: self.address, port: self.port.into() };
                    self.sandbox.uses.lock().note(destination, name.clone());
                }
                return Event::allowed(Some(&rule)).host(name.as_str());
            }
        }
        let by_address = network.decide_address(self.address, self.protocol, self.port);
        Event::allowed(by_address.as_ref().ok().map(|(_, rule)| rule))
    }

    fn refused_destination(&self) -> Event {
        let network = &self.policy.network;
        let by_address = match network.decide_address(self.address, self.protocol, self.port) {
            Err(refusal) if refusal.reason == Reason::DeniedByRule => return self.event(refusal),
            Err(refusal) => Some(refusal),
            // The rule is overridden only for another sandbox's listeners, and for a resolver's port.
            Ok(_) => None,
        };
        if self.sandbox.is_local(self.address) {
            return self.refused(Reason::LoopbackNotAllowed);
        }
        for name in self.names() {
            if let Err(refusal) = network.decide_name(&name, self.protocol, self.port) {
                return self.event(refusal).host(name.as_str());
            }
        }
        by_address
            .map_or_else(|| self.refused(Reason::AddressNotAllowed), |refusal| self.event(refusal))
    }

    fn refused_name(&self, server_name: &[u8]) -> Event {
        let network = &self.policy.network;
        let decision = Name::from_ascii(server_name)
            .map(|name| (network.decide_name(&name, self.protocol, self.port), name));
        match decision {
            Some((Err(refusal), _)) if refusal.reason == Reason::DeniedByRule => {
                self.event(refusal)
            }
            Some((Ok(_), name)) => {
                let message = format!(
                    "{name} is allowed, but this sandbox has not resolved it to {}.",
                    self.address
                );
                self.refused(Reason::ServerNameNotAllowed)
                    .message(message)
                    .fix(format!("Look {name} up, and connect to that address."))
            }
            _ => self.refused(Reason::ServerNameNotAllowed),
        }
        .host(server_name)
    }

    /// A connection to an allowed address and port whose first bytes did not pass.
    fn refused_opening(&self, reason: Reason, why: &str) -> Event {
        let name = self.names().into_iter().next();
        let subject = name.as_ref().map_or_else(|| self.address.to_string(), Name::to_string);
        let port = self.port;
        let event = self
            .refused(reason)
            .message(format!("A connection to port {port} of {subject} was ended: {why}."));
        match name {
            Some(name) => event.host(name.as_str()).port(port).unchecked(),
            None => event,
        }
    }
}
