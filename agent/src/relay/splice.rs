//! Joins two TCP sockets, if it can without copying what passes between them.

use std::cell::Cell;
use std::io;
use std::net::Shutdown;
use std::os::fd::{AsFd, OwnedFd};

use rustix::buffer::spare_capacity;
use rustix::pipe::{PipeFlags, SpliceFlags, fcntl_setpipe_size, pipe_with, splice};
use socket2::SockRef;
use tokio::io::Interest;
use tokio::net::TcpStream;

use super::BUFFER;

/// A pipe counts pages and not bytes, so it can take more than its size.
const MOST: usize = 4 * BUFFER;

thread_local! {
    /// An empty pipe. A connection holds one only while it has bytes on their way.
    static SPARE: Cell<Option<(OwnedFd, OwnedFd)>> = const { Cell::new(None) };
}

/// Returns once both have ended. It cannot get past TCP's urgent data, which TLS never sends.
pub(super) async fn join(one: &TcpStream, other: &TcpStream) -> io::Result<()> {
    tokio::try_join!(pour(one, other), pour(other, one)).map(drop)
}

/// The same for protocols that may send some, such as FTP's. It arrives as ordinary data.
pub(super) async fn copy(one: &TcpStream, other: &TcpStream) -> io::Result<()> {
    let pour = async |from: &TcpStream, to: &TcpStream| loop {
        // A read stops short at urgent data, and tokio's own would then wait for more to come.
        let read = || {
            let mut bytes = Vec::with_capacity(BUFFER / 2);
            rustix::io::read(from, spare_capacity(&mut bytes))?;
            Ok(bytes)
        };
        let bytes = from.async_io(Interest::READABLE, read).await?;
        if bytes.is_empty() {
            return SockRef::from(to).shutdown(Shutdown::Write);
        }
        let mut left = &bytes[..];
        while !left.is_empty() {
            left =
                &left[to.async_io(Interest::WRITABLE, || SockRef::from(to).send(left)).await?..];
        }
    };
    tokio::try_join!(pour(one, other), pour(other, one)).map(drop)
}

async fn pour(from: &TcpStream, to: &TcpStream) -> io::Result<()> {
    loop {
        from.ready(Interest::READABLE).await?;
        let (outlet, inlet) = SPARE.take().map_or_else(new_pipe, Ok)?;
        let taken = from.try_io(Interest::READABLE, || shift(from, &inlet, MOST));
        let mut left = *taken.as_ref().unwrap_or(&0);
        super::pace::note_carried(left);
        while left != 0 {
            left -= to.async_io(Interest::WRITABLE, || shift(&outlet, to, left)).await?;
        }
        SPARE.set(Some((outlet, inlet)));
        match taken {
            Ok(0) => return SockRef::from(to).shutdown(Shutdown::Write),
            Err(error) if error.kind() != io::ErrorKind::WouldBlock => return Err(error),
            _ => {}
        }
    }
}

fn shift(from: impl AsFd, to: impl AsFd, most: usize) -> io::Result<usize> {
    Ok(splice(from, None, to, None, most, SpliceFlags::NONBLOCK)?)
}

fn new_pipe() -> io::Result<(OwnedFd, OwnedFd)> {
    let (outlet, inlet) = pipe_with(PipeFlags::CLOEXEC | PipeFlags::NONBLOCK)?;
    // Past the user's allowance it stays small, and is only slower.
    fcntl_setpipe_size(&inlet, BUFFER).ok();
    Ok((outlet, inlet))
}
