//! Serving datagrams, a batch at a time.

use std::cell::RefCell;
use std::io::{self, IoSlice, IoSliceMut};
use std::net::SocketAddr;
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::pin::pin;
use std::sync::Arc;
use std::{array, task};

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use nix::sys::socket::{
    ControlMessage, MsgFlags, MultiHeaders, SockaddrStorage, recvmmsg, sendmsg,
};
use tokio::io::Interest;
use tokio::net::UdpSocket;

use super::request::{MAX_QUERY, Transport};
use super::resolver::Waiting;
use super::{Client, Resolver};

const BATCH: usize = 32;
/// It fits the smallest packet that IPv6 has to carry.
const LONGEST_SEGMENT: usize = 1232;

thread_local! {
    /// A host has thousands of listeners but few threads, so the threads own the buffers.
    static BUFFERS: RefCell<(Vec<u8>, Replies)> = RefCell::new((vec![0; BATCH * MAX_QUERY], Replies::default()));
}

/// Replies that are sent together.
#[derive(Default)]
struct Replies {
    bytes: Vec<u8>,
    spans: Vec<(SocketAddr, Range<usize>)>,
}

impl Replies {
    /// Addresses to `peer` whatever was appended to `bytes` since the last call.
    fn seal(&mut self, peer: SocketAddr) {
        let start = self.spans.last().map_or(0, |(_, span)| span.end);
        if start < self.bytes.len() {
            self.spans.push((peer, start..self.bytes.len()));
        }
    }

    /// Those of one length for one peer go through the network stack as one packet, which the
    /// kernel cuts up at the peer's socket. That passage is most of what a cached lookup costs.
    fn send(&mut self, socket: &UdpSocket) {
        self.spans.sort_by_key(|(peer, span)| (peer.port(), span.len()));
        let is_alike = |(one, first): &(_, Range<usize>), (other, next): &(_, Range<usize>)| {
            one == other && first.len() == next.len() && first.len() <= LONGEST_SEGMENT
        };
        let mut slices = Vec::with_capacity(self.spans.len());
        for group in self.spans.chunk_by(is_alike) {
            let (peer, length) = (SockaddrStorage::from(group[0].0), group[0].1.len() as u16);
            let cut = (group.len() > 1).then_some(ControlMessage::UdpGsoSegments(&length));
            slices.clear();
            slices.extend(group.iter().map(|(_, span)| IoSlice::new(&self.bytes[span.clone()])));
            // A reply that cannot be sent is lost like any datagram, and its client asks again.
            sendmsg(
                socket.as_raw_fd(),
                &slices,
                cut.as_slice(),
                MsgFlags::MSG_DONTWAIT,
                Some(&peer),
            )
            .ok();
        }
        self.bytes.clear();
        self.spans.clear();
    }
}

pub(super) async fn serve(resolver: Arc<Resolver>, socket: std::net::UdpSocket) -> io::Result<()> {
    let socket = UdpSocket::from_std(socket)?;
    let listener_port = socket.local_addr()?.port();
    let resolver = &*resolver;
    // These run within this task, so they end with it and cost no hand-over between threads.
    let mut lookups = FuturesUnordered::new();
    let (mut is_closed, mut is_open) = (resolver.is_closed.subscribe(), true);
    let mut closing = pin!(is_closed.changed());
    loop {
        tokio::select! {
            _ = &mut closing, if is_open => is_open = false,
            ready = socket.readable(), if is_open => {
                ready?;
                let full = answer_batch(resolver, &socket, listener_port, |peer, waiting| {
                    lookups.push(async move { (peer, resolver.finish(waiting).await) });
                });
                if full {
                    // Other sandboxes get their turn, however fast this one sends.
                    tokio::task::yield_now().await;
                }
            }
            Some(first) = lookups.next() => {
                let mut finished = vec![first];
                std::future::poll_fn(|context| {
                    while finished.len() < BATCH
                        && let task::Poll::Ready(Some(next)) = lookups.poll_next_unpin(context)
                    {
                        finished.push(next);
                    }
                    task::Poll::Ready(())
                })
                .await;
                BUFFERS.with_borrow_mut(|(_, replies)| {
                    for (peer, reply) in finished {
                        replies.bytes.extend(reply);
                        replies.seal(peer);
                    }
                    replies.send(&socket);
                });
            }
            else => return Ok(()),
        }
    }
}

/// Reads a batch and answers what needs no upstream. Returns whether more may be queued.
fn answer_batch(
    resolver: &Resolver,
    socket: &UdpSocket,
    listener_port: u16,
    mut defer: impl FnMut(SocketAddr, Box<Waiting>),
) -> bool {
    BUFFERS.with_borrow_mut(|(inbox, replies)| {
        let mut received = [None; BATCH];
        let outcome = socket.try_io(Interest::READABLE, || receive(socket, inbox, &mut received));
        let now = resolver.now();
        for (slot, (peer, length)) in
            inbox.chunks(MAX_QUERY).zip(received.into_iter().map_while(|entry| entry))
        {
            let client = Client { peer, listener_port };
            match resolver.begin(&slot[..length], Transport::Udp, client, now, &mut replies.bytes) {
                Some(waiting) => defer(peer, waiting),
                None => replies.seal(peer),
            }
        }
        replies.send(socket);
        !outcome.is_err_and(|error| error.kind() == io::ErrorKind::WouldBlock)
    })
}

/// Fills `received` with each datagram's sender and length. A short batch has drained the socket,
/// and is reported as `WouldBlock` to save the call that would find that out.
fn receive(
    socket: &UdpSocket,
    inbox: &mut [u8],
    received: &mut [Option<(SocketAddr, usize)>; BATCH],
) -> io::Result<()> {
    let mut slots = inbox.chunks_mut(MAX_QUERY);
    let mut slices: [_; BATCH] =
        array::from_fn(|_| [IoSliceMut::new(slots.next().unwrap_or_default())]);
    let mut headers = MultiHeaders::<SockaddrStorage>::preallocate(BATCH, None);
    let messages =
        recvmmsg(socket.as_raw_fd(), &mut headers, &mut slices, MsgFlags::MSG_DONTWAIT, None)?;
    for (entry, message) in received.iter_mut().zip(messages) {
        *entry = message.address.as_ref().and_then(to_std).map(|peer| (peer, message.bytes));
    }
    match received[BATCH - 1] {
        Some(_) => Ok(()),
        None => Err(io::ErrorKind::WouldBlock.into()),
    }
}

fn to_std(address: &SockaddrStorage) -> Option<SocketAddr> {
    let v4 = address.as_sockaddr_in().map(|&address| address.into());
    v4.or_else(|| address.as_sockaddr_in6().map(|&address| address.into()))
}
