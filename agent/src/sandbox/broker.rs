//! Unix sockets on a kernel that cannot tell them apart.
//!
//! The command never holds a Unix socket that is not connected, so nothing that it races or rewrites
//! leads to an outside one. seccomp hands `socket` to init, which answers with one end of a dead
//! pair. On `connect` to one of the sandbox's own listeners, init connects and swaps the result in.
//! These sockets get numbers from a small range, so that other calls of `connect` never come here.

use std::ffi::OsStr;
use std::fs;
use std::io::{self, IoSliceMut};
use std::ops::Range;
use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use libc::{c_int, seccomp_notif};
use nix::sys::uio::{RemoteIoVec, process_vm_readv};
use nix::unistd::Pid;
use rustix::event::{PollFd, PollFlags, poll};
use rustix::fs::{Mode, OFlags, ResolveFlags, Stat};
use rustix::io::{Errno, Result, retry_on_intr};
use rustix::net::{self, AddressFamily, SocketAddrUnix, SocketFlags, SocketType};
use rustix::process::{Resource, getrlimit};

use super::channel::{Channel, Report};
use super::sys;

/// The highest eighth of the descriptors that the command may have and `select` can take.
pub fn numbers() -> Range<RawFd> {
    let limit = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
    let end = limit.min(libc::FD_SETSIZE as u64) as RawFd;
    end - end / 8..end
}

pub struct Broker {
    /// The command sends its filter's listener here.
    pub command: Channel,
    /// The sockets that may be reached, by paths that the command cannot change.
    pub open: Vec<PathBuf>,
}

enum Answer {
    /// The kernel carries the call out. That is safe whatever its arguments have become.
    Pass,
    Done,
    /// The call has returned already, with a new descriptor.
    Given,
}

impl Broker {
    /// Serves on a thread, since a path can lead to a file system that hangs.
    pub fn start(self, run: Channel) -> io::Result<()> {
        let serve = move || {
            if let Ok(Some(((), Some(listener)))) = self.command.receive() {
                self.serve(&listener, run);
            }
        };
        std::thread::Builder::new().spawn(serve).map(drop)
    }

    fn serve(&self, listener: &OwnedFd, run: Channel) {
        let mut untold = Some(run);
        let mut fds = [PollFd::new(listener, PollFlags::IN)];
        while retry_on_intr(|| poll(&mut fds, None)).is_ok()
            && !fds[0].revents().contains(PollFlags::HUP)
        {
            // Its caller may have been killed meanwhile.
            let Ok(call) = sys::receive_call(listener) else { continue };
            let answer = match i64::from(call.data.nr) {
                libc::SYS_socket => placeholder(listener, &call),
                number => match unix_path(&call) {
                    None => Ok(Answer::Pass),
                    Some(path) if number == libc::SYS_connect => {
                        self.connect(listener, &call, &path)
                    }
                    Some(_) => {
                        untold.take().map(|run| run.send(&Report::CannotListen, None));
                        Err(Errno::AFNOSUPPORT)
                    }
                },
            };
            let (error, flags) = match answer {
                Ok(Answer::Given) => continue,
                Ok(Answer::Done) => (0, 0),
                Ok(Answer::Pass) => (0, libc::SECCOMP_USER_NOTIF_FLAG_CONTINUE as u32),
                Err(error) => (-error.raw_os_error(), 0),
            };
            let answer = libc::seccomp_notif_resp { id: call.id, val: 0, error, flags };
            let _ = sys::answer_call(listener, answer);
        }
    }

