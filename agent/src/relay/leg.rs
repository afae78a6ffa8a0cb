//! The way to a flow's origin: straight there, or through a proxy's tunnel.

use std::io;
use std::sync::Arc;

use hyper::Request;
use hyper_util::rt::TokioIo;
use parking_lot::Mutex;
use tokio::time::timeout;

use super::body::Upload;
use super::opening::Stream;
use super::pool::One;
use super::route::{CONNECT_TIME, Route};
use super::{Attempt, Speech, request};

pub(super) struct Leg {
    pub route: Arc<Route>,
    tunnel: Option<Tunnel>,
    opened: Mutex<Option<Stream>>,
}

pub(super) struct Tunnel {
    pub target: (Box<[u8]>, u16),
    /// The client's `CONNECT`, with its credentials, to open another like it.
    pub request: Request<()>,
}

impl Leg {
    pub fn direct(route: Arc<Route>) -> Self {
        Self { route, tunnel: None, opened: Mutex::default() }
    }

    pub fn tunnel(route: Arc<Route>, tunnel: Tunnel) -> Self {
        Self { tunnel: Some(tunnel), ..Self::direct(route) }
    }

    pub fn is_tunnel(&self) -> bool {
        self.tunnel.is_some()
    }

    pub fn port(&self) -> u16 {
        self.tunnel.as_ref().map_or(self.route.flow.destination.port(), |tunnel| tunnel.target.1)
    }

    pub fn attempt(&self, speech: Speech, host: &[u8]) -> Attempt {
        let behind = self.tunnel.as_ref().map(|tunnel| tunnel.target.clone());
        Attempt { speech, host: host.into(), behind, earned: false, request: None }
    }

    /// Leaves a stream on which nothing has been sent for the next `open`.
    pub fn keep(&self, origin: Stream) {
        *self.opened.lock() = Some(origin);
    }

    pub async fn open(&self) -> io::Result<Stream> {
        if let Some(origin) = self.opened.lock().take() {
            return Ok(origin);
        }
        let stream = Box::new(self.route.connect().await?);
        let Some(tunnel) = &self.tunnel else { return Ok(stream) };
        let mut proxy = One::start(stream, false).await?;
        let response =
            proxy.sender.send_request(request::copy(&tunnel.request).map(|()| Upload::default()));
        let response = timeout(CONNECT_TIME, response).await?.map_err(io::Error::other)?;
        if !response.status().is_success() {
            return Err(io::Error::other(format!("the proxy answered {}", response.status())));
        }
        Ok(Box::new(TokioIo::new(hyper::upgrade::on(response).await.map_err(io::Error::other)?)))
    }
}
