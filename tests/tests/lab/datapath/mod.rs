//! What the kernel lets through. These also run on the oldest supported kernel, under emulation,
//! where starting a sandbox is slow: so each starts as few as it can.

mod crashes;
mod datagrams;
mod destinations;
mod detours;
mod hellos;
mod lent;
mod local;
mod neighbours;
mod sockets;

use std::net::SocketAddr;

use lab::{Errno, Probe};

#[track_caller]
fn refused(probe: &Probe, to: SocketAddr) {
    assert_eq!(probe.connect(to).err(), Some(Errno::REFUSED), "to {to}");
}

#[track_caller]
fn refused_udp(probe: &Probe, to: SocketAddr) {
    let sent = probe.echo_udp(to, "denied");
    assert_eq!(sent, Err(Errno::NOT_PERMITTED), "to {to}");
}
