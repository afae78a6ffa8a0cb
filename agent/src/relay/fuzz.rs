//! Fuzz targets for what a connection opens with: a TLS hello, or the head of a request.

use agent_common::hello::{Hello, Progress};
use rustls::server::Acceptor;

use super::opening::resembles_http;
use super::request::{host, objection};
use crate::fuzz::{Target, seeds};
use crate::policy::Name;

pub const TARGETS: &[Target] = &[
    Target { name: "hello", check: hello, seeds: || [7, 200].map(hello_in_records).into() },
    Target { name: "request", check: request, seeds: || seeds(REQUESTS) },
];

const REQUESTS: [&str; 3] = [
    "GET /a HTTP/1.1\r\nHost: A.example:80\r\nUpgrade: websocket\r\n\r\n",
    "\r\nPUT http://a.example/ HTTP/1.0\nhost: a.example\nTransfer-Encoding: chunked\n\n",
    "SSH-2.0-a b\r\n",
];

fn hello_in_records(size: usize) -> Vec<u8> {
    let sized = |body: &[u8]| [&(body.len() as u16).to_be_bytes(), body].concat();
    let name = sized(&sized(&[&[0], &*sized(b"A.example")].concat()));
    let extensions = sized(&[b"\0\x0d\0\x04\0\x02\x04\x03\0\0", &*name].concat());
    let body = [b"\x03\x03", &[7; 32][..], b"\0\0\x02\xc0\x2b\x01\0", &extensions].concat();
    let message = [b"\x01\0", &*sized(&body)].concat();
    let records = message.chunks(size).flat_map(|part| [b"\x16\x03\x01", &*sized(part)].concat());
    let stream: Vec<_> = records.collect();
    assert_eq!(name_for_rustls(&stream), Some(Some("a.example".to_owned())));
    stream
}

/// None if rustls finds no whole, valid hello.
fn name_for_rustls(mut stream: &[u8]) -> Option<Option<String>> {
    let mut acceptor = Acceptor::default();
    while acceptor.read_tls(&mut stream).ok()? != 0 {
        if let Some(accepted) = acceptor.accept().ok()? {
            let hello = accepted.client_hello();
            return Some(hello.server_name().map(|name| name.trim_end_matches('.').to_lowercase()));
        }
    }
    None
}

fn hello(stream: &[u8]) {
    let in_pieces = |size| {
        let mut hello = Hello::default();
        stream.chunks(size).for_each(|piece| _ = hello.feed(piece));
        (hello.progress(), hello.name().to_vec())
    };
    let (progress, name) = in_pieces(usize::MAX);
    for size in [1, 2, 7, 64] {
        assert_eq!(in_pieces(size), (progress, name.clone()));
    }
    match (progress, name_for_rustls(stream)) {
        (Progress::Named | Progress::Nameless, Some(Some(read))) => {
            assert_eq!(read.as_bytes(), name)
        }
        // Nothing that a server takes for a hello may pass as another protocol, or as unfinished.
        (Progress::NotTls | Progress::More, read) => assert_eq!(read, None),
        _ => {}
    }
}

fn request(opening: &[u8]) {
    let whole = resembles_http(opening);
    for cut in 0..opening.len().min(64) {
        assert!(resembles_http(&opening[..cut]).is_none_or(|early| Some(early) == whole));
    }
    let mut headers = [httparse::EMPTY_HEADER; 16];
    let mut head = httparse::Request::new(&mut headers);
    if !head.parse(opening).is_ok_and(|status| status.is_complete()) {
        return;
    }
    assert_eq!(whole, Some(true));

    let start = hyper::Request::builder().method(head.method.unwrap()).uri(head.path.unwrap());
    let built = head.headers.iter().fold(start, |built, line| built.header(line.name, line.value));
    let Ok(request) = built.body(()) else { return };
    let judged = Name::from_ascii(host(&request));
    let Some(judged) = judged.filter(|_| objection(&request, false, 80).is_none()) else { return };
    // Whichever of these a server goes by, it is the name that was judged.
    let lines = head.headers.iter().filter(|line| line.name.eq_ignore_ascii_case("host"));
    for named in lines.map(|line| line.value).chain(request.uri().host().map(str::as_bytes)) {
        let name = named.split(|byte| *byte == b':').next().unwrap();
        assert_eq!(Name::from_ascii(name).as_ref(), Some(&judged));
    }
}
