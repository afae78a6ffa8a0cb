//! Holds a sandbox's live connections against a new policy.
//!
//! A connection outlives its pin, so the name that allowed it has to be known in another way: the
//! programs keep a TLS server name with the socket, and other names are remembered here.

use std::collections::VecDeque;
use std::net::SocketAddr;

use agent_common::maps::{Endpoint, Socket, State};
use agent_common::{Access, Protocol};
use anyhow::{Context, Result};

use super::{Footprint, Sandbox, state_file};
use crate::datapath::c_text;
use crate::events::Event;
use crate::policy::{Mode, Name, Provenance, Reason, Refusal};

const REMEMBERED: usize = 1024;

/// The names by which TCP destinations were allowed without a server name.
#[derive(Default)]
pub(super) struct Uses {
    /// The latest last.
    names: VecDeque<(Endpoint, Name)>,
    is_unsaved: bool,
}

impl Uses {
    pub fn note(&mut self, destination: Endpoint, name: Name) {
        self.names.retain(|(to, _)| *to != destination);
        if self.names.len() >= REMEMBERED {
            self.names.pop_front();
        }
        self.names.push_back((destination, name));
        self.is_unsaved = true;
    }

    fn name(&self, destination: &Endpoint) -> Option<&Name> {
        self.names.iter().rfind(|(to, _)| to == destination).map(|(_, name)| name)
    }

    /// Those that the last daemon saved.
    pub fn restore(footprint: &Footprint) -> Self {
        let saved: Vec<(SocketAddr, String)> =
            state_file::restore(&footprint.beside("uses")).unwrap_or_default();
        let names = saved.into_iter().filter_map(|(to, name)| {
            Some((
                Endpoint { address: to.ip().into(), port: to.port().into() },
                Name::from_ascii(name.as_bytes())?,
            ))
        });
        Self { names: names.collect(), is_unsaved: false }
    }
}

impl Sandbox {
    /// Resets each connection that the policy does not allow, and returns how many.
    ///
    /// The relay sees to its own, and the programs to datagrams.
    pub(super) fn reset_forbidden(&self) -> Result<usize> {
        let policy = self.policy();
        // nftables judges each flow again by itself, at its next packet.
        if policy.mode == Mode::Audit || self.table().is_some() {
            return Ok(0);
        }
        let diag = &self.network.refuser.diag;
        let mut resets = 0;
        // A listing can pass over a socket while others close, and a socket can be bound to a
        // device, once, just after it was listed.
        for _ in 0..2 {
            for flow in diag
                .flows(Protocol::Tcp, false, &self.guard)
                .context("cannot list the sandbox's connections")?
            {
                let Some(socket) = flow.verdict.filter(|socket| socket.sandbox == self.id()) else {
                    continue;
                };
                let is_direct = socket.state.is_direct();
                let is_earlier = socket.state == State::NEW
                    && flow.id.peer.port != 0
                    && !self.is_local(flow.id.peer.address);
                let socket = if is_earlier {
                    Socket { destination: flow.id.peer, ..socket }
                } else {
                    socket
                };
                if (is_direct || is_earlier)
                    && let Err(event) = self.judge(&socket)
                {
                    let Endpoint { address, port } = socket.destination;
                    self.log.record(event.transport(Protocol::Tcp).ip(address).port(port as u16));
                    diag.reset(&flow.id).context("cannot reset a connection")?;
                    resets += 1;
                }
            }
        }
        Ok(resets)
    }

    pub(super) fn save_uses(&self) {
        let mut uses = self.uses.lock();
        if std::mem::take(&mut uses.is_unsaved) {
            let pair = |(to, name): &(Endpoint, Name)| {
                (SocketAddr::new(to.address.into(), to.port as u16), name.to_string())
            };
            // Without them, a change of policy after a restart resets more than it has to.
            state_file::save(
                &self.footprint.beside("uses"),
                &Vec::from_iter(uses.names.iter().map(pair)),
            )
            .ok();
        }
    }

    pub(super) fn is_local(&self, address: agent_common::Address) -> bool {
        address.is_loopback() || self.current.read().own_addresses.contains(&address)
    }

    fn judge(&self, socket: &Socket) -> Result<(), Box<Event>> {
        let policy = self.policy();
        let (address, port) = (socket.destination.address, socket.destination.port as u16);
        let refused = |refusal: Refusal| Box::new(Event::refused(policy.mode, refusal));
        let mut event = match policy.network.decide_address(address, Protocol::Tcp, port) {
            Ok((access, _)) if access.is_direct() && !self.is_relayed(socket) => return Ok(()),
            Ok(_) => refused(Reason::HttpNotAllowed.into()),
            Err(refusal) if refusal.reason == Reason::DeniedByRule => return Err(refused(refusal)),
            Err(refusal) => refused(refusal),
        };
        // Nobody saw how this one opened, so only an address rule can vouch for it.
        if socket.state == State::NEW {
            return Err(event);
        }
        let server_name = Name::from_ascii(c_text(&socket.server_name.0));
        let needed = match (&server_name, socket.state) {
            (Some(_), _) => Access::TLS | Access::UNCHECKED,
            (None, State::HELLO) => Access::TLS | Access::OTHER | Access::UNCHECKED,
            (None, _) if socket.judged != 0 && socket.access.has(Access::OTHER) => {
                Access::OTHER | Access::UNCHECKED
            }
            (None, _) => Access::UNCHECKED,
        };
        let names =
            server_name.map_or_else(|| self.names_for(&socket.destination), |name| vec![name]);
        for name in names {
            let verdict =
                policy.network.decide_name(&name, Protocol::Tcp, port).and_then(|(access, _)| {
                    // A pin that still stands has passed the private-address guard.
                    if self.names.ports(&name, address).is_none() {
                        let provenance =
                            Provenance { hosts_file: false, own_address: self.is_local(address) };
                        policy.network.pin(&name, address, provenance)?;
                    }
                    Ok(access)
                });
            event = match verdict {
                Ok(access) if access.is_direct() && access.has(needed) => return Ok(()),
                Ok(_) => refused(Reason::ProtocolNotAllowed.into()),
                Err(refusal) => refused(refusal),
            }
            .host(name.as_str())
            .into();
        }
        Err(event)
    }

    fn names_for(&self, destination: &Endpoint) -> Vec<Name> {
        let mut names = self.names.names_at(destination.address);
        names.extend(self.uses.lock().name(destination).cloned());
        names
    }

    /// Whether a name at the socket's address now sends its port to the relay.
    fn is_relayed(&self, socket: &Socket) -> bool {
        let (network, port) = (&self.policy().network, socket.destination.port as u16);
        self.names.names_at(socket.destination.address).iter().any(|name| {
            network
                .decide_name(name, Protocol::Tcp, port)
                .is_ok_and(|(access, _)| access.has(Access::RELAY))
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_name_that_was_used_longest_ago_is_forgotten() {
        let at = |port| Endpoint { address: agent_common::Address::LOOPBACK_V4, port };
        let (mut uses, last) = (Uses::default(), REMEMBERED as u32);

        for port in (0..last).chain([0, last]) {
            uses.note(at(port), Name::from_ascii(b"a.example").unwrap());
        }

        assert_eq!(Vec::from_iter((0..=last).filter(|&port| uses.name(&at(port)).is_none())), [1]);
    }
}
