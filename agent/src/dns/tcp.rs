//! Serving streams. Queries may be pipelined, and each is answered as soon as it can be.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use socket2::SockRef;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::Semaphore;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep_until, timeout};

use super::request::{MAX_QUERY, Transport};
use super::{Client, Resolver};

/// For each sandbox. Further connections wait in the listener's queue.
pub(super) const MAX_CONNECTIONS: usize = 128;
/// Queries on one connection that may be waiting for upstream before it is no longer read.
const MAX_PIPELINED: usize = 64;
/// How long a client may take to send a whole query, or to take a reply.
const IDLE: Duration = Duration::from_secs(10);

pub(super) async fn serve(
    resolver: Arc<Resolver>,
    listener: std::net::TcpListener,
    places: Arc<Semaphore>,
) -> io::Result<()> {
    let listener = TcpListener::from_std(listener)?;
    let listener_port = listener.local_addr()?.port();
    let mut connections = JoinSet::new();
    let mut is_closed = resolver.is_closed.subscribe();
    loop {
        let (stream, peer) = tokio::select! {
            _ = is_closed.changed() => break,
            accepted = crate::accept::next(|| listener.accept()) => accepted,
        };
        let place = places.clone().acquire_owned().await.map_err(io::Error::other)?;
        while connections.try_join_next().is_some() {}
        let resolver = resolver.clone();
        connections.spawn(async move {
            if let Err(error) = converse(&resolver, stream, Client { peer, listener_port }).await {
                tracing::debug!(%peer, %error, "a DNS connection ended early");
            }
            drop(place);
        });
    }
    connections.join_all().await;
    Ok(())
}

async fn converse(resolver: &Resolver, mut stream: TcpStream, client: Client) -> io::Result<()> {
    // The stream inherits the listener's filter, if there is one, and has no more use for it.
    let _ = SockRef::from(&stream).detach_filter();
    stream.set_nodelay(true)?;
    let mut inbox = Vec::with_capacity(2 + MAX_QUERY);
    let mut lookups = FuturesUnordered::new();
    let mut open = true;
    let mut deadline = Instant::now() + IDLE;
    loop {
        while lookups.len() < MAX_PIPELINED
            && let Some((length, rest)) = inbox.split_first_chunk()
        {
            let length = usize::from(u16::from_be_bytes(*length));
            if length > MAX_QUERY {
                return Err(io::Error::other("the query is too long"));
            }
            let Some(packet) = rest.get(..length) else {
                break;
            };
            let mut reply = Vec::new();
            match resolver.begin(packet, Transport::Tcp, client, resolver.now(), &mut reply) {
                Some(waiting) => lookups.push(resolver.finish(waiting)),
                None if reply.is_empty() => return Err(io::Error::other("that is no query")),
                None => send(&mut stream, &reply).await?,
            }
            inbox.drain(..2 + length);
            // Other sandboxes get their turn, however many queries are queued here.
            tokio::task::yield_now().await;
            deadline = Instant::now() + IDLE;
        }
        if !open && lookups.is_empty() {
            return Ok(());
        }
        tokio::select! {
            read = stream.read_buf(&mut inbox), if open && lookups.len() < MAX_PIPELINED => open = read? > 0,
            Some(reply) = lookups.next() => {
                send(&mut stream, &reply).await?;
                deadline = Instant::now() + IDLE;
            }
            () = sleep_until(deadline), if lookups.is_empty() => return Ok(()),
        }
    }
}

async fn send(stream: &mut TcpStream, reply: &[u8]) -> io::Result<()> {
    let framed = [&(reply.len() as u16).to_be_bytes(), reply].concat();
    timeout(IDLE, stream.write_all(&framed)).await?
}
