//! New TCP connections, one after another. Each function gives the median microseconds of one.

use std::io::{ErrorKind, Read, Write};
use std::net::{Shutdown, SocketAddr, TcpStream};

use lab::Hello;

use super::{median_time, resolve};

const COUNT: usize = 300;

/// A small request and its reply, or else a refusal.
pub fn fetch(family: &str, target: &str, proxy: Option<&str>, is_allowed: bool) -> f64 {
    let address = resolve(family, proxy.unwrap_or(target));
    let tunnel = proxy.map(|_| format!("CONNECT {target} HTTP/1.1\r\nHost: {target}\r\n\r\n"));
    let request = format!("GET / HTTP/1.0\r\nHost: {target}\r\n\r\n");
    median_time(COUNT, || {
        let answered = is_answered(address, tunnel.as_deref(), &request);
        assert_eq!(answered, is_allowed, "whether {target} answered");
    })
}

fn is_answered(address: SocketAddr, tunnel: Option<&str>, request: &str) -> bool {
    let mut stream = match TcpStream::connect(address) {
        Err(error) if error.kind() == ErrorKind::ConnectionRefused => return false,
        stream => stream.expect("connect"),
    };
    let mut reply = [0; 4096];
    let mut is_ok = |request: &str| {
        stream.write_all(request.as_bytes()).expect("write");
        let length = stream.read(&mut reply).expect("read");
        reply[..length].starts_with(b"HTTP/1.1 200")
    };
    tunnel.is_none_or(&mut is_ok) && is_ok(request)
}

/// A TLS hello of `size` bytes with the name at its very end, to a server that says how much came.
pub fn hello(name: &str, size: usize) -> f64 {
    let address = resolve("-4", &format!("{name}:443"));
    // About as many extensions as a browser sends.
    let start = (100..116).fold(Hello::default(), |hello, kind| hello.extension(kind, &[0; 4]));
    let filled = |filler| start.clone().filler(filler).name(name).bytes();
    let hello = filled(size - filled(0).len());
    median_time(COUNT, || {
        let (mut stream, mut received) = (TcpStream::connect(address).expect("connect"), [0; 8]);
        stream.write_all(&hello).and_then(|()| stream.shutdown(Shutdown::Write)).expect("write");
        stream.read_exact(&mut received).expect("read");
        assert_eq!(u64::from_be_bytes(received), size as u64);
    })
}
