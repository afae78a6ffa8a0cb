//! What the resolver's findings mean for the pins and the event log.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use agent_common::Address;
use futures_util::future::BoxFuture;
use parking_lot::RwLock;
use socket2::{Domain, Socket, Type};

use super::ledger::{self, Ledger};
use crate::dns::{Denial, Gate};
use crate::events::{Event, Log};
use crate::pins::Via;
use crate::policy::{Mode, Name, Policy, Reason, Refusal, Scope};

/// Puts an unlisted name to a person, if there is one to ask. The future ends when they have decided
/// or the time is up.
pub type Asker = Arc<dyn Fn(&Name) -> Option<BoxFuture<'static, ()>> + Send + Sync>;

pub(super) struct Lookups {
    pub(super) asker: RwLock<Option<Asker>>,
    pub(super) ledger: Arc<Ledger>,
    pub(super) log: Arc<Log>,
}

impl Gate for Lookups {
    fn policy(&self) -> Arc<Policy> {
        self.ledger.policy()
    }

    fn now(&self) -> Duration {
        ledger::now()
    }

    fn pin(
        &self,
        name: &Name,
        via: &Via,
        address: Address,
        stale: Duration,
    ) -> io::Result<Result<(), Refusal>> {
        let verdict = self.ledger.pin(name, via, address, stale)?;
        // Only audit mode resolves an unlisted name. A plain rule for this one would not do.
        if verdict.as_ref().is_err_and(|refusal| refusal.reason == Reason::NameNotAllowed)
            && self.ledger.policy().mode == Mode::Audit
            && !name.is_local()
            && (Scope::of(address) == Scope::Private || self.ledger.is_own(address))
        {
            let event = Event::refused(Mode::Audit, Reason::PrivateAddress.into());
            self.log.record(event.protocol("dns").host(name.as_str()).ip(address));
        }
        Ok(verdict)
    }

    fn generation(&self) -> u64 {
        self.ledger.generation()
    }

    fn name_at(&self, address: Address) -> Option<Name> {
        self.ledger.names_at(address, 1).pop()
    }

    fn ask(&self, name: &Name) -> Option<BoxFuture<'static, ()>> {
        let asker = self.asker.read().clone()?;
        asker(name)
    }

    fn record(&self, denial: Denial<'_>) {
        let Denial { client, host, address, hop, refusal, expansion } = denial;
        let overloaded = refusal.reason == Reason::Overloaded;
        // A limit holds in audit mode too.
        let mode = if overloaded { Mode::Enforce } else { self.ledger.policy().mode };
        let mut event = Event::refused(mode, refusal).protocol("dns").host(host);
        if let Some(address) = address {
            event = event.ip(address);
        }
        if let Some(asker) = self.ledger.guard.asker(client.peer, client.listener_port) {
            event = event.process(asker.pid, asker.process);
        }
        if expansion {
            event = event.quiet();
        }
        self.log.record(match (hop, address) {
            (Some(hop), _) => event.message(format!("{host} is an alias of {hop}, which is denied by a rule of this sandbox.")),
            (_, Some(_)) if overloaded => event.message(format!("{host} is allowed, but the kernel had no room for its address. Try again shortly.")),
            _ if overloaded => event.message(format!("{host} was not looked up, because too many of this sandbox's lookups are waiting. Try again shortly.")),
            _ => event,
        });
    }

    fn socket(&self, domain: Domain, kind: Type) -> io::Result<Socket> {
        self.ledger.socket(domain, kind)
    }
}
