//! The commands of the `bpf` system call that aya lacks.

#![allow(unsafe_code)]

use std::ffi::CString;
use std::io;
use std::os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

const OBJ_PIN: libc::c_long = 6;
const OBJ_GET: libc::c_long = 7;
const PROG_QUERY: libc::c_long = 16;
const LINK_CREATE: libc::c_long = 28;
const LINK_UPDATE: libc::c_long = 29;
const LINK_DETACH: libc::c_long = 34;

/// # Safety
///
/// The words must be the start of the command's attributes, with every pointer in them valid.
unsafe fn bpf<T, const N: usize>(
    command: libc::c_long,
    attributes: &mut [T; N],
) -> io::Result<i32> {
    // SAFETY: the size is that of the attributes, and the caller vouches for the rest.
    match unsafe {
        libc::syscall(libc::SYS_bpf, command, attributes.as_mut_ptr(), size_of_val(attributes))
    } {
        -1 => Err(io::Error::last_os_error()),
        result => Ok(result as i32),
    }
}

fn open(pin: &Path) -> io::Result<OwnedFd> {
    let path = CString::new(pin.as_os_str().as_bytes())?;
    // SAFETY: the path outlives the call, which returns a new descriptor.
    Ok(unsafe { OwnedFd::from_raw_fd(bpf(OBJ_GET, &mut [path.as_ptr() as u64, 0])?) })
}

/// Attaches a program to a cgroup's `setsockopt`, and pins the link. aya cannot pin one of this kind.
pub fn link_setsockopt(program: impl AsFd, cgroup: impl AsFd, pin: &Path) -> io::Result<()> {
    const SETSOCKOPT: i32 = 22;
    let path = CString::new(pin.as_os_str().as_bytes())?;
    let mut link = [program.as_fd().as_raw_fd(), cgroup.as_fd().as_raw_fd(), SETSOCKOPT, 0];
    // SAFETY: there is no pointer, and the call returns a new descriptor.
    let link = unsafe { OwnedFd::from_raw_fd(bpf(LINK_CREATE, &mut link)?) };
    // SAFETY: the path outlives the call.
    unsafe { bpf(OBJ_PIN, &mut [path.as_ptr() as u64, link.as_raw_fd() as u64]) }.map(drop)
}

/// Takes a pinned link's program off now. Unpinning does that too, but only some time later.
pub fn detach(pin: &Path) -> io::Result<()> {
    let link = open(pin)?;
    // SAFETY: there is no pointer.
    unsafe { bpf(LINK_DETACH, &mut [link.as_raw_fd()]) }.map(drop)
}

/// Puts a program in the place of a pinned link's, in one step.
pub fn replace(pin: &Path, program: impl AsFd) -> io::Result<()> {
    let link = open(pin)?;
    // SAFETY: there is no pointer.
    unsafe { bpf(LINK_UPDATE, &mut [link.as_raw_fd(), program.as_fd().as_raw_fd(), 0, 0]) }
        .map(drop)
}

/// How many programs that can refuse traffic or devices apply to a cgroup.
pub fn restrictions(cgroup: impl AsFd) -> io::Result<i32> {
    /// Ingress, egress, socket creation, devices, and bind and connect for both IP versions.
    const HOOKS: [i32; 8] = [0, 1, 2, 6, 8, 9, 10, 11];
    const EFFECTIVE: i32 = 1;
    const COUNT: usize = 6;
    let count = |hook| {
        // Room for all that any kernel writes back.
        let mut query = [0; 16];
        query[..3].copy_from_slice(&[cgroup.as_fd().as_raw_fd(), hook, EFFECTIVE]);
        // SAFETY: the pointers to lists are null, which asks for the count alone.
        unsafe { bpf(PROG_QUERY, &mut query) }.map(|_| query[COUNT])
    };
    HOOKS.into_iter().map(count).sum()
}
