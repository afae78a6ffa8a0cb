//! TLS on both sides, in each pairing of HTTP/1.1 and HTTP/2.

use std::sync::atomic::AtomicUsize;

use bytes::Bytes;
use futures_util::stream;
use http_body_util::combinators::BoxBody;
use http_body_util::{BodyExt, Empty, Full, StreamBody};
use hyper::body::{Frame, Incoming};
use hyper::client::conn::{http1, http2};
use hyper::service::service_fn;
use hyper::{HeaderMap, Request, Response};
use hyper_util::rt::{TokioExecutor, TokioIo};
use tokio::sync::mpsc;
use tokio_rustls::client::TlsStream;
use tokio_rustls::{TlsAcceptor, TlsConnector};

use super::*;
use crate::policy::Name;

type Payload = BoxBody<Bytes, !>;
const PAIRINGS: [(&str, &str); 4] =
    [("http/1.1", "http/1.1"), ("http/1.1", "h2"), ("h2", "http/1.1"), ("h2", "h2")];

struct Secure {
    sandbox: Arc<Sandbox>,
    relay: SocketAddr,
    /// How many connections the origin has accepted.
    accepted: Arc<AtomicUsize>,
    _tasks: JoinSet<()>,
}

/// Sends the body back as it comes, and tells in headers what it was asked.
async fn echo(request: Request<Incoming>) -> hyper::http::Result<Response<Incoming>> {
    let cookies: Vec<_> =
        request.headers().get_all("cookie").iter().map(|value| value.to_str().unwrap()).collect();
    let host = request
        .headers()
        .get("host")
        .map_or_else(|| request.uri().host().unwrap(), |host| host.to_str().unwrap());
    let seen = format!(
        "{:?} {host}{} {}",
        request.version(),
        request.uri().path_and_query().unwrap(),
        cookies.join("|")
    );
    Response::builder()
        .header("seen", seen.trim())
        .header("trailer", "sum")
        .header("alt-svc", "h3=\":443\"")
        .body(request.into_body())
}

impl Secure {
    /// The origin speaks up to `protocol`, and has a trusted certificate for `name`.
    async fn new(limits: Limits, protocol: &str, name: &str) -> Self {
        let Rig { sandbox, relay, origin, mut tasks, .. } = Rig::within(limits).await;
        let (public, directory) = (Keys::default(), tempfile::tempdir().unwrap());
        public.provide(directory.path(), &CallerTrust::default()).unwrap();
        let roots = std::fs::read_to_string(directory.path().join("ca-extra.pem")).unwrap();
        sandbox.keys.provide(directory.path(), &CallerTrust { roots, java_options: None }).unwrap();
        sandbox.decrypt.store(true, Relaxed);

        let mut config =
            (*public.authority().unwrap().server(&Name::parse(name).unwrap()).unwrap()).clone();
        config.alpn_protocols = vec![protocol.into(), "http/1.1".into()];
        let (acceptor, accepted) =
            (TlsAcceptor::from(Arc::new(config)), Arc::new(AtomicUsize::new(0)));
        let count = accepted.clone();
        tasks.spawn(async move {
            while let Ok((stream, _)) = origin.accept().await {
                count.fetch_add(1, Relaxed);
                let Ok(stream) = acceptor.accept(stream).await else { continue };
                let is_two = stream.get_ref().1.alpn_protocol() == Some(b"h2");
                let (io, service) = (TokioIo::new(stream), service_fn(echo));
                if is_two {
                    tokio::spawn(
                        hyper::server::conn::http2::Builder::new(TokioExecutor::new())
                            .serve_connection(io, service),
                    );
                } else {
                    tokio::spawn(
                        hyper::server::conn::http1::Builder::new().serve_connection(io, service),
                    );
                }
            }
        });
        Self { sandbox, relay, accepted, _tasks: tasks }
    }

