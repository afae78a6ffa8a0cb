//! The system calls that would get past the cgroup's hooks or the mounts.
//!
//! Only a few calls are judged by their arguments. The kernel caches the verdict on every other
//! call, so those never run the filter.

use std::collections::BTreeMap;
use std::ffi::c_int;

use anyhow::Result;
use seccompiler::SeccompCmpOp::{self, Eq, Ge, Lt, MaskedEq, Ne};
use seccompiler::{
    BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCondition, SeccompFilter, SeccompRule,
    sock_filter,
};

use super::landlock::SCOPES_SIGNALS;
use super::{broker, sys};

/// Calls whose users fall back to older ones when told that the kernel lacks them.
const ABSENT: [i64; 9] = [
    // Its flags are out of a filter's reach, and CLONE_INTO_CGROUP leaves the cgroup.
    libc::SYS_clone3,
    // A ring makes sockets and sets options without any of the calls below.
    libc::SYS_io_uring_setup,
    libc::SYS_io_uring_enter,
    libc::SYS_io_uring_register,
    // Sends pages that the sender can still change after they were checked.
    libc::SYS_vmsplice,
    // Keyrings are shared with the user's other processes, and `request_key` starts a helper.
    libc::SYS_add_key,
    libc::SYS_keyctl,
    libc::SYS_request_key,
    SYS_OPEN_TREE_ATTR,
];
const SYS_OPEN_TREE_ATTR: i64 = 467;

/// A nested user namespace grants capabilities, with which these would get around the view.
const FORBIDDEN: [i64; 11] = [
    libc::SYS_bpf,
    libc::SYS_fsmount,
    libc::SYS_fsopen,
    libc::SYS_fspick,
    libc::SYS_mount,
    libc::SYS_mount_setattr,
    libc::SYS_move_mount,
    libc::SYS_open_by_handle_at,
    libc::SYS_open_tree,
    libc::SYS_pivot_root,
    libc::SYS_umount2,
];

/// Requests that type into the terminal, now or at the person's next key press.
const TERMINAL_REQUESTS: [c_int; 8] = [
    libc::TIOCSTI as c_int,
    libc::TIOCLINUX as c_int,
    libc::TIOCSETD as c_int,
    0x4b47, // KDSKBENT
    0x4b49, // KDSKBSENT
    0x4b4b, // KDSKBDIACR
    0x4b4d, // KDSETKEYCODE
    0x4bfb, // KDSKBDIACRUC
];

/// Joining a group has the kernel send a report of its own, which no cgroup hook sees.
/// Zero-copy sends pages that the sender can still change.
const SOCKET_OPTIONS: [(c_int, c_int); 11] = [
    (libc::SOL_IP, libc::IP_ADD_MEMBERSHIP),
    (libc::SOL_IP, libc::IP_ADD_SOURCE_MEMBERSHIP),
    (libc::SOL_IP, libc::MCAST_JOIN_GROUP),
    (libc::SOL_IP, libc::MCAST_JOIN_SOURCE_GROUP),
    (libc::SOL_IPV6, libc::IPV6_ADD_MEMBERSHIP),
    (libc::SOL_IPV6, libc::IPV6_JOIN_ANYCAST),
    (libc::SOL_IPV6, libc::MCAST_JOIN_GROUP),
    (libc::SOL_IPV6, libc::MCAST_JOIN_SOURCE_GROUP),
    (libc::SOL_SOCKET, 60), // SO_ZEROCOPY
    // Source routes would send a packet first to a host other than its destination.
    (libc::SOL_IPV6, libc::IPV6_RTHDR),
    (libc::SOL_IPV6, libc::IPV6_2292RTHDR),
];

/// The flags of `unshare` in Linux 6.1. A later one gives a namespace with no mounts, from which a
/// covered file can be removed.
const UNSHARE_FLAGS: c_int = libc::CLONE_VM
    | libc::CLONE_FS
    | libc::CLONE_FILES
    | libc::CLONE_SIGHAND
    | libc::CLONE_THREAD
    | libc::CLONE_SYSVSEM
    | libc::CLONE_NEWNS
    | libc::CLONE_NEWCGROUP
    | libc::CLONE_NEWUTS
    | libc::CLONE_NEWIPC
    | libc::CLONE_NEWUSER
    | libc::CLONE_NEWPID
    | libc::CLONE_NEWNET
    | libc::CLONE_NEWTIME;

/// `run` cannot block these: the C library keeps the last two for itself.
const FATAL_SIGNALS: [c_int; 3] = [libc::SIGKILL, 32, 33];

