//! Tells from a connection's first bytes what is spoken on it.

use std::any::Any;
use std::io;
use std::pin::Pin;
use std::task::{Context, Poll};

use agent_common::Access;
use agent_common::hello::{Hello, Progress, may_open_tls};
use bytes::{Buf, Bytes};
use tokio::io::{
    AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, ReadBuf, copy_bidirectional_with_sizes,
};
use tokio::net::TcpStream;
use tokio::time::timeout;

use super::exchange::Face;
use super::leg::Leg;
use super::{BUFFER, Speech, Verdict, http, splice, tls};

pub(super) trait Duplex: Any + AsyncRead + AsyncWrite + Send + Unpin {}
impl<T: Any + AsyncRead + AsyncWrite + Send + Unpin> Duplex for T {}
pub(super) type Stream = Box<dyn Duplex>;

pub(super) async fn carry(leg: Leg, mut client: Stream) -> io::Result<()> {
    let route = leg.route.clone();
    let (patience, access) = (route.relay.limits.patience, route.flow.access);
    let is_proxy = access.has(Access::PROXY) && !leg.is_tunnel();
    let any_protocol =
        leg.is_tunnel() || (!is_proxy && access.has(Access::OTHER | Access::UNCHECKED));
    let mut opening = Vec::with_capacity(2048);
    if any_protocol {
        let _claim = (!leg.is_tunnel())
            .then(|| route.claim(leg.attempt(Speech::Other, &[]), &Verdict::Unchecked, None));
        let mut origin = leg.open().await?;
        await_client(&mut client, &mut origin, &mut opening).await?;
        leg.keep(origin);
    } else {
        timeout(patience, client.read_buf(&mut opening)).await??;
    }
    if opening.is_empty() {
        return Ok(());
    }
    // With no HTTP rule at the address, a request is another protocol, as it is to the kernel.
    let is_unread = !leg.is_tunnel() && access.is_direct();
    let attempt = timeout(patience, async {
        io::Result::Ok(if may_open_tls(opening[0]) {
            let hello = read_hello(&mut client, &mut opening).await?;
            Some(match hello.progress() {
                Progress::Named => leg.attempt(Speech::Tls, hello.name()),
                Progress::NotTls if any_protocol => leg.attempt(Speech::Other, &[]),
                _ => leg.attempt(Speech::Tls, &[]),
            })
        } else if any_protocol && (is_unread || !is_http(&mut client, &mut opening).await?) {
            Some(leg.attempt(Speech::Other, &[]))
        } else {
            None
        })
    })
    .await??;
    let client = Box::new(Replay { opening: opening.into(), rest: client });
    let Some(attempt) = attempt else {
        return http::serve_one(leg, if is_proxy { Face::Proxy } else { Face::Plain }, client)
            .await
            .map(drop);
    };

    let verdict = route.relay.gate.judge(&route.flow, &attempt);
    let claim = route.claim(attempt, &verdict, None);
    match verdict {
        Verdict::Refused(reason) => Err(io::Error::other(reason)),
        Verdict::Decrypt => tls::decrypt(leg, &claim.attempt, client).await,
        Verdict::Allowed | Verdict::Unchecked | Verdict::Excused => {
            let (Replay { opening, rest }, mut origin) = (*client, leg.open().await?);
            origin.write_all(&opening).await?;
            drop(opening);
            match socket(&rest).zip(socket(&origin)) {
                Some((client, origin)) => splice::join(client, origin).await,
                None => pass(rest, origin).await,
            }
        }
    }
}

/// The stream's socket, if there is no layer over it.
fn socket(stream: &Stream) -> Option<&TcpStream> {
    (&**stream as &dyn Any).downcast_ref()
}

pub(super) async fn pass(mut client: Stream, mut origin: Stream) -> io::Result<()> {
    copy_bidirectional_with_sizes(&mut client, &mut origin, BUFFER / 2, BUFFER / 2).await.map(drop)
}

