//! One pod's latest denials, which it reads on its own loopback and so needs no mount for.

use std::collections::VecDeque;
use std::net::{Ipv4Addr, SocketAddr, SocketAddrV4};
use std::sync::{Arc, Weak};
use std::time::Duration;

use anyhow::Result;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{Response, StatusCode};
use hyper_util::rt::TokioIo;
use parking_lot::Mutex;
use tokio::net::TcpListener;
use tokio::sync::Semaphore;
use tokio::task::block_in_place;

use super::reports::Herald;
use crate::engine::{Engine, Sandbox};
use crate::events::{Event, Summary, Tail};
use crate::relay::BUNDLE;

const ADDRESS: SocketAddr = SocketAddr::V4(SocketAddrV4::new(Ipv4Addr::LOCALHOST, 15380));
const KEPT: usize = 256;
/// A pod is served one request at a time, so these bound what it can take from the others.
const PATIENCE: Duration = Duration::from_secs(2);
const GAP: Duration = Duration::from_millis(20);
/// For all pods together, so that threads are left for the resolvers.
static TURNS: Semaphore = Semaphore::const_new(2);

pub struct Journal {
    engine: Weak<Engine>,
    sandbox: Weak<Sandbox>,
    inner: Mutex<Inner>,
}

struct Inner {
    tail: Option<Tail>,
    latest: VecDeque<Event>,
    herald: Herald,
}

impl Journal {
    pub fn new(engine: &Arc<Engine>, sandbox: &Arc<Sandbox>) -> Arc<Self> {
        let tail = Tail::open(&sandbox.footprint.events()).ok();
        let inner =
            Inner { tail, latest: VecDeque::new(), herald: Herald::new(jiff::Timestamp::now()) }
                .into();
        Arc::new(Self { engine: Arc::downgrade(engine), sandbox: Arc::downgrade(sandbox), inner })
    }

    /// The denials that are due to become Kubernetes Events.
    pub fn news(&self) -> Vec<Event> {
        let mut inner = self.inner.lock();
        inner.catch_up();
        inner.herald.take()
    }

    pub fn serve(self: Arc<Self>, sandbox: &Sandbox) -> Result<()> {
        let listener = TcpListener::from_std(sandbox.listen(ADDRESS)?)?;
        sandbox.spawn(async move {
            loop {
                let (stream, _) = crate::accept::next(|| listener.accept()).await;
                let journal = &*self;
                let service = service_fn(|request: hyper::Request<_>| async move {
                    let _turn = TURNS.acquire().await;
                    let (status, body) = block_in_place(|| journal.answer(request.uri().path()));
                    let mut response = Response::new(body);
                    *response.status_mut() = status;
                    Ok::<_, !>(response)
                });
                let mut http = http1::Builder::new();
                let connection = http
                    .keep_alive(false)
                    .half_close(true)
                    .serve_connection(TokioIo::new(stream), service);
                tokio::time::timeout(PATIENCE, connection).await.ok();
                tokio::time::sleep(GAP).await;
            }
        });
        Ok(())
    }

    fn answer(&self, path: &str) -> (StatusCode, String) {
        let missing = |why: &str| (StatusCode::NOT_FOUND, format!("{why}\n"));
        let (Some(engine), Some(sandbox)) = (self.engine.upgrade(), self.sandbox.upgrade()) else {
            return missing("This pod is no longer guarded.");
        };
        let denials = || {
            engine.sync(&sandbox);
            let mut inner = self.inner.lock();
            inner.catch_up();
            inner.latest.clone()
        };
        let body = match path {
            "/denials" => {
                let mut summary = Summary::default();
                for event in &denials() {
                    summary.add(event);
                }
                summary.denials().iter().map(|denial| format!("{denial:#}\n")).collect()
            }
            "/denials.jsonl" => denials()
                .iter()
                .map(|event| String::from_utf8_lossy_owned(event.to_line()))
                .collect(),
            "/ca-bundle.pem" => {
                match std::fs::read_to_string(sandbox.footprint.directory.join(BUNDLE)) {
                    Ok(bundle) => bundle,
                    Err(_) => {
                        return missing(
                            "This pod's policy decrypts nothing, so it needs no bundle.",
                        );
                    }
                }
            }
            _ => return missing("There are /denials, /denials.jsonl and /ca-bundle.pem."),
        };
        (StatusCode::OK, body)
    }
}

impl Inner {
    fn catch_up(&mut self) {
        while let Some(event) = self.tail.as_mut().and_then(|tail| tail.read().ok()?) {
            if event.is_denial() && !event.quiet {
                // A pod has nobody to send a request to.
                let event = Event { fix: event.fix_outside(), ..event };
                self.herald.hear(&event, jiff::Timestamp::now());
                if self.latest.len() == KEPT {
                    self.latest.pop_front();
                }
                self.latest.push_back(event);
            }
        }
    }
}