const FAMILIES: [c_int; 4] = [libc::AF_INET, libc::AF_INET6, libc::AF_UNIX, libc::AF_NETLINK];

/// These talk to the kernel alone; some others reach any process.
const NETLINK_PROTOCOLS: [c_int; 3] =
    [libc::NETLINK_ROUTE, libc::NETLINK_SOCK_DIAG, libc::NETLINK_KOBJECT_UEVENT];

type Rules = BTreeMap<i64, Vec<SeccompRule>>;

/// Which Unix sockets the command can make, besides connected pairs.
#[derive(Clone, Copy, PartialEq)]
pub enum Unix {
    /// The kernel keeps them from outside ones.
    Any,
    /// Those that [`broker`] gives it.
    Brokered,
    None,
}

pub fn filter(unix: Unix) -> Result<BpfProgram> {
    let always = |calls: &[i64]| calls.iter().map(|&call| (call, Vec::new())).collect::<Rules>();

    let mut forbidden = always(&FORBIDDEN);
    let requests = TERMINAL_REQUESTS.map(|request| rule([(1, Eq, request)]));
    forbidden.insert(libc::SYS_ioctl, requests.into_iter().collect::<Result<_>>()?);
    let options = SOCKET_OPTIONS.map(|(level, name)| rule([(1, Eq, level), (2, Eq, name)]));
    forbidden.insert(libc::SYS_setsockopt, options.into_iter().collect::<Result<_>>()?);

    let unknown = (0..c_int::BITS).map(|bit| 1 << bit).filter(|flag| flag & UNSHARE_FLAGS == 0);
    let unknown = unknown.map(|flag: c_int| rule([(0, MaskedEq((flag as u32).into()), flag)]));
    forbidden.insert(libc::SYS_unshare, unknown.collect::<Result<_>>()?);
    if sys::landlock_version() < SCOPES_SIGNALS {
        // `run` is in the command's process group, and has to live to review the files.
        let to_group = FATAL_SIGNALS.map(|signal| rule([(0, Eq, 0), (1, Eq, signal)]));
        forbidden.insert(libc::SYS_kill, to_group.into_iter().collect::<Result<_>>()?);
    }

    let other_netlink = NETLINK_PROTOCOLS.map(|protocol| (2, Ne, protocol));
    let mut sockets = vec![
        rule(FAMILIES.map(|family| (0, Ne, family)))?,
        rule(other_netlink.into_iter().chain([(0, Eq, libc::AF_NETLINK)]))?,
    ];
    let mut pairs = vec![rule([(0, Ne, libc::AF_UNIX)])?];
    let mut handed_over = Rules::new();
    match unix {
        Unix::Any => {}
        Unix::None => sockets.push(rule([(0, Eq, libc::AF_UNIX)])?),
        Unix::Brokered => {
            handed_over.insert(libc::SYS_socket, vec![rule([(0, Eq, libc::AF_UNIX)])?]);
            let numbers = broker::numbers();
            for call in [libc::SYS_bind, libc::SYS_connect] {
                handed_over
                    .insert(call, vec![rule([(0, Ge, numbers.start), (0, Lt, numbers.end)])?]);
            }
            // If init's listener were ever closed, a later filter's could let those calls through.
            let listens = libc::SECCOMP_FILTER_FLAG_NEW_LISTENER;
            forbidden
                .insert(libc::SYS_seccomp, vec![rule([(1, MaskedEq(listens), listens as c_int)])?]);
        }
    }
    if unix != Unix::Any {
        // One of a datagram pair can still send to any address.
        for kind in [libc::SOCK_DGRAM, libc::SOCK_RAW] {
            pairs.push(rule([(1, MaskedEq(0xf), kind)])?);
        }
    }
    let unsupported = Rules::from([(libc::SYS_socket, sockets), (libc::SYS_socketpair, pairs)]);

    let mut program = refuse_x32();
    let refuse = |errno: c_int| libc::SECCOMP_RET_ERRNO | errno as u32;
    let stages = [
        (always(&ABSENT), refuse(libc::ENOSYS)),
        (forbidden, refuse(libc::EPERM)),
        (unsupported, refuse(libc::EAFNOSUPPORT)),
        (handed_over, libc::SECCOMP_RET_USER_NOTIF),
    ];
    for (rules, verdict) in stages.into_iter().filter(|(rules, _)| !rules.is_empty()) {
        // A call through another architecture's table ends the process.
        let architecture = std::env::consts::ARCH.try_into()?;
        // seccompiler cannot name every verdict, so one stands in for them all.
        let next =
            SeccompFilter::new(rules, SeccompAction::Allow, SeccompAction::Trap, architecture)?;
        let mut next = BpfProgram::try_from(next)?;
        let stand_in = instruction(libc::BPF_RET, libc::SECCOMP_RET_TRAP);
        next.iter_mut().filter(|step| **step == stand_in).for_each(|step| step.k = verdict);
        append(&mut program, next);
    }
    Ok(program)
}

