//! The size of segments to a client that nftables has redirected.

use std::io;
use std::os::fd::BorrowedFd;

use crate::sys::set_tcp_option;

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
    set_tcp_option(client, libc::TCP_REPAIR, &[REPAIR_ON])?;
    // This fails for a client that has finished sending, which is then only slower.
    set_tcp_option(client, libc::TCP_REPAIR_OPTIONS, &LARGEST).ok();
    set_tcp_option(client, libc::TCP_REPAIR, &[REPAIR_OFF])
}
