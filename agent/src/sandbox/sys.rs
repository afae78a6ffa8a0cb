//! The system calls that have no safe wrapper.
#![allow(unsafe_code)]

use std::ffi::{OsStr, c_int};
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};
use std::sync::atomic::{AtomicBool, Ordering};

use nix::sys::signal::{SigHandler, Signal};
use nix::unistd::Pid;
use rustix::io::Errno;

static CALLER_IGNORED_SIGPIPE: AtomicBool = AtomicBool::new(false);

/// Rust ignores SIGPIPE before `main`, so the caller's choice has to be read earlier still.
#[used]
#[unsafe(link_section = ".init_array")]
static READ_SIGPIPE: extern "C" fn() = {
    extern "C" fn read() {
        CALLER_IGNORED_SIGPIPE.store(set_ignored(Signal::SIGPIPE, true), Ordering::Relaxed);
    }
    read
};

pub fn caller_ignored_sigpipe() -> bool {
    CALLER_IGNORED_SIGPIPE.load(Ordering::Relaxed)
}

/// Ignores `signal` or restores its default action, and tells whether it was ignored before.
pub fn set_ignored(signal: Signal, ignored: bool) -> bool {
    let handler = if ignored { SigHandler::SigIgn } else { SigHandler::SigDfl };
    // SAFETY: neither action runs any code in this process.
    matches!(unsafe { nix::sys::signal::signal(signal, handler) }, Ok(SigHandler::SigIgn))
}

/// `kill(2)` by number, which covers real-time signals too. A process that is gone needs no signal.
pub fn kill(pid: Pid, signal: c_int) {
    // SAFETY: takes no pointers.
    unsafe { libc::kill(pid.as_raw(), signal) };
}

/// Forks into new user, mount, PID and IPC namespaces; `None` in the child.
/// The process must have one thread.
pub fn fork_into_namespaces() -> io::Result<Option<Pid>> {
    let flags = libc::CLONE_NEWUSER
        | libc::CLONE_NEWNS
        | libc::CLONE_NEWPID
        | libc::CLONE_NEWIPC
        | libc::SIGCHLD;
    // SAFETY: with no new stack this is `fork`, and with one thread no lock is held across it.
    let pid = checked(unsafe {
        libc::syscall(libc::SYS_clone, flags as usize, 0usize, 0usize, 0usize, 0usize)
    })?;
    Ok((pid != 0).then(|| Pid::from_raw(pid as i32)))
}

/// Ends a forked process without the clean-up that belongs to its parent.
pub fn exit(status: u8) -> ! {
    // SAFETY: takes no pointers and does not return.
    unsafe { libc::_exit(status.into()) }
}

/// Sets or removes a variable. The process must have one thread.
pub fn set_variable(name: impl AsRef<OsStr>, value: Option<&OsStr>) {
    // SAFETY: no other thread can be reading the environment.
    unsafe {
        match value {
            Some(value) => std::env::set_var(name, value),
            None => std::env::remove_var(name),
        }
    }
}

/// Whether `fd` is open and survives `exec`. Rust opens none such, so it came from the caller.
pub fn is_inherited(fd: RawFd) -> bool {
    // SAFETY: takes no pointers; a closed descriptor gives -1.
    unsafe { libc::fcntl(fd, libc::F_GETFD) == 0 }
}

/// Borrows a descriptor that came from the caller.
pub fn inherited(fd: RawFd) -> BorrowedFd<'static> {
    // SAFETY: nothing in this process owns it, and only `close` below ends it, after its last use.
    unsafe { BorrowedFd::borrow_raw(fd) }
}

/// Closes a descriptor that came from the caller, or one whose owner a forked child never drops.
pub fn close(fd: RawFd) {
    // SAFETY: see above; no live owner uses it again.
    unsafe { libc::close(fd) };
}

/// Makes the inherited descriptor `target` refer to `source`.
pub fn replace(target: RawFd, source: impl AsFd) -> io::Result<()> {
    // SAFETY: `target` stays open, so every borrow of it stays valid.
    checked(unsafe { libc::dup2(source.as_fd().as_raw_fd(), target) }.into()).map(drop)
}

/// Has the kernel send this process SIGCONT whenever `pipe` becomes readable.
pub fn continue_on_input(pipe: impl AsFd) -> io::Result<()> {
    const F_SETSIG: c_int = 10;
    let settings = [
        (libc::F_SETOWN, Pid::this().as_raw()),
        (F_SETSIG, libc::SIGCONT),
        (libc::F_SETFL, libc::O_ASYNC | libc::O_NONBLOCK),
    ];
    for (setting, value) in settings {
        // SAFETY: each of these takes an integer.
        checked(unsafe { libc::fcntl(pipe.as_fd().as_raw_fd(), setting, value) }.into())?;
    }
    Ok(())
}