    async fn handshake(
        &self,
        roots: &[CertificateDer<'static>],
        protocol: &str,
    ) -> io::Result<TlsStream<TcpStream>> {
        let connector = TlsConnector::from(client_config(roots, protocol));
        connector
            .connect("ok.example".try_into().unwrap(), TcpStream::connect(self.relay).await?)
            .await
    }

    fn root(&self) -> [CertificateDer<'static>; 1] {
        [self.sandbox.keys.authority().unwrap().certificate.clone()]
    }

    async fn client(&self, protocol: &str) -> Client {
        let io = TokioIo::new(self.handshake(&self.root(), protocol).await.unwrap());
        if protocol == "h2" {
            let (sender, connection) = http2::handshake(TokioExecutor::new(), io).await.unwrap();
            tokio::spawn(connection);
            return Client::Many(sender);
        }
        let (sender, connection) = http1::handshake(io).await.unwrap();
        tokio::spawn(connection);
        Client::One(sender)
    }

    async fn trouble(&self) -> String {
        until(|| !self.sandbox.troubles.lock().is_empty()).await;
        self.sandbox.troubles.lock().remove(0)
    }
}

async fn until(condition: impl Fn() -> bool) {
    let waiting = async {
        while !condition() {
            sleep(Duration::from_millis(5)).await;
        }
    };
    timeout(WAIT, waiting).await.unwrap();
}

enum Client {
    One(http1::SendRequest<Payload>),
    Many(http2::SendRequest<Payload>),
}

impl Client {
    async fn send(
        &mut self,
        request: hyper::http::request::Builder,
        path: &str,
        body: Payload,
    ) -> Response<Incoming> {
        let response = async {
            match self {
                Self::One(sender) => {
                    sender.ready().await?;
                    sender
                        .send_request(
                            request.uri(path).header("host", "ok.example").body(body).unwrap(),
                        )
                        .await
                }
                Self::Many(sender) => {
                    sender
                        .send_request(
                            request.uri(format!("https://ok.example{path}")).body(body).unwrap(),
                        )
                        .await
                }
            }
        };
        timeout(WAIT, response).await.unwrap().unwrap()
    }

