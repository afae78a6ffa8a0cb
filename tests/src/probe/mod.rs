//! A process that makes socket calls on a test's behalf, inside a sandbox or outside.

mod call;
mod compat;
pub mod serve;
mod uring;

use std::fmt;
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::OwnedFd;
use std::sync::Mutex;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::{Cmd, Family, Lab, Output, Process};
use call::Call;

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Errno(pub i32);

impl Errno {
    pub const REFUSED: Self = Self(libc::ECONNREFUSED);
    pub const NOT_PERMITTED: Self = Self(libc::EPERM);
}

impl fmt::Debug for Errno {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", io::Error::from_raw_os_error(self.0))
    }
}

pub type Result<T> = std::result::Result<T, Errno>;

/// Its calls block, and a call that hangs fails the test.
pub struct Probe {
    process: Mutex<Process>,
}

/// A socket of a [`Probe`]. Closed when dropped.
#[derive(Debug)]
pub struct Socket<'a> {
    probe: &'a Probe,
    fd: i32,
}

impl Lab {
    /// A probe with no firewall: the control for [`Lab::sandbox`].
    pub fn probe(&self) -> Probe {
        Probe::start(self.command("probe"))
    }
}

impl Probe {
    /// Starts a command that ends in running `probe`, and waits until it does.
    #[track_caller]
    pub fn start(command: Cmd) -> Self {
        let mut process = command.spawn();
        assert_eq!(process.read_line(), serve::GREETING);
        Self { process: Mutex::new(process) }
    }

    /// The process that the test started: `egresswall run`, for a sandbox.
    pub fn pid(&self) -> u32 {
        self.process.lock().unwrap().pid()
    }

    /// Lets the probe exit.
    #[track_caller]
    pub fn finish(self) -> Output {
        self.process.into_inner().unwrap().wait()
    }

    /// Asks `getaddrinfo`. Empty if the name does not resolve.
    pub fn resolve(&self, name: &str) -> Vec<IpAddr> {
        self.call(Call::Resolve(name.to_owned())).expect("a list")
    }

    /// Runs a shell script as the probe's child, and gives its exit status and all its output.
    pub fn sh(&self, script: impl Into<String>) -> (i32, String) {
        self.call(Call::Shell(script.into())).expect("start a shell")
    }

    pub fn variable(&self, name: &str) -> Option<String> {
        self.call(Call::Variable(name.to_owned())).expect("a value")
    }

    pub fn read(&self, path: &str) -> Result<String> {
        self.call(Call::Read(path.to_owned()))
    }

    pub fn socket(&self, domain: i32, kind: i32, protocol: i32) -> Result<Socket<'_>> {
        let fd = self.call(Call::Socket(domain, kind, protocol))?;
        Ok(Socket { probe: self, fd })
    }

    pub fn tcp(&self, family: Family) -> Socket<'_> {
        self.socket(family.domain(), libc::SOCK_STREAM, 0).expect("make a TCP socket")
    }

    pub fn udp(&self, family: Family) -> Socket<'_> {
        self.socket(family.domain(), libc::SOCK_DGRAM, 0).expect("make a UDP socket")
    }

    /// Opens a TCP connection, which sends each write at once.
    pub fn connect(&self, to: SocketAddr) -> Result<Socket<'_>> {
        let socket = self.tcp(Family::of(to.ip()));
        socket.set(libc::IPPROTO_TCP, libc::TCP_NODELAY, 1)?;
        socket.connect(to)?;
        Ok(socket)
    }

    /// Connects to an echo server, and has it return `bytes`.
    pub fn echo(&self, to: SocketAddr, bytes: impl AsRef<[u8]>) -> Result<()> {
        self.connect(to)?.echo(bytes)
    }

    /// Has an echo server return a datagram, sent from an unconnected socket.
    pub fn echo_udp(&self, to: SocketAddr, bytes: impl AsRef<[u8]>) -> Result<()> {
        let socket = self.udp(Family::of(to.ip()));
        socket.send_to(&bytes, to, 0)?;
        socket.expect(bytes)
    }

    pub fn listen(&self, at: SocketAddr) -> Result<Socket<'_>> {
        let socket = self.tcp(Family::of(at.ip()));
        socket.bind(at)?;
        socket.listen()?;
        Ok(socket)
    }

    fn call<T: DeserializeOwned>(&self, call: Call) -> Result<T> {
        let mut process = self.process.lock().unwrap();
        let line = serde_json::to_string(&call).expect("a call is JSON") + "\n";
        process.write(line.as_bytes());
        serde_json::from_str(&process.read_line()).expect("the probe's answer")
    }
}

