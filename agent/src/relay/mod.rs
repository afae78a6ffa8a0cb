//! Carries the flows that the kernel cannot judge alone: plain HTTP, where every request names its
//! own host; TLS to a name that has HTTP rules, and to its neighbours; and all that goes to a proxy.
//!
//! ```text
//! accept ─► opening ─┬─ TLS ──► tls ─┬─ passed through
//!              ▲     │               └─ decrypted ─► http ─► exchange ─► origin
//!              │     ├─ HTTP ───────────────────────► │
//!              │     └─ other: passed through         │
//!              └──────────── a proxy's tunnel ────────┘
//! ```

mod authority;
mod body;
mod bundle;
mod exchange;
#[cfg(any(test, feature = "fuzz"))]
pub(crate) mod fuzz;
mod gate;
mod http;
mod leg;
mod opening;
mod origin;
mod pace;
mod pool;
mod request;
mod route;
mod splice;
#[cfg(test)]
mod tests;
mod tls;

use std::io;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::Duration;

use socket2::SockRef;
use tokio::net::TcpListener;
use tokio::sync::{Semaphore, watch};
use tokio::task::JoinSet;

pub use self::authority::Keys;
pub use self::bundle::{BUNDLE, CallerTrust};
pub use self::gate::{Attempt, Flow, Gate, Head, Speech, Trouble, Verdict};
pub use self::pace::before_sleep;
use self::route::Route;

/// How much is held of each direction of a connection.
const BUFFER: usize = 128 << 10;
const BUSY: &str = "HTTP/1.1 503 Service Unavailable\r\nConnection: close\r\n\r\n";

/// For each sandbox.
#[derive(Clone, Copy)]
struct Limits {
    connections: usize,
    /// Requests in flight. Each has buffers of its own, and HTTP/2 has many on a connection.
    requests: usize,
    /// How long a client may take over a hello or a request's head, pause in an upload of a
    /// declared length, and stay idle between requests.
    patience: Duration,
}

const LIMITS: Limits =
    Limits { connections: 1024, requests: 512, patience: Duration::from_secs(60) };

/// What is left of the limits on connections and requests. A clone draws on the same, so that a
/// sandbox gains none by starting others inside it.
#[derive(Clone)]
pub struct Places {
    connections: Arc<Semaphore>,
    requests: Arc<Semaphore>,
}

impl Places {
    fn new(limits: Limits) -> Self {
        Self {
            connections: Semaphore::new(limits.connections).into(),
            requests: Semaphore::new(limits.requests).into(),
        }
    }
}

impl Default for Places {
    fn default() -> Self {
        Self::new(LIMITS)
    }
}

/// What one sandbox's connections share.
struct Relay {
    gate: Arc<dyn Gate>,
    limits: Limits,
    places: Places,
    pool: pool::Pool,
    clients: tls::Clients,
    is_retired: watch::Receiver<bool>,
}

/// Relays what reaches the non-blocking `listeners`, until `tasks` is dropped.
///
/// Once `is_retired`, it accepts no more and asks HTTP clients to connect anew. The tasks then end
/// with their last connection.
pub fn serve(
    gate: Arc<dyn Gate>,
    places: Places,
    listeners: Vec<std::net::TcpListener>,
    is_retired: watch::Receiver<bool>,
    tasks: &mut JoinSet<()>,
) {
    serve_within(LIMITS, gate, places, listeners, is_retired, tasks);
}

fn serve_within(
    limits: Limits,
    gate: Arc<dyn Gate>,
    places: Places,
    listeners: Vec<std::net::TcpListener>,
    is_retired: watch::Receiver<bool>,
    tasks: &mut JoinSet<()>,
) {
    let relay = Arc::new(Relay {
        gate,
        limits,
        places,
        pool: pool::Pool::default(),
        clients: tls::Clients::default(),
        is_retired,
    });
    for listener in listeners {
        let served = accept(relay.clone(), listener);
        tasks.spawn(async move {
            if let Err(error) = served.await {
                tracing::error!(%error, "a relay listener failed; its sandbox's relayed connections will be refused");
            }
        });
    }
}

async fn accept(relay: Arc<Relay>, listener: std::net::TcpListener) -> io::Result<()> {
    let listener = TcpListener::from_std(listener)?;
    let listener_port = listener.local_addr()?.port();
    let mut connections = JoinSet::new();
    let mut is_retired = relay.is_retired.clone();
    loop {
        let (client, peer) = tokio::select! {
            biased;
            Ok(_) = is_retired.wait_for(|is_retired| *is_retired) => break,
            accepted = crate::accept::next(|| listener.accept()) => accepted,
        };
        while connections.try_join_next().is_some() {}
        let changes = relay.gate.changes();
        let Some(flow) = relay.gate.flow(peer, listener_port) else {
            continue;
        };
        relay.gate.welcome(client.as_fd());
        let Ok(place) = relay.places.connections.clone().try_acquire_owned() else {
            let attempt = Attempt {
                speech: Speech::Other,
                host: Box::default(),
                behind: None,
                earned: false,
                request: None,
            };
            let text = relay.gate.report(
                &flow,
                &attempt,
                Trouble::TooMany(relay.limits.connections, "connections"),
            );
            let _ = SockRef::from(&client).send((BUSY.to_owned() + &text).as_bytes());
            continue;
        };
        let carried = Route::carry(relay.clone(), flow, client, changes);
        connections.spawn(async move {
            if let Err(error) = carried.await {
                tracing::debug!(%peer, %error, "a relayed connection ended early");
            }
            drop(place);
        });
    }
    drop(listener);
    connections.join_all().await;
    Ok(())
}
