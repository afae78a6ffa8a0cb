//! The part of `doctor` that tries the firewall out.

use std::io::{self, Write};
use std::net::{Ipv4Addr, TcpListener, TcpStream, UdpSocket};
use std::process::{Command, ExitCode, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, ensure};

use crate::control;
use crate::events::{self, Event};
use crate::policy::Reason;

const HERE: Ipv4Addr = Ipv4Addr::LOCALHOST;
/// Asks for the address of `doctor.invalid`.
const QUERY: &[u8] = b"\0\x01\x01\0\0\x01\0\0\0\0\0\0\x06doctor\x07invalid\0\0\x01\0\x01";

/// Runs [`probe`] in a real sandbox, and looks at what reached the listeners outside.
pub fn in_a_sandbox() -> Result<String> {
    let (allowed, closed) = (TcpListener::bind((HERE, 0))?, TcpListener::bind((HERE, 0))?);
    let udp = UdpSocket::bind((HERE, 0))?;
    let ports = [allowed.local_addr()?, closed.local_addr()?, udp.local_addr()?]
        .map(|at| at.port().to_string());
    let output = Command::new(std::env::current_exe()?)
        .args(["run", "--policy", "/dev/null", "--allow", &format!("{HERE}:{}", ports[0]), "--"])
        .args(["/proc/self/exe", "doctor", "--probe"])
        .args(&ports)
        // It exists everywhere, and holds nothing that a sandbox could spoil.
        .current_dir("/dev/shm")
        .stdin(Stdio::null())
        .output()
        .context("cannot start `egresswall run`")?;
    // With nothing from the probe, it never ran, and `run` says why.
    let cause = if output.stdout.is_empty() { &output.stderr } else { &output.stdout };
    ensure!(
        output.status.success(),
        "{}",
        String::from_utf8_lossy(cause).trim().replace('\n', " ")
    );

    allowed
        .set_nonblocking(true)
        .and(closed.set_nonblocking(true))
        .and(udp.set_nonblocking(true))?;
    ensure!(closed.accept().is_err(), "a connection that no rule allows got through");
    ensure!(udp.recv(&mut [0]).is_err(), "a datagram that no rule allows got through");
    let events: Vec<_> = events::read(&output.stdout[..]).collect::<io::Result<_>>()?;
    let count = |reason| events.iter().filter(|event| event.reason == Some(reason)).count();
    // A host policy may close the port that we asked to have open.
    let is_capped = count(Reason::DeniedByRule) != 0;
    ensure!(is_capped || allowed.accept().is_ok(), "an allowed connection did not arrive");
    ensure!(is_capped || count(Reason::LoopbackNotAllowed) >= 2, "a refusal was not explained");
    ensure!(is_capped || count(Reason::NameNotAllowed) == 1, "a refused lookup was not explained");
    Ok("TCP, UDP and DNS that no rule allows were refused at once, and explained".into())
}

/// Tries the one loopback address that a namespace's table always refuses, and then the resolver.
pub fn in_this_namespace() -> Result<String> {
    const DISCARD: u16 = 9;
    let sent =
        UdpSocket::bind((HERE, 0))?.send_to(b"x", (crate::datapath::DOCKER_RESOLVER, DISCARD));
    ensure!(
        sent.is_err_and(|error| error.kind() == io::ErrorKind::PermissionDenied),
        "nothing guards this namespace. As root, start `egresswall daemon`, and run \
         `egresswall attach --policy FILE --this-namespace`"
    );
    let socket = UdpSocket::bind((HERE, 0))?;
    socket.set_read_timeout(Some(Duration::from_secs(5)))?;
    let asked = socket.send_to(QUERY, (HERE, 53)).and_then(|_| socket.recv(&mut [0; 512]));
    asked.context(
        "the namespace is closed, and no name resolves. Start `egresswall daemon` again",
    )?;
    Ok("the table refused a datagram at once, and the resolver answered".into())
}

/// Prints the sandbox's events, or what went wrong. Standard error is shared with `run`.
pub fn probe(allowed: u16, closed: u16, udp: u16) -> Result<ExitCode> {
    let (output, status) = match try_ports(allowed, closed, udp) {
        Ok(events) => (events.iter().flat_map(Event::to_line).collect(), ExitCode::SUCCESS),
        Err(error) => (format!("{error:#}").into_bytes(), ExitCode::FAILURE),
    };
    io::stdout().write_all(&output)?;
    Ok(status)
}

fn try_ports(allowed: u16, closed: u16, udp: u16) -> Result<Vec<Event>> {
    const PATIENCE: Duration = Duration::from_secs(5);
    TcpStream::connect_timeout(&(HERE, allowed).into(), PATIENCE).ok();
    let refusal = TcpStream::connect_timeout(&(HERE, closed).into(), PATIENCE).err();
    let refusal = refusal.map(|error| error.kind());
    ensure!(
        refusal == Some(io::ErrorKind::ConnectionRefused),
        "a connection was not refused at once"
    );
    ensure!(
        UdpSocket::bind((HERE, 0))?.send_to(b"x", (HERE, udp)).is_err(),
        "a datagram was not refused"
    );

    let (socket, mut reply) = (UdpSocket::bind((HERE, 0))?, [0; 512]);
    socket.set_read_timeout(Some(PATIENCE))?;
    let asked = socket.send_to(QUERY, (HERE, 53)).and_then(|_| socket.recv(&mut reply));
    asked.context("the sandbox's resolver does not answer. A firewall may be blocking loopback")?;
    ensure!(reply[3] & 15 == 3, "a name that no rule allows was not refused");

    let path = control::own_events().context("this is not a sandbox")?;
    control::Feed::of_file(&path)?.read()
}
