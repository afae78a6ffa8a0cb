//! The probe's own side: reads calls, makes them, and prints each result.
#![allow(unsafe_code)]

use std::collections::HashMap;
use std::io::{self, Read, Write};
use std::net::ToSocketAddrs;
use std::os::fd::AsRawFd;
use std::process::Command;
use std::{env, fs};

use serde_json::{Value, json};
use socket2::Socket;

use super::call::Call;
use super::{Errno, compat, uring};

pub(super) const GREETING: &str = "probe ready";

#[derive(Default)]
struct Sockets(HashMap<i32, Socket>);

pub fn serve() -> io::Result<()> {
    let mut sockets = Sockets::default();
    println!("{GREETING}");
    for line in io::stdin().lines() {
        let result = sockets.make(serde_json::from_str(&line?)?);
        let result = result.map_err(|error| Errno(error.raw_os_error().unwrap_or(libc::EIO)));
        println!("{}", json!(result));
    }
    Ok(())
}

impl Sockets {
    fn make(&mut self, call: Call) -> io::Result<Value> {
        let sockets = &self.0;
        Ok(match call {
            Call::Resolve(name) => {
                let found = (name, 0).to_socket_addrs().into_iter().flatten();
                json!(found.map(|address| address.ip()).collect::<Vec<_>>())
            }
            Call::Shell(script) => {
                let script = format!("exec 2>&1\n{script}");
                let output = Command::new("sh").args(["-c", &script]).output()?;
                json!((output.status.code().unwrap_or(-1), String::from_utf8_lossy(&output.stdout)))
            }
            Call::Variable(name) => json!(env::var(name).ok()),
            Call::Read(path) => json!(fs::read_to_string(path)?),
            Call::Socket(domain, kind, protocol) => {
                self.keep(Socket::new(domain.into(), kind.into(), Some(protocol.into()))?)
            }
            Call::Connect(fd, to) => json!(sockets[&fd].connect(&to.into())?),
            Call::ConnectByRing(fd, to) => json!(uring::connect(&sockets[&fd], &to.into())?),
            Call::Disconnect(fd) => json!(rustix::net::connect_unspec(&sockets[&fd])?),
            Call::Bind(fd, at) => json!(sockets[&fd].bind(&at.into())?),
            Call::Listen(fd) => json!(sockets[&fd].listen(128)?),
            Call::Accept(fd) => self.keep(sockets[&fd].accept()?.0),
            Call::Address(fd) => json!(sockets[&fd].local_addr()?.as_socket()),
            Call::Set(fd, level, option, value) => json!(set(fd, level, option, &value)?),
            Call::Set32(fd, level, option, value) => json!(compat::set(fd, level, option, &value)?),
            Call::Send(fd, bytes, size) => {
                json!(bytes.chunks(size).try_for_each(|piece| (&sockets[&fd]).write_all(piece))?)
            }
            Call::SendFile(fd, path) => {
                json!(sockets[&fd].sendfile(&fs::File::open(path)?, 0, None).map(drop)?)
            }
            Call::SendTo(fd, bytes, to, flags) => {
                sockets[&fd].send_to_with_flags(&bytes, &to.into(), flags)?;
                Value::Null
            }
            Call::SendFrame(fd, ethertype, packet) => json!(send_frame(fd, ethertype, &packet)?),
            Call::Receive(fd, limit) => {
                let mut bytes = vec![0; limit];
                let length = (&sockets[&fd]).read(&mut bytes)?;
                json!(bytes[..length])
            }
            Call::Close(fd) => {
                self.0.remove(&fd);
                Value::Null
            }
        })
    }

    fn keep(&mut self, socket: Socket) -> Value {
        let fd = socket.as_raw_fd();
        self.0.insert(fd, socket);
        json!(fd)
    }
}

fn set(fd: i32, level: i32, option: i32, value: &[u8]) -> io::Result<()> {
    // SAFETY: the pointer and length are those of one live slice.
    let result =
        unsafe { libc::setsockopt(fd, level, option, value.as_ptr().cast(), value.len() as _) };
    checked(result.into()).map(drop)
}

fn send_frame(fd: i32, ethertype: u16, packet: &[u8]) -> io::Result<()> {
    let to = libc::sockaddr_ll {
        sll_family: libc::AF_PACKET as _,
        sll_protocol: ethertype.to_be(),
        // SAFETY: the name is a C string.
        sll_ifindex: unsafe { libc::if_nametoindex(c"eth0".as_ptr()) } as _,
        sll_hatype: 0,
        sll_pkttype: 0,
        sll_halen: 6,
        sll_addr: [2, 0, 0, 0, 0, 1, 0, 0],
    };
    let (bytes, address) = (packet.as_ptr().cast(), (&raw const to).cast());
    // SAFETY: both pointers are to live values of the given lengths.
    let sent = unsafe { libc::sendto(fd, bytes, packet.len(), 0, address, size_of_val(&to) as _) };
    checked(sent as _).map(drop)
}

fn checked(result: i64) -> io::Result<i64> {
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(result) }
}
