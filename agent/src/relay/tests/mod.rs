//! Real sockets on both sides of a relay, on loopback.

mod decrypted;
mod limits;
mod openings;
mod plain;
mod streams;

use std::net::SocketAddr;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use agent_common::Access;
use parking_lot::Mutex;
use rustls::pki_types::{CertificateDer, ServerName};
use socket2::{Domain, Socket, Type};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpSocket, TcpStream};
use tokio::sync::watch;
use tokio::time::{sleep, timeout};

use super::*;

const WAIT: Duration = Duration::from_secs(20);
const GET: &str = "GET / HTTP/1.1\r\nHost: ok.example\r\n\r\n";
const OK: &str = "HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nok";

/// Allows `ok.example` alone, but for the path `closed`.
#[derive(Default)]
struct Sandbox {
    destination: Mutex<Option<SocketAddr>>,
    access: Mutex<Access>,
    closed: Mutex<&'static str>,
    audit: AtomicBool,
    decrypt: AtomicBool,
    judged: Mutex<Vec<String>>,
    troubles: Mutex<Vec<String>>,
    changes: watch::Sender<()>,
    keys: Keys,
}

impl Sandbox {
    fn refuse(&self, why: &str) -> Verdict {
        if self.audit.load(Relaxed) { Verdict::Excused } else { Verdict::Refused(why.to_owned()) }
    }
}

impl Gate for Sandbox {
    fn flow(&self, _: SocketAddr, _: u16) -> Option<Flow> {
        let (destination, access) = ((*self.destination.lock())?, *self.access.lock());
        Some(Flow { destination, pid: 1, process: String::new(), access, grantor: None })
    }

    fn welcome(&self, _: std::os::fd::BorrowedFd<'_>) {}

    fn judge(&self, _: &Flow, attempt: &Attempt) -> Verdict {
        let path = attempt.request.as_ref().map(|head| head.target.path());
        self.judged.lock().push(format!(
            "{}{}",
            attempt.host.escape_ascii(),
            path.unwrap_or_default()
        ));
        match attempt.speech {
            Speech::Other => Verdict::Allowed,
            _ if *attempt.host != *b"ok.example" || path == Some(*self.closed.lock()) => {
                self.refuse("not listed")
            }
            Speech::Tls if self.decrypt.load(Relaxed) => Verdict::Decrypt,
            _ => Verdict::Allowed,
        }
    }

    fn object(&self, _: &Flow, _: &Attempt, objection: &str) -> Verdict {
        self.judged.lock().push(objection.to_owned());
        self.refuse(objection)
    }

    fn report(&self, _: &Flow, _: &Attempt, trouble: Trouble<'_>) -> String {
        self.troubles.lock().push(format!("{trouble:?}"));
        format!("{trouble:?}")
    }

    fn changes(&self) -> watch::Receiver<()> {
        self.changes.subscribe()
    }

    fn keys(&self) -> &Keys {
        &self.keys
    }

    fn socket(&self, domain: Domain, kind: Type) -> io::Result<Socket> {
        Socket::new(domain, kind.nonblocking(), None)
    }
}

fn client_config(roots: &[CertificateDer<'static>], protocol: &str) -> Arc<rustls::ClientConfig> {
    let mut store = rustls::RootCertStore::empty();
    store.add_parsable_certificates(roots.to_vec());
    let builder = rustls::ClientConfig::builder_with_provider(authority::provider());
    let mut config = builder
        .with_safe_default_protocol_versions()
        .unwrap()
        .with_root_certificates(store)
        .with_no_client_auth();
    config.alpn_protocols = vec![protocol.into()];
    config.into()
}

struct Rig {
    sandbox: Arc<Sandbox>,
    relay: SocketAddr,
    origin: TcpListener,
    is_retired: watch::Sender<bool>,
    tasks: JoinSet<()>,
}

impl Rig {
    async fn new(audit: bool) -> Self {
        let rig = Self::within(LIMITS).await;
        rig.sandbox.audit.store(audit, Relaxed);
        rig
    }

    async fn within(limits: Limits) -> Self {
        let origin = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let sandbox = Arc::new(Sandbox::default());
        *sandbox.destination.lock() = Some(origin.local_addr().unwrap());
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let (relay, mut tasks) = (listener.local_addr().unwrap(), JoinSet::new());
        let is_retired = watch::Sender::default();
        serve_within(
            limits,
            sandbox.clone(),
            Places::new(limits),
            vec![listener.into_std().unwrap()],
            is_retired.subscribe(),
            &mut tasks,
        );
        Self { sandbox, relay, origin, is_retired, tasks }
    }

    async fn client(&self, opening: impl AsRef<[u8]>) -> End {
        let mut client = End(TcpStream::connect(self.relay).await.unwrap());
        client.send(opening).await;
        client
    }

    async fn accept(&self) -> End {
        End(timeout(WAIT, self.origin.accept()).await.unwrap().unwrap().0)
    }

    /// Sends `request`, and checks that the origin receives just that.
    async fn open(&self, request: &str) -> (End, End) {
        let (client, mut origin) = (self.client(request).await, self.accept().await);
        origin.expect(request).await;
        (client, origin)
    }

    fn assert_origin_untouched(&self) {
        assert_eq!(
            SockRef::from(&self.origin).accept().unwrap_err().kind(),
            io::ErrorKind::WouldBlock
        );
    }
}

struct End(TcpStream);

impl End {
    async fn send(&mut self, bytes: impl AsRef<[u8]>) {
        self.0.write_all(bytes.as_ref()).await.unwrap();
    }

    async fn expect(&mut self, expected: impl AsRef<[u8]>) {
        let mut got = Vec::new();
        let _ =
            timeout(WAIT, (&mut self.0).take(expected.as_ref().len() as u64).read_to_end(&mut got))
                .await;
        assert_eq!(got.escape_ascii().to_string(), expected.as_ref().escape_ascii().to_string());
    }

    async fn pass(&mut self, other: &mut Self, bytes: &str) {
        self.send(bytes).await;
        other.expect(bytes).await;
    }

    async fn rest(&mut self) -> String {
        let mut text = String::new();
        timeout(WAIT, self.0.read_to_string(&mut text)).await.unwrap().unwrap();
        text
    }
}