/// Sets `MOUNT_ATTR_*` bits on the mount that `root` is the root of.
pub fn restrict_mount(root: impl AsFd, attributes: u64, recursive: bool) -> io::Result<()> {
    let change =
        libc::mount_attr { attr_set: attributes, attr_clr: 0, propagation: 0, userns_fd: 0 };
    let flags = libc::AT_EMPTY_PATH | if recursive { libc::AT_RECURSIVE } else { 0 };
    // SAFETY: the path and `change` outlive the call, and the size is that of `change`.
    checked(unsafe {
        libc::syscall(
            libc::SYS_mount_setattr,
            root.as_fd().as_raw_fd(),
            c"".as_ptr(),
            flags,
            &raw const change,
            size_of_val(&change),
        )
    })
    .map(drop)
}

/// The kernel's Landlock version, or 0 if it has none.
pub fn landlock_version() -> u32 {
    const VERSION: u32 = 1;
    // SAFETY: this query takes a null pointer and a size of zero.
    let version =
        unsafe { libc::syscall(libc::SYS_landlock_create_ruleset, 0usize, 0usize, VERSION) };
    version.try_into().unwrap_or(0)
}

pub fn install_filter(program: &[seccompiler::sock_filter]) -> io::Result<()> {
    seccomp(program, 0).map(drop)
}

/// Gives the descriptor on which the calls arrive that the filter hands over. Once one has been
/// received, no signal that its caller handles interrupts it.
pub fn install_filter_with_listener(program: &[seccompiler::sock_filter]) -> io::Result<OwnedFd> {
    let flags =
        libc::SECCOMP_FILTER_FLAG_NEW_LISTENER | libc::SECCOMP_FILTER_FLAG_WAIT_KILLABLE_RECV;
    // SAFETY: with these flags the result is a new descriptor.
    seccomp(program, flags).map(|fd| unsafe { OwnedFd::from_raw_fd(fd as RawFd) })
}

/// Installs a filter without the speculation slow-down that some kernels tie to one.
fn seccomp(program: &[seccompiler::sock_filter], flags: libc::c_ulong) -> io::Result<libc::c_long> {
    let program = libc::sock_fprog {
        len: program.len().try_into().map_err(io::Error::other)?,
        filter: program.as_ptr().cast_mut().cast(),
    };
    // SAFETY: both `sock_filter` types have the kernel's layout, and the kernel only reads them.
    checked(unsafe {
        libc::syscall(
            libc::SYS_seccomp,
            libc::SECCOMP_SET_MODE_FILTER,
            libc::SECCOMP_FILTER_FLAG_SPEC_ALLOW | flags,
            &raw const program,
        )
    })
}

pub fn receive_call(listener: &OwnedFd) -> Result<libc::seccomp_notif, Errno> {
    let data = libc::seccomp_data { nr: 0, arch: 0, instruction_pointer: 0, args: [0; 6] };
    let call = libc::seccomp_notif { id: 0, pid: 0, flags: 0, data };
    // SAFETY: the request takes this type.
    unsafe { ask_listener(listener, libc::SECCOMP_IOCTL_NOTIF_RECV, call) }
}

pub fn answer_call(listener: &OwnedFd, answer: libc::seccomp_notif_resp) -> Result<(), Errno> {
    // SAFETY: the request takes this type.
    unsafe { ask_listener(listener, libc::SECCOMP_IOCTL_NOTIF_SEND, answer) }.map(drop)
}

pub fn give_descriptor(listener: &OwnedFd, gift: libc::seccomp_notif_addfd) -> Result<(), Errno> {
    // SAFETY: the request takes this type.
    unsafe { ask_listener(listener, libc::SECCOMP_IOCTL_NOTIF_ADDFD, gift) }.map(drop)
}

/// # Safety
/// `request` must take a pointer to a `T`.
unsafe fn ask_listener<T>(
    listener: &OwnedFd,
    request: libc::Ioctl,
    mut value: T,
) -> Result<T, Errno> {
    // SAFETY: `value` outlives the call, and the caller vouches for its type.
    match unsafe { libc::ioctl(listener.as_raw_fd(), request, &raw mut value) } {
        ..0 => Err(Errno::from_raw_os_error(nix::errno::Errno::last_raw())),
        _ => Ok(value),
    }
}

fn checked(result: libc::c_long) -> io::Result<libc::c_long> {
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(result) }
}