    async fn get(&mut self, path: &str) -> Response<Incoming> {
        self.send(Request::builder(), path, Empty::new().boxed()).await
    }
}

fn pipe() -> (mpsc::UnboundedSender<Frame<Bytes>>, Payload) {
    let (sender, mut receiver) = mpsc::unbounded_channel();
    (
        sender,
        StreamBody::new(stream::poll_fn(move |context| {
            receiver.poll_recv(context).map(|frame| frame.map(Ok))
        }))
        .boxed(),
    )
}

#[tokio::test]
async fn each_request_is_judged_and_sent_as_it_came() {
    for (ours, theirs) in PAIRINGS {
        let rig = Secure::new(LIMITS, theirs, "ok.example").await;
        *rig.sandbox.closed.lock() = "/closed";
        let mut client = rig.client(ours).await;
        let request = Request::builder().header("cookie", "a=1").header("cookie", "b=2");
        let response = client.send(request, "/a%20b/%7E?q=%2f", Empty::new().boxed()).await;
        let expected = match (ours, theirs) {
            ("h2", "h2") => "HTTP/2.0 ok.example/a%20b/%7E?q=%2f a=1|b=2",
            ("h2", _) => "HTTP/1.1 ok.example/a%20b/%7E?q=%2f a=1; b=2",
            _ => "HTTP/1.1 ok.example/a%20b/%7E?q=%2f a=1|b=2",
        };
        assert_eq!(response.headers()["seen"], expected);
        assert!(!response.headers().contains_key("alt-svc"));
        assert_eq!(client.get("/closed").await.status(), 403);

        let fronted = Request::builder().header("host", "no.example");
        assert_eq!(
            rig.client(ours).await.send(fronted, "/", Empty::new().boxed()).await.status(),
            403
        );
        assert_eq!(rig.accepted.load(Relaxed), 1);
    }
}

#[tokio::test]
async fn bodies_and_trailers_stream_both_ways() {
    for (ours, theirs) in PAIRINGS {
        let rig = Secure::new(LIMITS, theirs, "ok.example").await;
        let (mut client, (sender, body)) = (rig.client(ours).await, pipe());
        let request =
            Request::builder().method("POST").header("te", "trailers").header("trailer", "sum");
        let mut echoed = client.send(request, "/", body).await.into_body();
        let mut next = async || timeout(WAIT, echoed.frame()).await.unwrap().unwrap().unwrap();
        for piece in ["data: one\n\n", "data: two\n\n"] {
            sender.send(Frame::data(piece.into())).unwrap();
            assert_eq!(next().await.into_data().unwrap(), piece, "{ours} to {theirs}");
        }
        let trailers = HeaderMap::from_iter([("sum".parse().unwrap(), 2.into())]);
        let mut sent = trailers.clone();
        sent.insert("x-http-method", "DELETE".parse().unwrap());
        sender.send(Frame::trailers(sent)).unwrap();
        assert_eq!(next().await.into_trailers().unwrap(), trailers, "{ours} to {theirs}");
    }
}

#[tokio::test]
async fn the_next_client_takes_over_an_idle_connection() {
    for (ours, theirs) in PAIRINGS {
        let rig = Secure::new(Limits { connections: 2, ..LIMITS }, theirs, "ok.example").await;
        for _ in 0..3 {
            let mut client = rig.client(ours).await;
            for _ in 0..2 {
                client.get("/").await.collect().await.unwrap();
            }
            drop(client);
            until(|| rig.sandbox.changes.receiver_count() == 0).await;
        }
        assert_eq!(rig.accepted.load(Relaxed), 1, "{ours} to {theirs}");
        assert_eq!(*rig.sandbox.troubles.lock(), [""; 0]);
    }
}

#[tokio::test]
async fn an_open_stream_holds_up_no_other() {
    for theirs in ["h2", "http/1.1"] {
        let rig = Secure::new(LIMITS, theirs, "ok.example").await;
        let (mut client, (_sender, body)) = (rig.client("h2").await, pipe());
        let _open = client.send(Request::builder().method("POST"), "/", body).await;
        assert_eq!(client.get("/").await.status(), 200);
    }
}

#[tokio::test]
async fn an_origin_with_the_wrong_certificate_gets_no_request() {
    let rig = Secure::new(LIMITS, "h2", "no.example").await;
    assert_eq!(rig.client("h2").await.get("/").await.status(), 502);
    assert!(rig.trouble().await.starts_with("Unverified(\"certificate not valid for name"));
}

#[tokio::test]
async fn a_client_that_turns_the_certificate_down_is_reported() {
    let rig = Secure::new(LIMITS, "h2", "ok.example").await;
    rig.handshake(&[], "h2").await.unwrap_err();
    assert_eq!(rig.trouble().await, "Distrusted");
    // This is how a check of the key after the handshake looks.
    drop(rig.handshake(&rig.root(), "http/1.1").await.unwrap());
    assert_eq!(rig.trouble().await, "Distrusted");

    let (mut client, spare) = (rig.client("h2").await, rig.client("h2").await);
    drop(spare);
    client.get("/").await;
    drop(client);
    until(|| rig.sandbox.changes.receiver_count() == 0).await;
    assert_eq!(*rig.sandbox.troubles.lock(), [""; 0]);
}

#[tokio::test]
async fn an_idle_http2_client_is_dropped() {
    let rig =
        Secure::new(Limits { patience: Duration::from_secs(2), ..LIMITS }, "h2", "ok.example")
            .await;
    let mut stream = rig.handshake(&rig.root(), "h2").await.unwrap();
    stream.write_all(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n").await.unwrap();
    let _ = timeout(WAIT, stream.read_to_end(&mut Vec::new())).await.unwrap();
}

#[tokio::test]
async fn a_slow_http2_client_keeps_its_place_and_gets_the_end() {
    let limits = Limits { patience: Duration::from_secs(2), requests: 1, ..LIMITS };
    let rig = Secure::new(limits, "h2", "ok.example").await;
    let io = TokioIo::new(rig.handshake(&rig.root(), "h2").await.unwrap());
    let mut builder = http2::Builder::new(TokioExecutor::new());
    let (sender, connection) = builder.initial_stream_window_size(100).handshake(io).await.unwrap();
    tokio::spawn(connection);
    let (mut client, sent) = (Client::Many(sender), Bytes::from(vec![7; 5000]));

    let response =
        client.send(Request::builder().method("POST"), "/", Full::new(sent.clone()).boxed()).await;
    sleep(limits.patience * 5 / 4).await;

    assert_eq!(client.get("/").await.status(), 503);
    assert_eq!(response.into_body().collect().await.unwrap().to_bytes(), sent);
}

#[tokio::test]
async fn a_restored_authority_is_trusted_by_the_old_bundle() {
    let rig = Secure::new(LIMITS, "h2", "ok.example").await;
    let (old, saved) = (rig.root(), rig.sandbox.keys.save().unwrap());
    rig.sandbox.keys.restore(&saved).unwrap();
    assert_ne!(rig.root(), old);
    let _stream = rig.handshake(&old, "h2").await.unwrap();
    assert_eq!(rig.client("h2").await.get("/").await.status(), 200);
    assert_eq!(Keys::default().save(), None);
}
