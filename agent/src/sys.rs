//! Calls on this process, and on its sockets, that no library offers in a safe form.
#![allow(unsafe_code)]

use std::ffi::{CStr, OsStr};
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;

use nix::errno::Errno;
use nix::sys::signal::{SigSet, Signal};
use nix::unistd::{ForkResult, Pid};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

/// The child's id in the parent, and none in the child. The process must have one thread.
pub fn fork() -> io::Result<Option<Pid>> {
    // SAFETY: with one thread no lock is held across the call.
    Ok(match unsafe { nix::unistd::fork() }? {
        ForkResult::Parent { child } => Some(child),
        ForkResult::Child => None,
    })
}

/// Has a command start with no signal blocked, and be ended if the calling thread ends first.
pub fn end_with_caller(command: &mut Command) {
    // SAFETY: the closure only makes system calls.
    unsafe {
        command.pre_exec(|| {
            SigSet::empty().thread_set_mask()?;
            Ok(nix::sys::prctl::set_pdeathsig(Signal::SIGTERM)?)
        });
    }
}

/// The path that was given to `execve`, which unlike the first argument is not up to the caller.
pub fn started_as() -> Option<&'static Path> {
    // SAFETY: the kernel puts a terminated string there, which lasts as long as the process.
    let path = unsafe {
        let path = libc::getauxval(libc::AT_EXECFN) as *const libc::c_char;
        (!path.is_null()).then(|| CStr::from_ptr(path))?
    };
    Some(Path::new(OsStr::from_bytes(path.to_bytes())))
}

pub fn close_inherited(fd: i32) {
    // SAFETY: our own descriptors are all close-on-exec, so nothing here owns one that is not.
    unsafe {
        if libc::fcntl(fd, libc::F_GETFD) == 0 {
            libc::close(fd);
        }
    }
}

/// The descriptors that systemd has passed, by name. Call it once, before any file is opened.
pub fn passed_by_systemd() -> impl Iterator<Item = (String, OwnedFd)> {
    let passed = sd_notify::listen_fds_with_names().into_iter().flatten();
    // SAFETY: they are this process's, and nothing else takes them.
    passed.map(|(fd, name)| (name, unsafe { OwnedFd::from_raw_fd(fd) }))
}

pub fn watch_for_input(fd: OwnedFd) -> io::Result<AsyncFd<OwnedFd>> {
    // SAFETY: it owns the descriptor, which so stays open and the same.
    Ok(unsafe { AsyncFd::register_with_interest(fd, Interest::READABLE) }?)
}

/// Gives the calling thread the lowest real-time priority.
pub fn run_in_real_time() -> nix::Result<()> {
    let lowest = libc::sched_param { sched_priority: 1 };
    // SAFETY: the parameters outlive the call.
    Errno::result(unsafe { libc::sched_setscheduler(0, libc::SCHED_FIFO, &raw const lowest) })
        .map(drop)
}

/// Sets whether the calling thread waits for its turn when it is woken. Any other policy is kept.
pub fn set_batch_scheduling(is_batch: bool) {
    let (usual, batch) = (libc::SCHED_OTHER, libc::SCHED_BATCH);
    let (from, to) = if is_batch { (usual, batch) } else { (batch, usual) };
    let none = libc::sched_param { sched_priority: 0 };
    // SAFETY: the parameters outlive the call.
    unsafe {
        if libc::sched_getscheduler(0) == from {
            libc::sched_setscheduler(0, to, &raw const none);
        }
    }
}

/// Has all threads allocate from one heap. Call it while there is one thread.
pub fn share_heap() {
    #[cfg(target_env = "gnu")]
    // SAFETY: it takes no pointer, and no other thread runs yet.
    unsafe {
        libc::mallopt(libc::M_ARENA_MAX, 1)
    };
}

/// Gives freed memory back to the kernel.
pub fn trim_heap() {
    #[cfg(target_env = "gnu")]
    // SAFETY: it takes no pointer.
    unsafe {
        libc::malloc_trim(0)
    };
}

/// How many datagrams the kernel has had no room for, in all.
pub fn drops(socket: BorrowedFd<'_>) -> Option<u32> {
    let mut figures = [0_u32; libc::SK_MEMINFO_DROPS as usize + 1];
    let (fd, mut size) = (socket.as_raw_fd(), size_of_val(&figures) as u32);
    let to = figures.as_mut_ptr().cast();
    // SAFETY: the kernel writes at most `size` bytes there.
    let code =
        unsafe { libc::getsockopt(fd, libc::SOL_SOCKET, libc::SO_MEMINFO, to, &raw mut size) };
    figures.last().copied().filter(|_| code == 0)
}

pub fn set_tcp_option(socket: BorrowedFd<'_>, option: i32, value: &[i32]) -> io::Result<()> {
    let (fd, from, size) = (socket.as_raw_fd(), value.as_ptr().cast(), size_of_val(value) as u32);
    // SAFETY: the size is that of the value.
    let code = unsafe { libc::setsockopt(fd, libc::IPPROTO_TCP, option, from, size) };
    Ok(Errno::result(code).map(drop)?)
}