    fn connect(&self, listener: &OwnedFd, call: &seccomp_notif, path: &Path) -> Result<Answer> {
        let number = call.data.args[0] as RawFd;
        let flags = flags_of(call, number).ok_or(Errno::BADF)?;
        // An abstract name.
        if path.is_empty() {
            return Err(Errno::ACCESS);
        }
        let (how, none) = (OFlags::PATH | OFlags::CLOEXEC, Mode::empty());
        let directory = rustix::fs::open(format!("/proc/{}/cwd", call.pid), how, none)?;
        // `/proc/self/fd` would be init's own.
        let target = rustix::fs::openat2(directory, path, how, none, ResolveFlags::NO_MAGICLINKS)?;
        let identity = |stat: Stat| (stat.st_dev, stat.st_ino);
        let wanted = identity(rustix::fs::fstat(&target)?);
        // Looked up each time, since a daemon that restarts makes its socket anew.
        if !self.open.iter().any(|open| rustix::fs::lstat(open).map(identity) == Ok(wanted)) {
            return Err(Errno::ACCESS);
        }
        let eager = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
        let socket = net::socket_with(AddressFamily::UNIX, SocketType::STREAM, eager, None)?;
        let compared = SocketAddrUnix::new(format!("/proc/self/fd/{}", target.as_raw_fd()))?;
        net::connect(&socket, &compared)?;
        give(listener, call, &socket, number, flags, 0).map(|()| Answer::Done)
    }
}

fn placeholder(listener: &OwnedFd, call: &seccomp_notif) -> Result<Answer> {
    let kind = call.data.args[1] as c_int;
    if kind & !(libc::SOCK_CLOEXEC | libc::SOCK_NONBLOCK) != libc::SOCK_STREAM {
        return Err(Errno::AFNOSUPPORT);
    }
    // The kernel would replace a descriptor that another thread has just opened. It hands out the
    // lowest number first, so the highest is safe while many below it are free.
    let is_free = |number: &RawFd| matches!(fs::exists(about(call, *number)), Ok(false));
    let mut free = numbers().rev().filter(is_free);
    let number = free.next().filter(|_| free.nth(numbers().len() / 4).is_some());
    let (socket, _) =
        net::socketpair(AddressFamily::UNIX, SocketType::STREAM, SocketFlags::CLOEXEC, None)?;
    let returns = libc::SECCOMP_ADDFD_FLAG_SEND as u32;
    give(listener, call, &socket, number.ok_or(Errno::MFILE)?, kind, returns)?;
    Ok(Answer::Given)
}

/// Makes `socket` the caller's descriptor `number`, with its `O_NONBLOCK` and `O_CLOEXEC` from `flags`.
fn give(
    listener: &OwnedFd,
    call: &seccomp_notif,
    socket: &OwnedFd,
    number: RawFd,
    flags: c_int,
    how: u32,
) -> Result<()> {
    rustix::io::ioctl_fionbio(socket, flags & libc::O_NONBLOCK != 0)?;
    let gift = libc::seccomp_notif_addfd {
        id: call.id,
        flags: libc::SECCOMP_ADDFD_FLAG_SETFD as u32 | how,
        srcfd: socket.as_raw_fd() as u32,
        newfd: number as u32,
        newfd_flags: (flags & libc::O_CLOEXEC) as u32,
    };
    // It fails so if the caller has lowered its limit to below the number.
    sys::give_descriptor(listener, gift)
        .map_err(|error| if error == Errno::BADF { Errno::MFILE } else { error })
}

fn about(call: &seccomp_notif, number: RawFd) -> String {
    format!("/proc/{}/fdinfo/{number}", call.pid)
}

fn flags_of(call: &seccomp_notif, number: RawFd) -> Option<c_int> {
    let text = fs::read_to_string(about(call, number)).ok()?;
    c_int::from_str_radix(text.lines().find_map(|line| line.strip_prefix("flags:"))?.trim(), 8).ok()
}

/// The path in the call's address, if that is a Unix one.
fn unix_path(call: &seccomp_notif) -> Option<PathBuf> {
    let mut address = [0; size_of::<libc::sockaddr_un>()];
    let len = address.len().min(call.data.args[2] as u32 as usize);
    let remote = RemoteIoVec { base: call.data.args[1] as usize, len };
    let caller = Pid::from_raw(call.pid as i32);
    let read = process_vm_readv(caller, &mut [IoSliceMut::new(&mut address)], &[remote]).ok()?;
    let path = address[..read].strip_prefix(&(libc::AF_UNIX as u16).to_ne_bytes())?;
    Some(OsStr::from_bytes(path.split(|&byte| byte == 0).next()?).into())
}
