//! HTTPS requests from several threads, through the proxy in `$PROXY` if there is one.

use std::io::{Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::sync::{Arc, Barrier};
use std::time::{Duration, Instant};
use std::{env, thread};

use lab::CA;
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use rustls::{ClientConfig, ClientConnection, RootCertStore, StreamOwned};

use super::resolve;

pub const HOST: &str = "ok.example.com";
/// What the server has to answer.
pub const BODY: &str = "the end\n";
const CLIENTS: usize = 8;
const SAMPLE: Duration = Duration::from_millis(500);
const EACH_IN_A_BURST: usize = 10;

type Stream = StreamOwned<ClientConnection, TcpStream>;

/// How many requests a second a few clients complete, on kept connections or on new ones.
pub fn steady(reconnects: bool) -> f64 {
    let (server, warm) = (Server::new(), Barrier::new(CLIENTS));
    let rates = together(CLIENTS, || {
        let mut stream = server.connect();
        server.get(&mut stream);
        warm.wait();
        let (start, mut count) = (Instant::now(), 0.0);
        while start.elapsed() < SAMPLE {
            if reconnects {
                stream = server.connect();
            }
            server.get(&mut stream);
            count += 1.0;
        }
        count / start.elapsed().as_secs_f64()
    });
    rates.into_iter().sum()
}

/// The milliseconds in which clients all connect at once, and make a few requests each.
pub fn burst(clients: usize) -> f64 {
    let (server, all) = (Server::new(), Barrier::new(clients));
    let (starts, ends): (Vec<_>, Vec<_>) = together(clients, || {
        all.wait();
        let (start, mut stream) = (Instant::now(), server.connect());
        server.get(&mut stream);
        // So that every connection is open at the same time.
        all.wait();
        (1..EACH_IN_A_BURST).for_each(|_| server.get(&mut stream));
        (start, Instant::now())
    })
    .into_iter()
    .unzip();
    let (start, end) = starts.into_iter().min().zip(ends.into_iter().max()).expect("a client");
    (end - start).as_secs_f64() * 1e3
}

fn together<T: Send>(clients: usize, client: impl Fn() -> T + Sync) -> Vec<T> {
    thread::scope(|scope| {
        let clients: Vec<_> = (0..clients).map(|_| scope.spawn(&client)).collect();
        clients.into_iter().map(|client| client.join().expect("a client ends")).collect()
    })
}

struct Server {
    address: SocketAddr,
    tunnel: Option<String>,
    config: Arc<ClientConfig>,
    request: String,
}

impl Server {
    fn new() -> Self {
        let (proxy, target) = (env::var("PROXY").ok(), format!("{HOST}:443"));
        Self {
            address: resolve("-4", proxy.as_ref().unwrap_or(&target)),
            tunnel: proxy.map(|_| format!("CONNECT {target} HTTP/1.1\r\nHost: {target}\r\n\r\n")),
            config: config(),
            request: format!(
                "GET /org/page HTTP/1.1\r\nHost: {HOST}\r\nUser-Agent: bench\r\nAccept: */*\r\n\r\n"
            ),
        }
    }

    fn connect(&self) -> Stream {
        let mut stream = TcpStream::connect(self.address).expect("connect");
        stream.set_nodelay(true).expect("set TCP_NODELAY");
        if let Some(tunnel) = &self.tunnel {
            ask(&mut stream, tunnel, "\r\n\r\n");
        }
        let tls = ClientConnection::new(self.config.clone(), HOST.try_into().expect("a name"));
        StreamOwned::new(tls.expect("start TLS"), stream)
    }

    fn get(&self, stream: &mut Stream) {
        ask(stream, &self.request, BODY);
    }
}

#[expect(deprecated, reason = "ring has no post-quantum key exchange, and neither have the peers")]
fn config() -> Arc<ClientConfig> {
    let bundle = env::var("SSL_CERT_FILE").unwrap_or(CA.to_owned());
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(
        CertificateDer::pem_file_iter(bundle).expect("read the roots").flatten(),
    );
    let mut provider = rustls::crypto::ring::default_provider();
    // What curl and browsers start with.
    provider.kx_groups = vec![rustls::crypto::ring::kx_group::X25519];
    let builder = ClientConfig::builder_with_provider(provider.into());
    let mut config = builder
        .with_safe_default_protocol_versions()
        .expect("versions")
        .with_root_certificates(roots)
        .with_no_client_auth();
    // Each connection stands for a new process.
    config.resumption = rustls::client::Resumption::disabled();
    config.into()
}

fn ask(stream: &mut (impl Read + Write), request: &str, end: &str) {
    stream.write_all(request.as_bytes()).expect("write");
    let (mut reply, mut length) = ([0; 4096], 0);
    while !reply[..length].ends_with(end.as_bytes()) {
        let read = stream.read(&mut reply[length..]).expect("read");
        assert!(read > 0, "the reply was cut short: {}", reply[..length].escape_ascii());
        length += read;
    }
    assert!(reply.starts_with(b"HTTP/1.1 200"), "{}", reply[..length].escape_ascii());
}
