//! Lists and aborts the sockets of one network namespace, through netlink.

use std::io::{self, Read};
use std::net::IpAddr;
use std::time::Duration;

use agent_common::maps::{Endpoint, Socket as Verdict};
use agent_common::{Address, Protocol, pod};
use parking_lot::Mutex;
use socket2::{Socket, Type};

use super::Guard;
use super::refusal::{octets, ports};

// From the kernel's sock_diag.h and inet_diag.h.
const DUMP: u16 = 20;
const DESTROY: u16 = 21;
const ASK_STORAGES: u16 = 2;
const ASK_MAP: u16 = 1;
const STORAGES: u16 = 20;
const STORAGE: u16 = 1;
const STORAGE_VALUE: u16 = 3;
const CGROUP_ID: u16 = 21;
pub(super) const NESTED: u16 = 1 << 15;
const TIME_WAIT: u32 = 6;
const LISTEN: u32 = 10;
/// The lengths of `nlmsghdr` and `inet_diag_msg`.
const HEADER: usize = 16;
const MESSAGE: usize = 72;

/// What the kernel finds a socket by.
pub struct SocketId {
    pub source: Endpoint,
    pub peer: Endpoint,
    /// The device that it is bound to, or 0.
    pub interface: u32,
    pub cookie: u64,
}

/// A socket that is connected, bound or listening.
pub struct Flow {
    pub id: SocketId,
    pub inode: u64,
    pub cgroup_id: u64,
    /// What the programs have stored with it.
    pub verdict: Option<Verdict>,
}

pub struct Diag(Mutex<Socket>);

impl Diag {
    /// For the calling thread's network namespace.
    pub(super) fn unchecked() -> io::Result<Self> {
        let protocol = Some(libc::NETLINK_SOCK_DIAG.into());
        let socket = Socket::new(libc::AF_NETLINK.into(), Type::RAW, protocol)?;
        socket.set_read_timeout(Some(Duration::from_secs(1)))?;
        Ok(Self(socket.into()))
    }

    /// The same, if the kernel can abort sockets.
    pub(super) fn open() -> io::Result<Self> {
        let diag = Self::unchecked()?;
        // Nothing is connected between these ends, so a kernel that can reset finds no socket.
        let nowhere = Endpoint { address: Address::LOOPBACK_V4, port: 0 };
        let id = SocketId { source: nowhere, peer: nowhere, interface: 0, cookie: u64::MAX - 1 };
        diag.reset(&id).map(|()| diag)
    }

    /// Aborts a TCP socket, if it is still there. The cookie rules out a later one on its ports.
    pub fn reset(&self, id: &SocketId) -> io::Result<()> {
        let SocketId { source, peer, interface, cookie } = id;
        let family = if peer.address.is_v4() { libc::AF_INET } else { libc::AF_INET6 };
        // Any state, and then an `inet_diag_sockid`.
        let mut id = [[0xff; 4], ports(source, peer)].concat();
        for (end, length) in [(source, 24), (peer, 40)] {
            id.extend(octets(end.address));
            id.resize(length, 0);
        }
        let words = [*interface, *cookie as u32, (cookie >> 32) as u32];
        id.extend(words.map(u32::to_ne_bytes).as_flattened());
        let gone =
            |error: &io::Error| matches!(error.raw_os_error(), Some(libc::ENOENT | libc::ESTALE));
        match self.exchange(DESTROY, libc::NLM_F_ACK, family, Protocol::Tcp, &id, |_| {}) {
            Err(error) if gone(&error) => Ok(()),
            result => result,
        }
    }

    /// The sockets of a protocol, with the verdicts of the guard's engine.
    pub fn flows(
        &self,
        protocol: Protocol,
        with_listeners: bool,
        guard: &Guard,
    ) -> io::Result<Vec<Flow>> {
        let map = attribute(ASK_MAP, &guard.sockets_fd()?.to_ne_bytes());
        let states = !(1_u32 << TIME_WAIT | u32::from(!with_listeners) << LISTEN);
        let rest =
            [states.to_ne_bytes().to_vec(), vec![0; 48], attribute(ASK_STORAGES | NESTED, &map)]
                .concat();
        let mut flows = Vec::new();
        for family in [libc::AF_INET, libc::AF_INET6] {
            self.exchange(DUMP, libc::NLM_F_DUMP, family, protocol, &rest, |body| {
                flows.extend(flow(body))
            })?;
        }
        Ok(flows)
    }

