//! Prometheus metrics, on a Unix socket for root, and on a TCP address if one is configured.

use std::fmt::Write;
use std::net::SocketAddr;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use hyper::header::CONTENT_TYPE;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpListener;
use tokio::sync::Semaphore;
use tokio::task::JoinSet;

use crate::control::{self, Server};
use crate::engine::{RUNTIME, Status};

pub const SOCKET: &str = "metrics.sock";
/// Scrapes at one time, and how long each may take.
const SCRAPES: usize = 4;
const PATIENCE: Duration = Duration::from_secs(5);

/// Anyone may have taken the TCP port, and that must not keep the daemon from guarding.
pub fn serve(
    address: Option<SocketAddr>,
    server: &Arc<Server>,
    tasks: &mut JoinSet<()>,
) -> Result<()> {
    let unix = control::listen(&Path::new(RUNTIME).join(SOCKET), 0, 0o600)?;
    let served = server.clone();
    tasks.spawn(async move { accept(served, || unix.accept()).await });
    if let Some(address) = address {
        let server = server.clone();
        tasks.spawn(async move {
            let tcp = loop {
                match TcpListener::bind(address).await {
                    Ok(tcp) => break tcp,
                    Err(error) => tracing::error!("cannot serve metrics on {address} yet: {error}"),
                }
                tokio::time::sleep(PATIENCE).await;
            };
            accept(server, || tcp.accept()).await;
        });
    }
    Ok(())
}

async fn accept<S, A, F>(server: Arc<Server>, next: impl Fn() -> F)
where
    F: Future<Output = std::io::Result<(S, A)>>,
    S: AsyncRead + AsyncWrite + Unpin + Send + 'static,
{
    let room = Arc::new(Semaphore::new(SCRAPES));
    while let Ok(turn) = room.clone().acquire_owned().await {
        let (stream, _) = crate::accept::next(&next).await;
        tokio::spawn(answer(stream, server.clone(), turn));
    }
}

async fn answer(
    stream: impl AsyncRead + AsyncWrite + Unpin,
    server: Arc<Server>,
    _turn: impl Send,
) {
    let service = service_fn(|_| async {
        let text = render(&tokio::task::block_in_place(|| server.statuses(0)));
        let mut response = hyper::Response::new(text);
        response.headers_mut().insert(
            CONTENT_TYPE,
            hyper::http::HeaderValue::from_static("text/plain; version=0.0.4"),
        );
        Ok::<_, !>(response)
    });
    let connection =
        http1::Builder::new().keep_alive(false).serve_connection(TokioIo::new(stream), service);
    tokio::time::timeout(PATIENCE, connection).await.ok();
}

/// Names and reasons hold nothing that a label would have to escape.
fn render(statuses: &[Status]) -> String {
    let mut text = format!(
        "# HELP egresswall_sandboxes Sandboxes and attachments.\n# TYPE egresswall_sandboxes gauge\n\
         egresswall_sandboxes {}\n",
        statuses.len()
    );
    let mut family = |name: &str, help: &str, samples: &dyn Fn(&Status) -> Vec<(String, u64)>| {
        let kind = if name.ends_with("_total") { "counter" } else { "gauge" };
        write!(text, "# HELP egresswall_{name} {help}\n# TYPE egresswall_{name} {kind}\n").ok();
        for status @ Status { name: sandbox, owner, .. } in statuses {
            for (labels, value) in samples(status) {
                writeln!(
                    text,
                    "egresswall_{name}{{sandbox=\"{sandbox}\",owner=\"{owner}\"{labels}}} {value}"
                )
                .ok();
            }
        }
    };
    let one = |value| vec![(String::new(), value)];
    family("healthy", "1 if it is guarded, or not running.", &|status| {
        one(status.state.is_healthy().into())
    });
    family("rules", "Network rules in its policy.", &|status| one(status.rules as u64));
    family("pins", "Pairs of name and address that are open.", &|status| one(status.pins as u64));
    family("destinations_total", "Destinations that it has used.", &|status| {
        one(status.counters.allowed)
    });
    family("lost_events_total", "Events that were only counted.", &|status| {
        one(status.counters.lost)
    });
    family("denials_total", "Denials.", &|status| {
        status
            .counters
            .denied
            .iter()
            .map(|(reason, count)| (format!(",reason=\"{reason}\""), *count))
            .collect()
    });
    text
}
