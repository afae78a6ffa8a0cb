//! UDP datagrams of 64 bytes, each of which is judged.

use std::fs;
use std::net::UdpSocket;

use lab::{Family, Lab, OK, Probe};

use crate::clients::BURST;
use crate::compare::{Comparison, Target};
use crate::rig::{self, client};

/// A port of `ok.example.com` that takes datagrams, and never reads them.
pub struct Sink<'a> {
    lab: &'a Lab,
    _socket: UdpSocket,
}

impl<'a> Sink<'a> {
    pub fn new(lab: &'a Lab) -> Self {
        let socket = lab.internet.enter(|| UdpSocket::bind(OK.at(Family::V4, 9)));
        Self { lab, _socket: socket.expect("bind") }
    }

    /// How many datagrams a second a `connected` or `unconnected` socket sends it. All must arrive.
    pub fn rate(&self, probe: &Probe, socket: &str) -> f64 {
        let before = self.arrived();
        let rate = client(probe, format!("send ok.example.com:9 {socket}"));
        assert!(self.arrived() >= before + BURST, "datagrams were lost");
        rate
    }

    fn arrived(&self) -> u64 {
        let table = self.lab.internet.enter(|| fs::read_to_string("/proc/thread-self/net/dev"));
        let table = table.expect("read the link's counters");
        let packets = table.split_once("eth0:").and_then(|(_, row)| row.split_whitespace().nth(1));
        packets.and_then(|count| count.parse().ok()).expect("a count of packets")
    }
}

pub fn row() {
    let lab = rig::lab();
    let (sink, _echo) = (Sink::new(&lab), lab.internet.echo(OK.both(7)));
    let (sandbox, outside) = (lab.sandbox("--allow udp://ok.example.com:7-9"), lab.probe());

    for socket in ["connected", "unconnected"] {
        let title = format!("64-byte datagrams sent, {socket}");
        Comparison::new(&title, "a second", "egresswall", || sink.rate(&sandbox, socket))
            .beside("no firewall", Target::None, || sink.rate(&outside, socket))
            .run(21);
    }
    let echo = |probe| client(probe, "echo ok.example.com:7");
    Comparison::new("A 64-byte datagram and its echo", "µs", "egresswall", || echo(&sandbox))
        .beside("no firewall", Target::None, || echo(&outside))
        .run(31);
}