    /// Sends an `inet_diag_req_v2` that ends in `rest`, and hands over the body of each answer.
    fn exchange(
        &self,
        kind: u16,
        flags: i32,
        family: i32,
        protocol: Protocol,
        rest: &[u8],
        mut each: impl FnMut(&[u8]),
    ) -> io::Result<()> {
        let request = [
            &((HEADER + 4 + rest.len()) as u32).to_ne_bytes()[..],
            &kind.to_ne_bytes(),
            &((libc::NLM_F_REQUEST | flags) as u16).to_ne_bytes(),
            &[0; 8],
            &[family as u8, protocol as u8, 0, 0],
            rest,
        ];
        let mut socket = self.0.lock();
        socket.send(&request.concat())?;
        let mut buffer = vec![0; if kind == DUMP { 64 << 10 } else { 256 }];
        loop {
            let length = socket.read(&mut buffer)?;
            let mut messages = &buffer[..length];
            while let Some(size) = number(messages, 0).map(|size| u32::from_ne_bytes(size) as usize)
            {
                let body = messages.get(HEADER..size).ok_or(io::ErrorKind::InvalidData)?;
                let kind = number(messages, 4).map_or(0, u16::from_ne_bytes).into();
                if matches!(kind, libc::NLMSG_ERROR | libc::NLMSG_DONE) {
                    return match number(body, 0).map_or(0, i32::from_ne_bytes) {
                        0 => Ok(()),
                        code => Err(io::Error::from_raw_os_error(-code)),
                    };
                }
                each(body);
                messages = messages.get(size.next_multiple_of(4)..).unwrap_or_default();
            }
        }
    }
}

pub(super) fn number<const N: usize>(bytes: &[u8], at: usize) -> Option<[u8; N]> {
    bytes.get(at..)?.first_chunk().copied()
}

pub(super) fn attribute(kind: u16, value: &[u8]) -> Vec<u8> {
    [&(4 + value.len() as u16).to_ne_bytes(), &kind.to_ne_bytes(), value].concat()
}

/// The value of the attribute of a kind.
pub(super) fn find(mut attributes: &[u8], kind: u16) -> Option<&[u8]> {
    loop {
        let size = usize::from(u16::from_ne_bytes(number(attributes, 0)?));
        let value = attributes.get(4..size)?;
        if u16::from_ne_bytes(number(attributes, 2)?) & !NESTED == kind {
            return Some(value);
        }
        attributes = attributes.get(size.next_multiple_of(4)..)?;
    }
}

fn flow(message: &[u8]) -> Option<Flow> {
    let word = |at| number(message, at).map(|word| u64::from(u32::from_ne_bytes(word)));
    let endpoint = |port, address| {
        let address = match i32::from(*message.first()?) {
            libc::AF_INET => IpAddr::from(number::<4>(message, address)?),
            _ => IpAddr::from(number::<16>(message, address)?),
        };
        Some(Endpoint {
            address: address.into(),
            port: u16::from_be_bytes(number(message, port)?).into(),
        })
    };
    let attributes = message.get(MESSAGE..)?;
    let stored = || find(find(find(attributes, STORAGES)?, STORAGE)?, STORAGE_VALUE);
    Some(Flow {
        id: SocketId {
            source: endpoint(4, 8)?,
            peer: endpoint(6, 24)?,
            interface: word(40)? as u32,
            cookie: word(44)? | word(48)? << 32,
        },
        inode: word(68)?,
        cgroup_id: find(attributes, CGROUP_ID)
            .and_then(|id| number(id, 0))
            .map_or(0, u64::from_ne_bytes),
        verdict: stored().and_then(pod::from_bytes),
    })
}