impl fmt::Debug for Probe {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Probe")
    }
}

impl Socket<'_> {
    pub fn connect(&self, to: SocketAddr) -> Result<()> {
        self.probe.call(Call::Connect(self.fd, to))
    }

    /// Connects through io_uring.
    pub fn connect_by_ring(&self, to: SocketAddr) -> Result<()> {
        self.probe.call(Call::ConnectByRing(self.fd, to))
    }

    /// Connects to `AF_UNSPEC`, after which the socket can be connected again.
    pub fn disconnect(&self) -> Result<()> {
        self.probe.call(Call::Disconnect(self.fd))
    }

    pub fn bind(&self, at: SocketAddr) -> Result<()> {
        self.probe.call(Call::Bind(self.fd, at))
    }

    pub fn listen(&self) -> Result<()> {
        self.probe.call(Call::Listen(self.fd))
    }

    pub fn accept(&self) -> Result<Self> {
        let fd = self.probe.call(Call::Accept(self.fd))?;
        Ok(Self { probe: self.probe, fd })
    }

    /// The same socket, for the test to use itself.
    pub fn share(&self) -> OwnedFd {
        use rustix::process::{Pid, PidfdFlags, PidfdGetfdFlags, pidfd_getfd, pidfd_open};
        let process = Pid::from_raw(self.probe.pid() as i32).expect("a process");
        let process = pidfd_open(process, PidfdFlags::empty()).expect("the probe runs");
        pidfd_getfd(process, self.fd, PidfdGetfdFlags::empty()).expect("a probe with no wrapper")
    }

    pub fn address(&self) -> SocketAddr {
        self.probe.call(Call::Address(self.fd)).expect("an address")
    }

    /// Sets an option by a 32-bit system call.
    pub fn set_32(&self, level: i32, option: i32, value: &[u8]) -> Result<()> {
        self.probe.call(Call::Set32(self.fd, level, option, value.to_vec()))
    }

    pub fn set(&self, level: i32, option: i32, value: i32) -> Result<()> {
        self.set_bytes(level, option, &value.to_ne_bytes())
    }

    pub fn set_bytes(&self, level: i32, option: i32, value: &[u8]) -> Result<()> {
        self.probe.call(Call::Set(self.fd, level, option, value.to_vec()))
    }

    pub fn send(&self, bytes: impl AsRef<[u8]>) -> Result<()> {
        self.send_in_pieces(bytes, usize::MAX)
    }

    /// Sends with one system call for each `size` bytes.
    pub fn send_in_pieces(&self, bytes: impl AsRef<[u8]>, size: usize) -> Result<()> {
        self.probe.call(Call::Send(self.fd, bytes.as_ref().to_vec(), size))
    }

    /// Lends TCP the pages of a file.
    pub fn send_file(&self, path: &str) -> Result<()> {
        self.probe.call(Call::SendFile(self.fd, path.to_owned()))
    }

    pub fn send_to(&self, bytes: impl AsRef<[u8]>, to: SocketAddr, flags: i32) -> Result<()> {
        self.probe.call(Call::SendTo(self.fd, bytes.as_ref().to_vec(), to, flags))
    }

    /// Sends an IP packet, as it is, to the other end of the veth. For packet sockets.
    pub fn send_frame(&self, family: Family, packet: &[u8]) -> Result<()> {
        let ethertype = family.pick(libc::ETH_P_IP, libc::ETH_P_IPV6) as u16;
        self.probe.call(Call::SendFrame(self.fd, ethertype, packet.to_vec()))
    }

    /// One read, of at most `limit` bytes.
    pub fn receive(&self, limit: usize) -> Result<Vec<u8>> {
        self.probe.call(Call::Receive(self.fd, limit))
    }

    /// Reads exactly `bytes`. An early end counts as a reset.
    pub fn expect(&self, bytes: impl AsRef<[u8]>) -> Result<()> {
        let mut left = bytes.as_ref();
        while !left.is_empty() {
            let received = self.receive(left.len())?;
            if received.is_empty() {
                return Err(Errno(libc::ECONNRESET));
            }
            left = left.strip_prefix(&received[..]).expect("the bytes that were sent");
        }
        Ok(())
    }

    /// Sends `bytes` to an echo server, and reads them back.
    pub fn echo(&self, bytes: impl AsRef<[u8]>) -> Result<()> {
        self.send(&bytes)?;
        self.expect(bytes)
    }
}

impl Drop for Socket<'_> {
    fn drop(&mut self) {
        if !std::thread::panicking() {
            let _: Result<()> = self.probe.call(Call::Close(self.fd));
        }
    }
}
