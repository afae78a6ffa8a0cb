//! One connection from the sandbox, and what it has been allowed to do.

use std::future::pending;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::Mutex;
use socket2::{Domain, SockRef, TcpKeepalive, Type};
use tokio::io::{AsyncWriteExt, Interest};
use tokio::net::{TcpSocket, TcpStream};
use tokio::sync::{OwnedSemaphorePermit, watch};
use tokio::time::timeout;

use super::leg::Leg;
use super::{Attempt, Flow, Relay, Speech, Verdict, opening};

/// Probes find a peer that has gone without a word, so a quiet stream needs no time limit.
const KEEPALIVE: TcpKeepalive = TcpKeepalive::new().with_time(Duration::from_secs(30));
pub(super) const CONNECT_TIME: Duration = Duration::from_secs(30);
/// How long a refused upload is read and thrown away, so that its sender gets the reason.
pub(super) const LINGER: Duration = Duration::from_secs(2);

pub(super) struct Route {
    pub relay: Arc<Relay>,
    pub flow: Flow,
    /// The client's socket again, for what cannot be done through the layers above it.
    socket: OwnedFd,
    claims: Mutex<Vec<Weak<Claim>>>,
}

/// An attempt that is under way. While it is held, a new policy has to allow it too.
pub(super) struct Claim {
    pub attempt: Attempt,
    pub stalled: AtomicBool,
    decrypted: bool,
    _place: Option<OwnedSemaphorePermit>,
}

impl Route {
    pub async fn carry(
        relay: Arc<Relay>,
        flow: Flow,
        client: TcpStream,
        changes: watch::Receiver<()>,
    ) -> io::Result<()> {
        tune(&client)?;
        let socket = client.as_fd().try_clone_to_owned()?;
        let route = Arc::new(Self { relay, flow, socket, claims: Mutex::default() });
        let carried = tokio::select! {
            biased;
            carried = opening::carry(Leg::direct(route.clone()), Box::new(client)) => carried,
            () = route.revoked(changes) => Err(io::Error::other("the new policy does not allow it")),
        };
        if carried.is_err() {
            // A reset, as the kernel's own check gives, and never what could pass for a clean end.
            SockRef::from(&route.socket).set_linger(Some(Duration::ZERO))?;
        }
        carried
    }

    pub fn claim(
        &self,
        mut attempt: Attempt,
        verdict: &Verdict,
        place: Option<OwnedSemaphorePermit>,
    ) -> Arc<Claim> {
        attempt.earned = matches!(verdict, Verdict::Allowed | Verdict::Decrypt);
        let decrypted = *verdict == Verdict::Decrypt;
        let claim = Arc::new(Claim { attempt, stalled: false.into(), decrypted, _place: place });
        let mut claims = self.claims.lock();
        claims.retain(|claim| claim.strong_count() > 0);
        claims.push(Arc::downgrade(&claim));
        claim
    }

    /// How many requests are in flight.
    pub fn requests(&self) -> usize {
        let is_request =
            |claim: &Arc<Claim>| matches!(claim.attempt.speech, Speech::Http | Speech::Https);
        self.claims.lock().iter().filter_map(Weak::upgrade).filter(is_request).count()
    }

    /// Returns once a new policy refuses something that is under way.
    async fn revoked(&self, mut changes: watch::Receiver<()>) {
        while changes.changed().await.is_ok() {
            let claims: Vec<_> = self.claims.lock().iter().filter_map(Weak::upgrade).collect();
            let stands =
                |claim: &Arc<Claim>| match self.relay.gate.judge(&self.flow, &claim.attempt) {
                    Verdict::Allowed | Verdict::Unchecked | Verdict::Excused => true,
                    Verdict::Decrypt => claim.decrypted,
                    Verdict::Refused(_) => false,
                };
            if !claims.iter().all(stands) {
                return;
            }
        }
        pending().await
    }

    /// The origin is always the address that the client connected to, never one that it names.
    pub async fn connect(&self) -> io::Result<TcpStream> {
        let destination = self.flow.destination;
        let socket = self.relay.gate.socket(Domain::for_address(destination), Type::STREAM)?;
        let origin =
            timeout(CONNECT_TIME, TcpSocket::from_std_stream(socket.into()).connect(destination))
                .await??;
        tune(&origin)?;
        Ok(origin)
    }

    fn stream(&self) -> io::Result<TcpStream> {
        TcpStream::from_std(self.socket.try_clone()?.into())
    }

    /// Returns once the client has reset the connection.
    pub async fn reset(&self) -> io::Result<()> {
        self.stream()?.ready(Interest::ERROR).await.map(drop)
    }

    /// Closing with input unread sends a reset, which can overtake the last response.
    pub async fn linger(&self) -> io::Result<()> {
        let mut client = self.stream()?;
        client.shutdown().await?;
        timeout(LINGER, tokio::io::copy(&mut client, &mut tokio::io::sink())).await?.map(drop)
    }
}

fn tune(stream: &TcpStream) -> io::Result<()> {
    stream.set_nodelay(true)?;
    SockRef::from(stream).set_out_of_band_inline(true)?;
    SockRef::from(stream).set_tcp_keepalive(&KEEPALIVE)
}
