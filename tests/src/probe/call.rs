use std::net::SocketAddr;

use serde::{Deserialize, Serialize};

/// A line of the probe's input. Where there is a socket, its descriptor comes first.
#[derive(Serialize, Deserialize)]
pub enum Call {
    Resolve(String),
    Shell(String),
    Variable(String),
    Read(String),
    Socket(i32, i32, i32),
    Connect(i32, SocketAddr),
    ConnectByRing(i32, SocketAddr),
    Disconnect(i32),
    Bind(i32, SocketAddr),
    Listen(i32),
    Accept(i32),
    Address(i32),
    Set(i32, i32, i32, Vec<u8>),
    Set32(i32, i32, i32, Vec<u8>),
    Send(i32, Vec<u8>, usize),
    SendFile(i32, String),
    SendTo(i32, Vec<u8>, SocketAddr, i32),
    SendFrame(i32, u16, Vec<u8>),
    Receive(i32, usize),
    Close(i32),
}
