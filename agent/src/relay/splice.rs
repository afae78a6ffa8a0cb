//! Joins two TCP sockets without copying what passes between them.

use std::cell::Cell;
use std::io;
use std::net::Shutdown;
use std::os::fd::{AsFd, OwnedFd};

use rustix::io::{Errno, read, write};
use rustix::pipe::{PIPE_BUF, PipeFlags, SpliceFlags, fcntl_setpipe_size, pipe_with, splice};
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

/// Returns once both have ended. TCP's urgent data, as in FTP, arrives as ordinary data.
pub(super) async fn join(one: &TcpStream, other: &TcpStream) -> io::Result<()> {
    tokio::try_join!(pour(one, other), pour(other, one)).map(drop)
}

async fn pour(from: &TcpStream, to: &TcpStream) -> io::Result<()> {
    loop {
        from.ready(Interest::READABLE).await?;
        let (outlet, inlet) = SPARE.take().map_or_else(new_pipe, Ok)?;
        let taken = from.try_io(Interest::READABLE, || fill(from, &inlet));
        let mut left = *taken.as_ref().unwrap_or(&0);
        super::pace::note_carried(left);
        while left != 0 {
            left -= to.async_io(Interest::WRITABLE, || Ok(shift(&outlet, to, left)?)).await?;
        }
        SPARE.set(Some((outlet, inlet)));
        match taken {
            Ok(0) => return SockRef::from(to).shutdown(Shutdown::Write),
            Err(error) if error.kind() != io::ErrorKind::WouldBlock => return Err(error),
            _ => {}
        }
    }
}

/// Moves what has arrived into an empty pipe.
fn fill(from: &TcpStream, inlet: &OwnedFd) -> io::Result<usize> {
    match shift(from, inlet, MOST) {
        // `splice` stops at urgent data as if nothing followed. Only a read gets past that.
        Ok(0) | Err(Errno::AGAIN) => {
            let mut bytes = [0; PIPE_BUF];
            let length = read(from, &mut bytes)?;
            Ok(write(inlet, &bytes[..length])?)
        }
        taken => Ok(taken?),
    }
}

fn shift(from: impl AsFd, to: impl AsFd, most: usize) -> Result<usize, Errno> {
    splice(from, None, to, None, most, SpliceFlags::NONBLOCK)
}

fn new_pipe() -> io::Result<(OwnedFd, OwnedFd)> {
    let (outlet, inlet) = pipe_with(PipeFlags::CLOEXEC | PipeFlags::NONBLOCK)?;
    // Past the user's allowance it stays small, and is only slower.
    fcntl_setpipe_size(&inlet, BUFFER).ok();
    Ok((outlet, inlet))
}
