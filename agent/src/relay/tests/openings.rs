//! What is made of a connection's first bytes.

use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};

use super::*;
use crate::relay::opening::resembles_http;

fn hello(name: &'static str) -> Vec<u8> {
    let config = client_config(&[], "http/1.1");
    let mut connection =
        rustls::ClientConnection::new(config, ServerName::try_from(name).unwrap()).unwrap();
    let mut hello = Vec::new();
    connection.write_tls(&mut hello).unwrap();
    hello
}

#[tokio::test]
async fn tls_passes_by_its_server_name() {
    let rig = Rig::new(false).await;
    // A hello for an address has no name.
    for refused in [
        hello("no.example"),
        hello("198.51.100.2"),
        b"\x16\x03\x01\x00\x00".into(),
        b"\x16junk".into(),
    ] {
        let error = rig.client(refused).await.0.read(&mut [0]).await.unwrap_err();
        assert_eq!(error.kind(), io::ErrorKind::ConnectionReset);
    }
    rig.assert_origin_untouched();

    let (hello, mut client) = (hello("ok.example"), rig.client("").await);
    for piece in hello.chunks(7) {
        client.send(piece).await;
        tokio::task::yield_now().await;
    }
    let mut origin = rig.accept().await;
    origin.expect(&hello).await;
    origin.pass(&mut client, "sealed").await;
    client.pass(&mut origin, "sealed too").await;
}

#[tokio::test]
async fn another_protocol_passes_where_the_port_is_open_to_any() {
    let rig = Rig::new(false).await;
    *rig.sandbox.access.lock() = Access::TLS | Access::OTHER | Access::RELAY;
    let (mut client, mut origin) = (rig.client("").await, rig.accept().await);
    origin.pass(&mut client, "220 the server speaks first\r\n").await;
    client.pass(&mut origin, "EHLO client\r\n").await;

    let (mut client, mut origin) =
        (rig.client("GET / HTTP/1.1\r\nHost: no.example\r\n\r\n").await, rig.accept().await);
    assert!(client.rest().await.starts_with("HTTP/1.1 403 "));
    assert_eq!(origin.rest().await, "");
}

#[tokio::test]
async fn what_the_kernel_would_pass_is_passed_whole() {
    let rig = Rig::new(false).await;
    *rig.sandbox.access.lock() = Access::TLS | Access::OTHER;
    for opening in ["PRI * HTTP/2.0\r\n\r\n", "GET key\r\n", "PING", "\x16\0\0\0 a length"] {
        let (mut client, mut origin) = rig.open(opening).await;
        origin.pass(&mut client, "a reply").await;
    }

    let (mut client, mut origin) = rig.open("RETR file\r\n").await;
    SockRef::from(&client.0).send_out_of_band(b"ab!").unwrap();
    client.send("ABOR\r\n").await;
    origin.expect("ab!ABOR\r\n").await;
    // The end of the stream is there before the relay comes to the urgent byte.
    SockRef::from(&origin.0).send_out_of_band(b"cd!").unwrap();
    let long = "226 ".repeat(4096);
    SockRef::from(&origin.0).send(long.as_bytes()).unwrap();
    SockRef::from(&origin.0).shutdown(std::net::Shutdown::Write).unwrap();
    assert_eq!(client.rest().await, format!("cd!{long}"));
    client.0.shutdown().await.unwrap();
    assert_eq!(origin.rest().await, "");
}

#[test]
fn what_a_lenient_server_would_read_as_http_is_taken_for_it() {
    for (opening, expected) in [
        ("GET /a", Some(true)),
        ("\r\n \tget\t/a\n", Some(true)),
        ("GET http://a/b\r\n", Some(true)),
        ("SSH-2.0-x a http/1.1\r\n", Some(true)),
        ("PRI * HTTP/2.0\r\n", Some(true)),
        ("SSH-2.0-OpenSSH_9.2p1 Debian-2\r\n", Some(false)),
        ("SSH-2.0-Go\r\n", Some(false)),
        ("*1\r\n", Some(false)),
        ("get key\r\n", Some(false)),
        ("\0\0\0\x08", Some(false)),
        ("AMQP\0", Some(false)),
        ("\r\n", None),
        ("GET", None),
        ("GET admin\r\n", Some(true)),
        ("PUT a HTT", None),
    ] {
        assert_eq!(resembles_http(opening.as_bytes()), expected, "{opening:?}");
    }
    assert_eq!(resembles_http(b"\x80\x2e\x01\x03\x03"), Some(true));
    assert_eq!(resembles_http(b"\x80\x01\0\0"), Some(false));
}

proptest! {
    #![proptest_config(Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::with_cases(2000) })]

    /// Otherwise a client could choose its verdict by where it cuts its writes.
    #[test]
    fn an_answer_never_changes_with_more_bytes(
        pieces in prop::collection::vec(prop::sample::select(&["GET", " ", "\t", "\r", "\n", "/", "a", ":", "HTTP", "\0", "\u{a0}"][..]), 0..12),
    ) {
        let opening = pieces.concat().into_bytes();
        let whole = resembles_http(&opening);
        for cut in 0..opening.len() {
            prop_assert!(resembles_http(&opening[..cut]).is_none_or(|early| Some(early) == whole));
        }
    }
}
