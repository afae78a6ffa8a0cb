//! Sends one client's requests to the origin, on a connection that is new, its own or the pool's.

use std::io;
use std::sync::atomic::{AtomicBool, Ordering};

use hyper::body::{Body, Incoming};
use hyper::client::conn::http2;
use hyper::header::HOST;
use hyper::{Request, Response, Version};
use parking_lot::Mutex;
use rustls::pki_types::ServerName;
use tokio::time::timeout;
use tokio_rustls::TlsConnector;

use super::body::Upload;
use super::leg::Leg;
use super::pool::{Connection, Key, One, start_many};
use super::request;
use super::route::CONNECT_TIME;
use crate::policy::Name;

/// How many idle connections are kept for a client.
const MOST_IDLE: usize = 16;

pub(super) enum Failure {
    Connect(io::Error),
    Send { error: hyper::Error, reused: bool },
}

/// The connections that serve one client.
pub(super) struct Origins {
    pub leg: Leg,
    /// The name to verify, if the client speaks TLS.
    name: Option<Name>,
    idle: Mutex<Vec<One>>,
    /// One that has answered, and is still taking the upload.
    lingering: Mutex<Option<One>>,
    many: tokio::sync::Mutex<Option<http2::SendRequest<Upload>>>,
    declined: AtomicBool,
}

impl Origins {
    pub fn new(leg: Leg, name: Option<Name>) -> Self {
        Self {
            leg,
            name,
            idle: Mutex::default(),
            lingering: Mutex::default(),
            many: None.into(),
            declined: false.into(),
        }
    }

    /// An HTTP/1 connection comes back with the response, to be held until that has been read.
    pub async fn send(
        &self,
        mut request: Request<Upload>,
    ) -> Result<(Response<Incoming>, Option<One>), Failure> {
        let is_two = request.version() == Version::HTTP_2;
        let mut repeatable = request.method().is_idempotent() && request.body().is_end_stream();
        loop {
            // The origin may have just closed a pooled connection, and the client, whose own is
            // new, would not try again. So only what the relay can repeat goes on one.
            let (connection, age) =
                self.connection(is_two, repeatable).await.map_err(Failure::Connect)?;
            let repeats = repeatable && (age == Age::Pooled || (is_two && age == Age::Used));
            let spare = repeats.then(|| request::copy(&request).map(|()| Upload::default()));
            let (sent, one) = match connection {
                Connection::Many(mut sender) => {
                    request.headers_mut().remove(HOST);
                    (sender.try_send_request(request).await, None)
                }
                Connection::One(mut one) => {
                    if request.version() == Version::HTTP_2 {
                        request::downgrade(&mut request);
                    }
                    (one.sender.try_send_request(request).await, Some(one))
                }
            };
            let mut error = match sent {
                Ok(response) => return Ok((response, one)),
                Err(error) => error,
            };
            request = match (error.take_message().filter(|_| age != Age::New), spare) {
                (Some(unsent), _) => unsent,
                (None, Some(spare)) => {
                    repeatable = false;
                    self.forget().await;
                    spare
                }
                (None, None) => {
                    return Err(Failure::Send {
                        error: error.into_error(),
                        reused: age != Age::New,
                    });
                }
            };
        }
    }

    /// Takes back a connection whose response has been read.
    pub fn give_back(&self, one: One, uploading: bool) {
        let mut idle = self.idle.lock();
        if uploading {
            *self.lingering.lock() = Some(one);
        } else if idle.len() < MOST_IDLE {
            idle.push(one);
        }
    }

    /// Gives up on connections as old as one that has failed.
    async fn forget(&self) {
        self.idle.lock().clear();
        *self.many.lock().await = None;
    }

    async fn connection(&self, is_two: bool, pooled: bool) -> io::Result<(Connection, Age)> {
        let from_pool = |suits: fn(&Connection) -> bool| {
            self.leg.route.relay.pool.take(&self.pool_key().filter(|_| pooled)?, suits)
        };
        if is_two && !self.declined.load(Ordering::Relaxed) {
            // Held while connecting, so that a burst of first requests shares the outcome.
            let mut many = self.many.lock().await;
            if let Some(sender) = many.as_ref().filter(|sender| !sender.is_closed()) {
                return Ok((Connection::Many(sender.clone()), Age::Used));
            }
            if !self.declined.load(Ordering::Relaxed) {
                let (connection, age) = match from_pool(
                    |found| !matches!(found, Connection::One(one) if !one.declined),
                ) {
                    Some(connection) => (connection, Age::Pooled),
                    None => (self.connect(true).await?, Age::New),
                };
                match &connection {
                    Connection::Many(sender) => *many = Some(sender.clone()),
                    Connection::One(_) => self.declined.store(true, Ordering::Relaxed),
                }
                return Ok((connection, age));
            }
        }
        loop {
            let idle = self.idle.lock().pop();
            let (mut one, age) = match idle {
                Some(one) => (one, Age::Used),
                None => match from_pool(|found| matches!(found, Connection::One(_))) {
                    Some(Connection::One(one)) => (one, Age::Pooled),
                    _ => return Ok((self.connect(false).await?, Age::New)),
                },
            };
            if one.sender.ready().await.is_ok() {
                return Ok((Connection::One(one), age));
            }
        }
    }

    async fn connect(&self, offer_two: bool) -> io::Result<Connection> {
        let mut stream = self.leg.open().await?;
        if let Some(name) = &self.name {
            let config = self.leg.route.relay.gate.keys().authority()?.client(offer_two)?;
            let name = ServerName::try_from(name.to_string()).map_err(io::Error::other)?;
            let secure =
                timeout(CONNECT_TIME, TlsConnector::from(config).connect(name, stream)).await??;
            if secure.get_ref().1.alpn_protocol() == Some(b"h2") {
                return start_many(Box::new(secure)).await.map_err(io::Error::other);
            }
            stream = Box::new(secure);
        }
        One::start(stream, offer_two || self.declined.load(Ordering::Relaxed))
            .await
            .map(Connection::One)
    }

    /// A tunnel is not shared, since it was opened with one client's credentials.
    fn pool_key(&self) -> Option<Key> {
        Some((
            self.name.clone().filter(|_| !self.leg.is_tunnel())?,
            self.leg.route.flow.destination,
        ))
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Age {
    New,
    Used,
    Pooled,
}

impl Drop for Origins {
    fn drop(&mut self) {
        let Some(key) = self.pool_key() else { return };
        let many = self.many.get_mut().take().map(Connection::Many);
        for connection in self.idle.get_mut().drain(..).map(Connection::One).chain(many) {
            self.leg.route.relay.pool.put(key.clone(), connection);
        }
    }
}
