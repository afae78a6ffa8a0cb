//! Joins one sandbox's resolver and relay to its pins, the kernel's maps and its event log.

mod case;
mod hosts;
mod kept;
mod ledger;
mod lookups;
mod outbound;
mod requests;
mod share;

use std::io;
use std::net::{TcpListener, UdpSocket};
use std::os::fd::OwnedFd;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use agent_common::Address;
use foldhash::HashSet;
use futures_util::StreamExt;
use parking_lot::Mutex;
use socket2::{Domain, Type};
use tokio::sync::watch;
use tokio::task::JoinSet;

use self::ledger::Ledger;
pub use self::lookups::Asker;
use self::lookups::Lookups;
use self::requests::Requests;
use crate::datapath::Guard;
use crate::dns::{self, Resolver};
use crate::events::Log;
use crate::policy::{Name, Policy, Ports};
use crate::{pins, relay};

/// Often enough that no pin lapses without having come up for renewal.
const TICK: Duration = Duration::from_secs(pins::NOTICE.as_secs() / 4);
const CONCURRENT_RENEWALS: usize = 32;

/// What the sandbox's host says about names, read from outside the sandbox.
#[derive(Clone, Debug, Default)]
pub struct HostFiles {
    pub resolv_conf: String,
    pub hosts: String,
    pub own_addresses: Vec<Address>,
    /// The network namespace from which upstream and origins are reached, if not the engine's.
    pub namespace: Option<Arc<OwnedFd>>,
}

pub struct Names {
    ledger: Arc<Ledger>,
    lookups: Arc<Lookups>,
    resolver: Arc<Resolver>,
    requests: Arc<Requests>,
    places: std::sync::OnceLock<relay::Places>,
    /// What the resolver was last told.
    config: Mutex<dns::Config>,
    /// Held while it is written.
    aliases_file: Mutex<Option<PathBuf>>,
}

impl Names {
    /// Pins the allowed names of the hosts file, for which no client will ask.
    pub fn new(
        policy: Arc<Policy>,
        guard: Arc<Guard>,
        log: Arc<Log>,
        host: HostFiles,
    ) -> io::Result<Arc<Self>> {
        let ledger = Arc::new(Ledger::new(policy, guard));
        let lookups =
            Arc::new(Lookups { asker: None.into(), ledger: ledger.clone(), log: log.clone() });
        let config = resolver_config(&host);
        let names = Self {
            resolver: Resolver::new(lookups.clone(), &config),
            requests: Arc::new(Requests::new(ledger.clone(), log)),
            places: Default::default(),
            config: config.into(),
            aliases_file: Mutex::default(),
            lookups,
            ledger,
        };
        names.ledger.set_host(&host)?;
        if let Some(namespace) = names.ledger.guard.namespace() {
            names.adopt(kept::restore(namespace))?;
        }
        Ok(Arc::new(names))
    }

    /// Puts a policy in force for the resolver, the relay and the pins in the kernel.
    ///
    /// It is in force even after an error, which says that some pin was closed though it is allowed.
    pub fn set_policy(&self, policy: Arc<Policy>) -> io::Result<()> {
        self.ledger.set_policy(policy)
    }

    /// From now on, the lookup of an unlisted name waits for `asker` before it is refused.
    pub fn set_asker(&self, asker: Asker) {
        *self.lookups.asker.write() = Some(asker);
    }

    /// Follows a change of the host's servers, hosts file or addresses. Errors are as for
    /// [`Names::set_policy`].
    pub fn set_host(&self, host: HostFiles) -> io::Result<()> {
        let mut config = self.config.lock();
        let pinned = self.ledger.set_host(&host);
        let new = resolver_config(&host);
        if *config != new {
            self.resolver.configure(&new);
            *config = new;
        }
        pinned
    }

    /// Takes over the pairs that an earlier engine left in the kernel, each with its expiry on the
    /// boot clock. Each is written afresh or removed, as the present policy has it.
    pub fn adopt(&self, pairs: Vec<(Name, Address, Duration)>) -> io::Result<()> {
        self.ledger.adopt(pairs)
    }

    /// Answers lookups, and renews and drops pins, until `tasks` is dropped.
    pub fn serve(
        self: &Arc<Self>,
        udp: Vec<UdpSocket>,
        tcp: Vec<TcpListener>,
        tasks: &mut JoinSet<()>,
    ) {
        self.resolver.serve(udp, tcp, tasks);
        tasks.spawn(self.clone().tend());
        tasks.spawn(kept::keep(self.ledger.clone()));
    }

    /// Reads no more datagrams, and returns once the lookups that are under way are answered.
    pub async fn finish_lookups(&self) {
        self.resolver.close().await;
    }

    /// Starts the relay, within the limits of the outer sandbox's if there is one.
    pub fn relay(
        &self,
        listeners: Vec<TcpListener>,
        outer: Option<&Self>,
        is_retired: watch::Receiver<bool>,
        tasks: &mut JoinSet<()>,
    ) {
        let shared = || outer.and_then(|outer| outer.places.get().cloned()).unwrap_or_default();
        let places = self.places.get_or_init(shared).clone();
        relay::serve(self.requests.clone(), places, listeners, is_retired, tasks);
    }

    /// The sandbox's certificate authority, for the names that are decrypted.
    pub fn keys(&self) -> &relay::Keys {
        relay::Gate::keys(&*self.requests)
    }

    /// The names that led to `address`, most recent first.
    pub fn names_at(&self, address: Address) -> Vec<Name> {
        // Enough to explain a denial, however many names a wildcard has brought to one address.
        self.ledger.names_at(address, 64)
    }

    /// What `name` opens at `address`. It is empty for a name that only audit mode let through.
    pub fn ports(&self, name: &Name, address: Address) -> Option<Ports> {
        self.ledger.ports(name, address)
    }

    /// The number of (name, address) pairs.
    pub fn pin_count(&self) -> usize {
        self.ledger.count()
    }

    async fn tend(self: Arc<Self>) {
        loop {
            tokio::time::sleep(TICK).await;
            self.resolver.sweep();
            let mut due = self.ledger.advance();
            let mut seen = HashSet::default();
            due.retain(|(name, address)| seen.insert((name.clone(), address.is_v4())));
            let resolver = &self.resolver;
            let renewals = futures_util::stream::iter(due).for_each_concurrent(
                CONCURRENT_RENEWALS,
                |(name, address)| async move {
                    resolver.renew(&name, address).await;
                },
            );
            // A dead upstream must not hold up the next round.
            let _ = tokio::time::timeout(TICK, Box::pin(renewals)).await;
        }
    }
}

impl Drop for Names {
    /// The maps outlive the sandbox. A policy that allows nothing empties its part of them, and
    /// keeps a task that has yet to stop from pinning more.
    fn drop(&mut self) {
        // Removing cannot fail.
        let _ = self.ledger.set_policy(Arc::default());
    }
}

fn resolver_config(host: &HostFiles) -> dns::Config {
    dns::Config::parse(&host.resolv_conf, |interface| {
        let socket = outbound::socket(host.namespace.as_deref(), Domain::IPV6, Type::DGRAM).ok()?;
        rustix::net::netdevice::name_to_index(socket, interface).ok()
    })
}
