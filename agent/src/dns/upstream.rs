//! Asking the configured servers. Each try has a socket of its own, so a random port, and a random id.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use hickory_proto::op::{Edns, Message, MessageType, OpCode, Query, ResponseCode};
use socket2::{Domain, Type};
use tokio::io::{AsyncReadExt, AsyncWriteExt, Interest};
use tokio::net::{TcpSocket, UdpSocket};
use tokio::sync::Semaphore;
use tokio::time::timeout;

use super::request::EDNS_SIZE;
use super::{Config, Gate};

/// Lookups that may be on the wire at once. The rest wait their turn.
const CONCURRENT: usize = 128;
/// How long a try has to itself before the next starts beside it.
const STAGGER: Duration = Duration::from_secs(1);
const ROUNDS: usize = 3;
/// Some servers send more than they were asked for.
const RECEIVE_SIZE: usize = 4096;

pub(super) struct Upstream {
    gate: Arc<dyn Gate>,
    servers: Vec<SocketAddr>,
    patience: Duration,
    tcp_only: bool,
    turns: Semaphore,
}

impl Upstream {
    pub(super) fn new(gate: Arc<dyn Gate>, config: &Config) -> Self {
        Self {
            gate,
            servers: config.servers.clone(),
            patience: config.patience,
            tcp_only: config.tcp_only,
            turns: Semaphore::new(CONCURRENT),
        }
    }

    /// The first reply that is NOERROR or NXDOMAIN, if any server gives one in time.
    pub(super) async fn ask(&self, query: &Query) -> Option<Message> {
        let mut shrug = None;
        let reply = timeout(self.patience, self.ask_in_order(query, &mut shrug)).await;
        reply.ok().flatten().or(shrug)
    }

    /// Always starts from the first server, which on a VPN knows names that the others do not.
    async fn ask_in_order(&self, query: &Query, shrug: &mut Option<Message>) -> Option<Message> {
        let _turn = self.turns.acquire().await.ok()?;
        let mut order = self.servers.iter().cycle().take(self.servers.len() * ROUNDS);
        // Silence may be a lost packet, but a server that has said no would only say it again.
        let mut failed = Vec::new();
        let mut tries = FuturesUnordered::new();
        loop {
            if let Some(&server) = order.find(|server| !failed.contains(*server)) {
                tries.push(async move { (server, self.ask_server(server, query).await) });
            }
            match timeout(STAGGER, tries.next()).await {
                Ok(Some((server, Ok(reply)))) if is_shrug(&reply) => {
                    failed.push(server);
                    *shrug = Some(reply);
                }
                Ok(Some((_, Ok(reply)))) => return Some(reply),
                Ok(Some((server, Err(error)))) => {
                    tracing::debug!(%server, %query, %error, "an upstream lookup failed");
                    failed.push(server);
                }
                Ok(None) => return None,
                Err(_) => {}
            }
        }
    }

    async fn ask_server(&self, server: SocketAddr, query: &Query) -> io::Result<Message> {
        let mut reply = self.exchange(server, query, true).await?;
        if matches!(reply.metadata.response_code, ResponseCode::FormErr | ResponseCode::NotImp) {
            reply = self.exchange(server, query, false).await?;
        }
        match reply.metadata.response_code {
            ResponseCode::NoError | ResponseCode::NXDomain => Ok(reply),
            code => Err(io::Error::other(code.to_str())),
        }
    }

    async fn exchange(&self, server: SocketAddr, query: &Query, edns: bool) -> io::Result<Message> {
        let mut request = Message::query();
        request.metadata.recursion_desired = true;
        request.queries = vec![query.clone()];
        if edns {
            request.edns.insert(Edns::new()).set_max_payload(EDNS_SIZE);
        }
        let wire = request.to_vec().map_err(io::Error::other)?;
        if !self.tcp_only
            && let Some(reply) = self.over_udp(server, &request, &wire).await?
        {
            return Ok(reply);
        }
        Box::pin(self.over_tcp(server, &request, &wire)).await
    }

    /// `None` says that the reply does not fit a datagram.
    async fn over_udp(
        &self,
        server: SocketAddr,
        request: &Message,
        wire: &[u8],
    ) -> io::Result<Option<Message>> {
        let socket = self.gate.socket(Domain::for_address(server), Type::DGRAM)?;
        // Once it is connected, the kernel turns away every other sender.
        socket.connect(&server.into())?;
        socket.send(wire)?;
        let socket = UdpSocket::from_std(socket.into())?;
        loop {
            if socket.ready(Interest::READABLE | Interest::ERROR).await?.is_error() {
                return Err(socket
                    .take_error()?
                    .unwrap_or(io::ErrorKind::ConnectionRefused.into()));
            }
            let mut buffer = [0; RECEIVE_SIZE];
            let packet = match socket.try_recv(&mut buffer) {
                Ok(length) => &buffer[..length],
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => continue,
                Err(error) => return Err(error),
            };
            match Message::from_vec(packet) {
                Ok(reply) if answers(request, &reply) => {
                    return Ok((!reply.metadata.truncation).then_some(reply));
                }
                // A reply that was cut in the middle of a record.
                Err(_) if packet.starts_with(&wire[..2]) => return Ok(None),
                _ => {}
            }
        }
    }

    async fn over_tcp(
        &self,
        server: SocketAddr,
        request: &Message,
        wire: &[u8],
    ) -> io::Result<Message> {
        let socket = self.gate.socket(Domain::for_address(server), Type::STREAM)?;
        let mut stream = TcpSocket::from_std_stream(socket.into()).connect(server).await?;
        stream.write_all(&[&(wire.len() as u16).to_be_bytes(), wire].concat()).await?;
        let mut packet = vec![0; stream.read_u16().await?.into()];
        stream.read_exact(&mut packet).await?;
        let reply = Message::from_vec(&packet).map_err(io::Error::other)?;
        if !answers(request, &reply) {
            return Err(io::Error::other("the reply is to another question"));
        }
        Ok(reply)
    }
}

/// No records, from a server that neither holds the zone nor looks names up. glibc asks the next.
fn is_shrug(reply: &Message) -> bool {
    let header = &reply.metadata;
    header.response_code == ResponseCode::NoError
        && reply.answers.is_empty()
        && !(header.authoritative || header.recursion_available)
}

fn answers(request: &Message, reply: &Message) -> bool {
    let header = &reply.metadata;
    // A server that could not read the question cannot repeat it. Such a reply is never cached.
    let failure = !matches!(header.response_code, ResponseCode::NoError | ResponseCode::NXDomain);
    header.id == request.metadata.id
        && header.message_type == MessageType::Response
        && header.op_code == OpCode::Query
        && (reply.queries == request.queries || (failure && reply.queries.is_empty()))
}
