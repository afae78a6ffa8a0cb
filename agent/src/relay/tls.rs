//! Ends a client's TLS with the sandbox's own certificate, and notices a client that will not have it.

use std::io;
use std::time::{Duration, Instant};

use foldhash::HashMap;
use parking_lot::Mutex;
use tokio::time::timeout;
use tokio_rustls::TlsAcceptor;

use super::exchange::Face;
use super::leg::Leg;
use super::opening::Stream;
use super::{Attempt, Trouble, http};
use crate::policy::Name;

/// A client that checks the key after the handshake hangs up within this time.
const SECOND_THOUGHTS: Duration = Duration::from_secs(2);
/// Past this, those with no connection open are forgotten. Most have long exited.
const MOST_CLIENTS: usize = 128;

pub(super) async fn decrypt(leg: Leg, hello: &Attempt, client: Stream) -> io::Result<()> {
    let route = leg.route.clone();
    let (relay, flow) = (&route.relay, &route.flow);
    let name = Name::from_ascii(&hello.host).ok_or(io::ErrorKind::InvalidInput)?;
    let config = relay.gate.keys().authority()?.server(&name)?;
    let mut visit = relay.clients.visit(flow.pid, name.clone());
    let (served, gave_up) = match timeout(
        relay.limits.patience,
        TlsAcceptor::from(config).accept(client),
    )
    .await?
    {
        Ok(client) => {
            let (start, face) = (Instant::now(), Face::Decrypted(name));
            let served = match client.get_ref().1.alpn_protocol() {
                Some(b"h2") => http::serve_many(leg, face, Box::new(client)).await,
                _ => http::serve_one(leg, face, Box::new(client)).await,
            };
            visit.spoke = served.as_ref().is_ok_and(|spoke| *spoke);
            (served.map(drop), !visit.spoke && start.elapsed() < SECOND_THOUGHTS)
        }
        Err(error) => match error.get_ref().and_then(|inner| inner.downcast_ref()) {
            Some(
                cause @ (rustls::Error::NoApplicationProtocol | rustls::Error::PeerIncompatible(_)),
            ) => {
                let objection = format!(
                    "only HTTP over TLS 1.2 or 1.3 can be checked against the name's rules ({cause})"
                );
                relay.gate.object(flow, hello, &objection);
                (Ok(()), false)
            }
            _ => (Err(error), true),
        },
    };
    if visit.end() && gave_up {
        relay.gate.report(flow, hello, Trouble::Distrusted);
    }
    served
}

/// What each process has done with each name. Browsers open spare connections and drop them
/// unused, which says nothing about their trust.
#[derive(Default)]
pub(super) struct Clients(Mutex<HashMap<(u32, Name), Record>>);

#[derive(Default)]
struct Record {
    open: usize,
    spoke: bool,
}

struct Visit<'a> {
    clients: &'a Clients,
    key: Option<(u32, Name)>,
    spoke: bool,
}

impl Clients {
    fn visit(&self, pid: u32, name: Name) -> Visit<'_> {
        let mut records = self.0.lock();
        if records.len() >= MOST_CLIENTS {
            records.retain(|_, record| record.open > 0);
        }
        records.entry((pid, name.clone())).or_default().open += 1;
        Visit { clients: self, key: Some((pid, name)), spoke: false }
    }
}

impl Visit<'_> {
    /// Returns whether the process is left with no connection to the name, and never used one.
    fn end(&mut self) -> bool {
        let mut records = self.clients.0.lock();
        let Some(record) = self.key.take().and_then(|key| records.get_mut(&key)) else {
            return false;
        };
        record.open -= 1;
        record.spoke |= self.spoke;
        record.open == 0 && !record.spoke
    }
}

impl Drop for Visit<'_> {
    fn drop(&mut self) {
        self.end();
    }
}
