//! The size of segments to a client that nftables has redirected.
#![allow(unsafe_code)]

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};

/// The kind of the TCP option for the largest segment, and the value that loopback has for IPv6.
const LARGEST: [i32; 2] = [2, 65_476];
const REPAIR_ON: i32 = 1;
/// With no window probe.
const REPAIR_OFF: i32 = -1;

/// The client chose its segments for the route that it aimed at, and is on loopback after all.
/// Raising them in its SYN would be simpler, but a table in a user namespace may not.
///
/// Call it before anything is sent.
pub fn enlarge(client: BorrowedFd<'_>) -> io::Result<()> {
    let set = |option, value: &[i32]| {
        let (fd, size) = (client.as_raw_fd(), size_of_val(value) as u32);
        // SAFETY: the size is that of the value.
        let code =
            unsafe { libc::setsockopt(fd, libc::IPPROTO_TCP, option, value.as_ptr().cast(), size) };
        nix::errno::Errno::result(code).map(drop)
    };
    set(libc::TCP_REPAIR, &[REPAIR_ON])?;
    // This fails for a client that has finished sending, which is then only slower.
    set(libc::TCP_REPAIR_OPTIONS, &LARGEST).ok();
    Ok(set(libc::TCP_REPAIR, &[REPAIR_OFF])?)
}