/// Matches when all of `(argument, comparison, value)` hold. The kernel reads only the low half of
/// these arguments, so the filter must too.
fn rule(conditions: impl IntoIterator<Item = (u8, SeccompCmpOp, c_int)>) -> Result<SeccompRule> {
    let conditions = conditions.into_iter().map(|(argument, comparison, value)| {
        SeccompCondition::new(argument, SeccompCmpArgLen::Dword, comparison, value as u64)
    });
    Ok(SeccompRule::new(conditions.collect::<Result<_, _>>()?)?)
}

/// The x32 ABI shares x86-64's architecture tag, and offers each call again under a high number.
fn refuse_x32() -> BpfProgram {
    const X32_CALLS: u32 = 0x4000_0000;
    vec![
        instruction(libc::BPF_LD | libc::BPF_W | libc::BPF_ABS, 0),
        sock_filter { jf: 1, ..instruction(libc::BPF_JMP | libc::BPF_JGE, X32_CALLS) },
        instruction(libc::BPF_RET, libc::SECCOMP_RET_ERRNO | libc::ENOSYS as u32),
    ]
}

/// Has `next` judge whatever `program` allows. One filter is quicker to install than several.
fn append(program: &mut BpfProgram, next: BpfProgram) {
    let allow = instruction(libc::BPF_RET, libc::SECCOMP_RET_ALLOW);
    for (distance, step) in (0..).zip(program.iter_mut().rev()) {
        if *step == allow {
            *step = instruction(libc::BPF_JMP | libc::BPF_JA, distance);
        }
    }
    program.extend(next);
}

fn instruction(code: u32, k: u32) -> sock_filter {
    sock_filter { code: code as u16, jt: 0, jf: 0, k }
}

#[cfg(test)]
mod tests {
    use std::net::{Ipv4Addr, UdpSocket};

    use rustix::io::Errno;
    use rustix::net::{AddressFamily, SocketFlags, SocketType, socket, socketpair};

    use super::Unix;

    /// A filter binds only the thread that installs it.
    fn filtered(unix: Unix, test: fn()) {
        let thread = std::thread::spawn(move || {
            rustix::thread::set_no_new_privs(true).unwrap();
            crate::sandbox::sys::install_filter(&super::filter(unix).unwrap()).unwrap();
            test();
        });
        thread.join().unwrap();
    }

    #[test]
    fn with_no_broker_there_are_only_connected_pairs() {
        filtered(Unix::None, || {
            let pair =
                |kind| socketpair(AddressFamily::UNIX, kind, SocketFlags::CLOEXEC, None).map(drop);
            assert_eq!(
                socket(AddressFamily::UNIX, SocketType::STREAM, None).map(drop),
                Err(Errno::AFNOSUPPORT)
            );
            assert_eq!(pair(SocketType::DGRAM), Err(Errno::AFNOSUPPORT));
            assert_eq!(pair(SocketType::STREAM), Ok(()));
        });
    }

    #[test]
    fn unshare_takes_only_known_flags() {
        filtered(Unix::Any, || {
            let unshare =
                |flags| nix::sched::unshare(nix::sched::CloneFlags::from_bits_retain(flags));
            assert_eq!(unshare(libc::CLONE_FS), Ok(()));
            assert_eq!(unshare(libc::CLONE_FS | 0x10_0000), Err(nix::Error::EPERM));
        });
    }

    #[test]
    fn sockets_that_no_hook_sees_are_refused() {
        filtered(Unix::Any, || {
            for family in [AddressFamily::VSOCK, AddressFamily::PACKET, AddressFamily::BLUETOOTH] {
                assert_eq!(
                    socket(family, SocketType::DGRAM, None).map(drop),
                    Err(Errno::AFNOSUPPORT)
                );
            }
            socket(AddressFamily::UNIX, SocketType::STREAM, None).unwrap();
            // Loopback is no group, so with no filter this would fail in another way.
            let (socket, here) = (UdpSocket::bind("127.0.0.1:0").unwrap(), Ipv4Addr::LOCALHOST);
            assert_eq!(
                socket.join_multicast_v4(&here, &here).unwrap_err().raw_os_error(),
                Some(libc::EPERM)
            );
        });
    }
}
