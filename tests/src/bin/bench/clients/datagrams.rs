//! UDP datagrams of 64 bytes.

use std::net::UdpSocket;
use std::time::{Duration, Instant};

use super::{median_time, resolve};

pub const BURST: u64 = 20_000;
const DATAGRAM: [u8; 64] = [7; 64];

/// Sends [`BURST`] of them, and gives how many went a second.
pub fn send(target: &str, is_connected: bool) -> f64 {
    let (socket, address) = (UdpSocket::bind("0.0.0.0:0").expect("bind"), resolve("-4", target));
    if is_connected {
        socket.connect(address).expect("connect");
    }
    let start = Instant::now();
    for _ in 0..BURST {
        let sent =
            if is_connected { socket.send(&DATAGRAM) } else { socket.send_to(&DATAGRAM, address) };
        sent.expect("send");
    }
    BURST as f64 / start.elapsed().as_secs_f64()
}

/// The median microseconds until an echo server has returned one.
pub fn echo(target: &str) -> f64 {
    let (socket, address) = (UdpSocket::bind("0.0.0.0:0").expect("bind"), resolve("-4", target));
    socket.set_read_timeout(Some(Duration::from_secs(5))).expect("set a time limit");
    median_time(500, || {
        socket.send_to(&DATAGRAM, address).expect("send");
        assert_eq!(socket.recv(&mut [0; 128]).expect("an echo"), DATAGRAM.len());
    })
}
