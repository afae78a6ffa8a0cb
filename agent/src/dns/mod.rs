//! One sandbox's resolver: it judges each question, asks upstream in its own words, and has every
//! address pinned before the client hears of it.

mod aliases;
mod answer;
mod cache;
mod config;
mod forwarder;
#[cfg(any(test, feature = "fuzz"))]
pub(crate) mod fuzz;
mod judge;
mod request;
mod resolver;
mod search;
mod tcp;
#[cfg(test)]
mod tests;
mod udp;
mod upstream;

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use agent_common::Address;
use futures_util::future::BoxFuture;
use socket2::{Domain, Socket, Type};

pub use self::config::{Config, hosts_entries};
pub use self::judge::denied_hop;
pub use self::resolver::Resolver;
use crate::pins::Via;
use crate::policy::{Name, Policy, Refusal};

/// What the resolver needs from the sandbox that it serves.
pub trait Gate: Send + Sync + 'static {
    fn policy(&self) -> Arc<Policy>;

    /// The clock by which pins lapse.
    fn now(&self) -> Duration;

    /// Opens `address` for `name`, from an answer that led there `via` some aliases and whose TTL
    /// runs out at `stale`.
    ///
    /// The inner error is the policy's, and the outer one the kernel's.
    fn pin(
        &self,
        name: &Name,
        via: &Via,
        address: Address,
        stale: Duration,
    ) -> io::Result<Result<(), Refusal>>;

    /// A number that grows whenever a pin comes or goes, or the policy changes.
    fn generation(&self) -> u64;

    /// The name that most recently led to `address`.
    fn name_at(&self, address: Address) -> Option<Name>;

    /// Offers an unlisted name to whoever may allow it. Its lookup waits until the future ends, and
    /// is then judged afresh.
    fn ask(&self, name: &Name) -> Option<BoxFuture<'static, ()>>;

    /// Logs a denial. The client's reply waits for it.
    fn record(&self, denial: Denial<'_>);

    /// A non-blocking socket from which upstream can be reached.
    fn socket(&self, domain: Domain, kind: Type) -> io::Result<Socket>;
}

/// The two ends of a query's path.
#[derive(Clone, Copy, Debug)]
pub struct Client {
    pub peer: SocketAddr,
    pub listener_port: u16,
}

/// A question or an address that was turned down, or in audit mode would have been.
#[derive(Debug)]
pub struct Denial<'a> {
    pub client: Client,
    /// The name asked for, with any odd byte escaped.
    pub host: &'a str,
    /// The address in the answer, if that is what was refused.
    pub address: Option<Address>,
    /// The CNAME target, if that is what was refused.
    pub hop: Option<&'a Name>,
    pub refusal: Refusal,
    /// The client's library made the name up from a search domain.
    pub expansion: bool,
}
