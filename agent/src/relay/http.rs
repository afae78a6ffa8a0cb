//! Serves a client's HTTP connection.

use std::io;
use std::pin::pin;
use std::sync::Arc;

use hyper::server::conn::{http1, http2};
use hyper::service::service_fn;
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use tokio::time::sleep;

use super::BUFFER;
use super::exchange::{Conversation, Face, Upgrade};
use super::leg::Leg;
use super::opening::{self, Stream};

pub(super) const MAX_HEAD: usize = 64 << 10;
pub(super) const MAX_HEADERS: usize = 256;
pub(super) const MAX_STREAMS: u32 = 100;
/// How much of its uploads an HTTP/2 client may send ahead, for each stream and in all.
const UPLOAD_WINDOWS: (u32, u32) = (128 << 10, 512 << 10);

/// Serves HTTP/1. Returns whether the client sent anything.
pub(super) async fn serve_one(leg: Leg, face: Face, client: Stream) -> io::Result<bool> {
    let route = leg.route.clone();
    let is_plain = !matches!(face, Face::Decrypted(_));
    let conversation = Arc::new(Conversation::new(leg, face));
    let connection = http1::Builder::new()
        .half_close(is_plain)
        .preserve_header_case(true)
        .title_case_headers(true)
        .auto_date_header(false)
        .max_headers(MAX_HEADERS)
        .max_header_size(MAX_HEAD)
        .max_buf_size(BUFFER)
        .timer(TokioTimer::new())
        .header_read_timeout(route.relay.limits.patience)
        .serve_connection(
            TokioIo::new(client),
            service_fn(|request| conversation.clone().answer(request)),
        )
        .with_upgrades();
    let served = tokio::select! {
        biased;
        served = connection => served,
        // hyper does not look at a half-closed socket while it waits for the origin, so a client
        // that has given up would hold its place for as long as the origin is silent.
        gone = route.reset(), if is_plain => return gone.map(|()| true),
    };

    if let (Ok(()), Some(upgrade)) = (&served, conversation.take_upgrade()) {
        drop(conversation);
        let Upgrade { sides: (client, origin), tunnel, claim: _claim } = upgrade;
        let (client, origin) = tokio::try_join!(client, origin).map_err(io::Error::other)?;
        let (client, origin) = (Box::new(TokioIo::new(client)), Box::new(TokioIo::new(origin)));
        let carried = match tunnel {
            Some(tunnel) => {
                let leg = Leg::tunnel(route, tunnel);
                leg.keep(origin);
                carry_tunnel(leg, client).await
            }
            None => opening::pass(client, origin).await,
        };
        // Many WebSocket peers hang up with no TLS farewell, which calls for no reset.
        return if is_plain { carried.map(|()| true) } else { Ok(true) };
    }
    let unreadable = served.as_ref().err().filter(|error| error.is_parse());
    if let Some(error) = unreadable {
        let attempt = conversation.bare_attempt();
        route.relay.gate.object(
            &route.flow,
            &attempt,
            &format!("it cannot be read as HTTP/1 ({error})"),
        );
    }
    let spoke = conversation.requests() > 0 || unreadable.is_some();
    drop(conversation);
    if let Err(error) = served {
        tracing::debug!(%error, "a relayed conversation ended early");
    }
    if spoke {
        let _ = route.linger().await;
    }
    Ok(spoke)
}

/// Boxed, since a tunnel holds a connection like any other.
fn carry_tunnel(
    leg: Leg,
    client: Stream,
) -> std::pin::Pin<Box<dyn Future<Output = io::Result<()>> + Send>> {
    Box::pin(opening::carry(leg, client))
}

/// Serves HTTP/2. Returns whether the client sent a request.
pub(super) async fn serve_many(leg: Leg, face: Face, client: Stream) -> io::Result<bool> {
    let route = leg.route.clone();
    let conversation = Arc::new(Conversation::new(leg, face));
    let mut connection = pin!(
        http2::Builder::new(TokioExecutor::new())
            .auto_date_header(false)
            .max_concurrent_streams(MAX_STREAMS)
            .max_header_list_size(MAX_HEAD as u32)
            .initial_stream_window_size(UPLOAD_WINDOWS.0)
            .initial_connection_window_size(UPLOAD_WINDOWS.1)
            .max_send_buf_size(BUFFER)
            .serve_connection(
                TokioIo::new(client),
                service_fn(|request| conversation.clone().answer(request))
            )
    );
    // A client that is idle for one round is asked to leave, and after another it is dropped.
    let (mut requests, mut asked) = (0, false);
    loop {
        tokio::select! {
            biased;
            served = &mut connection => {
                if let Err(error) = served {
                    tracing::debug!(%error, "a relayed conversation ended early");
                }
                break;
            }
            () = sleep(route.relay.limits.patience / 3) => {}
        }
        let is_idle = std::mem::replace(&mut requests, conversation.requests()) == requests
            && route.requests() == 0;
        if is_idle && std::mem::replace(&mut asked, true) {
            break;
        }
        if asked || *route.relay.is_retired.borrow() {
            connection.as_mut().graceful_shutdown();
        }
    }
    Ok(conversation.requests() > 0)
}
