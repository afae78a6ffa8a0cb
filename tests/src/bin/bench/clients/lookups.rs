//! A DNS client that sends and receives in batches. dnsperf spends more on a cached
//! lookup than a server does, so on a small machine it mostly measures itself.

use std::io::{IoSlice, IoSliceMut};
use std::net::UdpSocket;
use std::os::fd::AsRawFd;
use std::time::{Duration, Instant};

use nix::sys::socket::{MsgFlags, MultiHeaders, recvmmsg, sendmmsg};

const UNDER_WAY: usize = 100;
const BATCH: usize = 25;

/// Asks for the IPv6 address of the first word of each line, and gives the lookups a second. Each
/// must get one answer.
pub fn rate(file: &str, server: &str, passes: usize) -> f64 {
    let names = std::fs::read_to_string(file).expect("read the names");
    let queries: Vec<_> =
        names.lines().filter_map(|line| line.split(' ').next()).map(query).collect();
    let total = queries.len() * passes;
    let socket = UdpSocket::bind("0.0.0.0:0").expect("bind");
    socket.connect((server, 53)).expect("connect");
    socket.set_read_timeout(Some(Duration::from_secs(5))).expect("set a time limit");
    let fd = socket.as_raw_fd();
    let [mut sending, mut receiving] =
        [(); 2].map(|()| MultiHeaders::<()>::preallocate(BATCH, None));
    let mut buffers = [[0; 512]; BATCH];

    let (start, mut sent, mut answered) = (Instant::now(), 0, 0);
    while answered < total {
        while sent < total && sent - answered + BATCH <= UNDER_WAY {
            let batch = (sent..total.min(sent + BATCH))
                .map(|n| [IoSlice::new(&queries[n % queries.len()])]);
            let batch: Vec<_> = batch.collect();
            let result = sendmmsg(fd, &mut sending, &batch, [None; BATCH], [], MsgFlags::empty());
            sent += result.expect("send").count();
        }
        let mut slices = buffers.each_mut().map(|buffer| [IoSliceMut::new(buffer)]);
        let result = recvmmsg(fd, &mut receiving, &mut slices, MsgFlags::MSG_WAITFORONE, None);
        let count = result.expect("an answer").count();
        assert!(buffers[..count].iter().all(|reply| reply[3] & 15 == 0 && reply[7] == 1));
        answered += count;
    }
    total as f64 / start.elapsed().as_secs_f64()
}

fn query(name: &str) -> Vec<u8> {
    let mut query = vec![0, 1, 1, 0, 0, 1, 0, 0, 0, 0, 0, 0];
    for label in name.split('.') {
        query.push(label.len() as u8);
        query.extend(label.as_bytes());
    }
    query.extend([0, 0, 28, 0, 1]);
    query
}
