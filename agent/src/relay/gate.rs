//! What the relay asks of the sandbox that it serves.

use std::io;
use std::net::SocketAddr;
use std::os::fd::BorrowedFd;

use agent_common::Access;
use hyper::{Method, Uri};
use socket2::{Domain, Socket, Type};
use tokio::sync::watch;

use super::Keys;
use crate::policy::Name;

pub trait Gate: Send + Sync + 'static {
    /// Where a client meant to go. Without an answer it is no client of this sandbox.
    fn flow(&self, peer: SocketAddr, listener_port: u16) -> Option<Flow>;

    /// Readies a client's socket, before anything is sent on it.
    fn welcome(&self, client: BorrowedFd<'_>);

    /// Decides by the present policy, and logs the outcome.
    fn judge(&self, flow: &Flow, attempt: &Attempt) -> Verdict;

    /// Logs that an attempt cannot be judged by its name, and says whether it may go on even so.
    fn object(&self, flow: &Flow, attempt: &Attempt, objection: &str) -> Verdict;

    /// Logs what stopped an attempt whatever the policy's mode, and returns the text for the client.
    fn report(&self, flow: &Flow, attempt: &Attempt, trouble: Trouble<'_>) -> String;

    /// Wakes each time that the policy has been swapped.
    fn changes(&self) -> watch::Receiver<()>;

    fn keys(&self) -> &Keys;

    /// A non-blocking socket from which origins can be reached.
    fn socket(&self, domain: Domain, kind: Type) -> io::Result<Socket>;
}

/// A connection that the kernel turned aside.
#[derive(Clone, Debug)]
pub struct Flow {
    pub destination: SocketAddr,
    pub pid: u32,
    pub process: String,
    /// What all rules and pins together said of the destination when the connection came.
    pub access: Access,
    /// The name that opened it as a proxy or to any protocol. The flow outlives that name's pin.
    pub grantor: Option<Name>,
}

/// What is spoken.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Speech {
    /// A TLS hello.
    Tls,
    Http,
    Https,
    /// A `CONNECT` to a proxy.
    Tunnel,
    Other,
}

/// One request, or the opening of a connection.
#[derive(Clone, Debug)]
pub struct Attempt {
    pub speech: Speech,
    /// As the client gave it, less any port. Empty if it gave none.
    pub host: Box<[u8]>,
    /// The host that a proxy is asked for, and the port.
    pub behind: Option<(Box<[u8]>, u16)>,
    /// The host was allowed earlier on this connection, which outlives its pin.
    pub earned: bool,
    pub request: Option<Head>,
}

/// As much of a request as is judged.
#[derive(Clone, Debug)]
pub struct Head {
    pub method: Method,
    pub target: Uri,
    pub websocket: bool,
    /// Why a server might act on another method or path, if it might.
    pub disguise: Option<&'static str>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Verdict {
    Allowed,
    /// Allowed by its address and port, which earns its name nothing.
    Unchecked,
    /// The hello's name is allowed, but each request has to be judged.
    Decrypt,
    /// Only audit mode lets it through.
    Excused,
    /// With the text that tells the client why.
    Refused(String),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Trouble<'a> {
    /// This many connections or requests, as it says, are open already.
    TooMany(usize, &'static str),
    /// An upload of a declared length stood still for this many seconds.
    Stalled(u64),
    /// The client would not take the sandbox's certificate.
    Distrusted,
    /// The origin's certificate did not verify.
    Unverified(&'a str),
}
