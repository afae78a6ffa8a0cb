//! HTTP connections to origins, and the idle ones that are kept for a sandbox's next client.

use std::io;
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use hyper::client::conn::{http1, http2};
use hyper_util::rt::{TokioExecutor, TokioIo};
use parking_lot::Mutex;
use tokio::task::JoinSet;

use super::BUFFER;
use super::body::Upload;
use super::http::{MAX_HEAD, MAX_HEADERS, MAX_STREAMS};
use super::opening::Stream;
use crate::policy::Name;

/// How much of one download is held: in HTTP/1, half is read while half is written.
const DOWNLOAD_WINDOW: u32 = 1 << 20;
const MOST_IDLE: usize = 64;
/// Shorter than most servers and address translators keep an idle connection.
const POOL_TIME: Duration = Duration::from_secs(30);

/// An HTTP/1 connection, which ends when this is dropped.
pub(super) struct One {
    pub sender: http1::SendRequest<Upload>,
    driver: JoinSet<()>,
    /// The origin was offered HTTP/2.
    pub declined: bool,
}

impl One {
    pub async fn start(stream: Stream, declined: bool) -> io::Result<Self> {
        let (sender, connection) = http1::Builder::new()
            .preserve_header_case(true)
            .allow_spaces_after_header_name_in_responses(true)
            .allow_obsolete_multiline_headers_in_responses(true)
            .max_headers(MAX_HEADERS)
            .max_buf_size(DOWNLOAD_WINDOW as usize / 2)
            .handshake(TokioIo::new(stream))
            .await
            .map_err(io::Error::other)?;
        let mut driver = JoinSet::new();
        driver.spawn(async move {
            // An error also reaches whoever is waiting for the response or reading its body.
            let _ = connection.with_upgrades().await;
        });
        Ok(Self { sender, driver, declined })
    }

    /// Lets an upgraded connection hand its stream over.
    pub fn release(mut self) {
        self.driver.detach_all();
    }
}

pub(super) enum Connection {
    One(One),
    /// It ends when its senders and streams have.
    Many(http2::SendRequest<Upload>),
}

impl Connection {
    fn is_closed(&self) -> bool {
        match self {
            Self::One(one) => one.sender.is_closed(),
            Self::Many(sender) => sender.is_closed(),
        }
    }
}

/// The name that was verified, and where.
pub(super) type Key = (Name, SocketAddr);

/// Verified connections that their clients have left. One serves one client at a time, so that a
/// client that stops reading holds up no other.
#[derive(Default)]
pub(super) struct Pool(Mutex<Vec<(Key, Connection, Instant)>>);

impl Pool {
    pub fn put(&self, key: Key, connection: Connection) {
        let mut idle = self.0.lock();
        if idle.len() >= MOST_IDLE {
            idle.remove(0);
        }
        idle.push((key, connection, Instant::now()));
    }

    pub fn take(&self, key: &Key, suits: impl Fn(&Connection) -> bool) -> Option<Connection> {
        let mut idle = self.0.lock();
        idle.retain(|(_, connection, since)| {
            !connection.is_closed() && since.elapsed() < POOL_TIME
        });
        let found =
            idle.iter().rposition(|(other, connection, _)| other == key && suits(connection))?;
        Some(idle.remove(found).1)
    }
}

pub(super) async fn start_many(stream: Stream) -> hyper::Result<Connection> {
    let (sender, connection) = http2::Builder::new(TokioExecutor::new())
        .initial_stream_window_size(DOWNLOAD_WINDOW)
        // Room for every stream, so that one which is not read holds up no other.
        .initial_connection_window_size(DOWNLOAD_WINDOW * MAX_STREAMS)
        .max_header_list_size(2 * MAX_HEAD as u32)
        .max_send_buf_size(BUFFER)
        .handshake(TokioIo::new(stream))
        .await?;
    tokio::spawn(connection);
    Ok(Connection::Many(sender))
}