/// Waits for the client's first bytes. In some protocols the server has to speak before them.
async fn await_client(
    client: &mut Stream,
    origin: &mut Stream,
    opening: &mut Vec<u8>,
) -> io::Result<()> {
    let mut greeting = Vec::with_capacity(4096);
    let mut client_is_done = false;
    loop {
        greeting.clear();
        tokio::select! {
            read = client.read_buf(opening), if !client_is_done => match read? {
                0 => client_is_done = origin.shutdown().await.map(|()| true)?,
                _ => return Ok(()),
            },
            read = origin.read_buf(&mut greeting) => match read? {
                0 => return Ok(()),
                _ => client.write_all(&greeting).await?,
            },
        }
    }
}

async fn read_hello(client: &mut Stream, opening: &mut Vec<u8>) -> io::Result<Hello> {
    let mut hello = Hello::default();
    hello.feed(opening);
    while hello.progress() == Progress::More && opening.len() < BUFFER {
        let start = opening.len();
        if client.read_buf(opening).await? == 0 {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        hello.feed(&opening[start..]);
    }
    Ok(hello)
}

async fn is_http(client: &mut Stream, opening: &mut Vec<u8>) -> io::Result<bool> {
    loop {
        match resembles_http(opening) {
            Some(answer) => return Ok(answer),
            None if opening.len() >= LONGEST_FIRST_LINE => return Ok(true),
            // What ends before its first line does is no request.
            None if client.read_buf(opening).await? == 0 => return Ok(false),
            None => {}
        }
    }
}

/// A first line that is still undecided at this length is left to the HTTP parser.
const LONGEST_FIRST_LINE: usize = 4096;

/// Whether even a lenient server could take the first line for a request. `None` until it is known.
pub(super) fn resembles_http(opening: &[u8]) -> Option<bool> {
    let is_space = |byte: &u8| matches!(byte, b'\t'..=b'\r' | b' ' | 0x1c..=0x1f | 0x85 | 0xa0);
    let is_token = |byte: &u8| byte.is_ascii_alphanumeric() || b"!#$%&'*+-.^_`|~".contains(byte);
    // An SSLv2-style hello opens TLS with no name. The HTTP parser refuses it.
    match opening {
        [0x80..=0xff, _, 1, 3, ..] => return Some(true),
        [0x80..=0xff] | [0x80..=0xff, _] | [0x80..=0xff, _, 1] => return None,
        _ => {}
    }
    let line = &opening[opening.iter().position(|byte| !is_space(byte))?..];
    let (method, rest) = line.split_at(line.iter().position(|byte| !is_token(byte))?);
    if method.is_empty() || !is_space(&rest[0]) {
        return Some(false);
    }
    let end = rest.iter().position(|byte| *byte == b'\n');
    let mut words =
        rest[..end.unwrap_or(rest.len())].split(is_space).filter(|word| !word.is_empty());
    // HTTP/0.9 has a target and no version, and some servers take any word after GET for one.
    let is_target = |word: &[u8]| word[0] == b'/' || word.windows(3).any(|three| three == b"://");
    let is_version =
        |word: &[u8]| word.get(..5).is_some_and(|start| start.eq_ignore_ascii_case(b"HTTP/"));
    let found =
        method == b"GET" || words.clone().next().is_some_and(is_target) || words.any(is_version);
    (found || end.is_some()).then_some(found)
}

/// A stream whose opening has been read already, and is read once more.
struct Replay {
    opening: Bytes,
    rest: Stream,
}

impl AsyncRead for Replay {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        if self.opening.is_empty() {
            self.opening = Bytes::new();
            return Pin::new(&mut self.rest).poll_read(context, buffer);
        }
        let length = self.opening.len().min(buffer.remaining());
        buffer.put_slice(&self.opening[..length]);
        self.opening.advance(length);
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for Replay {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.rest).poll_write(context, bytes)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        slices: &[io::IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.rest).poll_write_vectored(context, slices)
    }

    fn is_write_vectored(&self) -> bool {
        self.rest.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.rest).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.rest).poll_shutdown(context)
    }
}
