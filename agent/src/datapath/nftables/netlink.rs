//! A socket to the kernel's netfilter subsystems, and messages for those that nftnl does not cover.

use std::io::{self, Read};
use std::os::fd::{AsFd, BorrowedFd};

use socket2::{Socket, Type};

pub(super) use crate::datapath::diag::find;
use crate::datapath::diag::{NESTED, attribute, number};

/// The lengths of `nlmsghdr` and `nfgenmsg`.
const HEADER: usize = 16;
const SUBHEADER: usize = 4;
/// Room for a whole ruleset on its way in, or a burst of logged packets on their way out.
const QUEUE: usize = 16 << 20;

#[derive(Clone, Default)]
pub(super) struct Attributes(Vec<u8>);

impl Attributes {
    pub fn bytes(mut self, kind: u16, value: &[u8]) -> Self {
        self.0.extend(attribute(kind, value));
        self.0.resize(self.0.len().next_multiple_of(4), 0);
        self
    }

    pub fn number(self, kind: u16, value: u32) -> Self {
        self.bytes(kind, &value.to_be_bytes())
    }

    pub fn nest(self, kind: u16, inner: Self) -> Self {
        self.bytes(kind | NESTED, &inner.0)
    }

    /// The message that carries them. `kind` has the subsystem in its upper byte.
    pub fn message(self, kind: u16, flags: i32, family: i32, resource: u16) -> Vec<u8> {
        [
            &((HEADER + SUBHEADER + self.0.len()) as u32).to_ne_bytes()[..],
            &kind.to_ne_bytes(),
            &((libc::NLM_F_REQUEST | flags) as u16).to_ne_bytes(),
            &[0; 8],
            &[family as u8, 0],
            &resource.to_be_bytes(),
            &self.0,
        ]
        .concat()
    }
}

pub(super) fn attributes() -> Attributes {
    Attributes::default()
}

pub(super) struct Netlink {
    socket: Socket,
    buffer: Vec<u8>,
}

impl Netlink {
    pub fn open() -> io::Result<Self> {
        use rustix::net::sockopt;
        let protocol = Some(libc::NETLINK_NETFILTER.into());
        let socket = Socket::new(libc::AF_NETLINK.into(), Type::RAW.nonblocking(), protocol)?;
        // In a user namespace the host's limit holds.
        if sockopt::set_socket_send_buffer_size_force(&socket, QUEUE).is_err()
            || sockopt::set_socket_recv_buffer_size_force(&socket, QUEUE).is_err()
        {
            socket.set_send_buffer_size(QUEUE).and(socket.set_recv_buffer_size(QUEUE))?;
        }
        Ok(Self { socket, buffer: vec![0; 64 << 10] })
    }

    /// Hands over the attributes of each answer. The kernel does the work within the call that
    /// sends, so once nothing is left to read, nothing has gone wrong.
    pub fn ask(&mut self, request: &[u8], each: impl FnMut(&[u8])) -> io::Result<()> {
        self.socket.send(request)?;
        self.read(usize::MAX, each)
    }

    /// Reads up to `most` waiting datagrams, and gives the first error among them.
    pub fn read(&mut self, most: usize, mut each: impl FnMut(&[u8])) -> io::Result<()> {
        let mut outcome = Ok(());
        for _ in 0..most {
            let mut messages = match self.socket.read(&mut self.buffer) {
                Ok(length) => &self.buffer[..length],
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => break,
                Err(error) if error.raw_os_error() == Some(libc::ENOBUFS) => {
                    outcome = outcome.and(Err(error));
                    continue;
                }
                Err(error) => return Err(error),
            };
            while let Some(size) = number(messages, 0).map(|size| u32::from_ne_bytes(size) as usize)
            {
                // An error quotes its request, which may have been cut short here.
                let body = messages.get(HEADER..size.min(messages.len()));
                let body = body.ok_or(io::ErrorKind::InvalidData)?;
                match number(messages, 4).map_or(0, u16::from_ne_bytes).into() {
                    libc::NLMSG_DONE => {}
                    libc::NLMSG_ERROR => match number(body, 0).map_or(0, i32::from_ne_bytes) {
                        0 => {}
                        code => outcome = outcome.and(Err(io::Error::from_raw_os_error(-code))),
                    },
                    _ => each(body.get(SUBHEADER..).unwrap_or_default()),
                }
                messages = messages.get(size.next_multiple_of(4)..).unwrap_or_default();
            }
        }
        outcome
    }
}

impl AsFd for Netlink {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}
