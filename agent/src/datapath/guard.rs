//! One sandbox's hold on the kernel, on either back end.

use std::io;
use std::net::SocketAddr;
use std::os::fd::{BorrowedFd, RawFd};
use std::time::Duration;

use agent_common::Address;

use super::{Asker, CgroupGuard, Namespace, Surroundings};
use crate::policy::{Name, Policy, Ports};

pub enum Guard {
    Cgroup(Box<CgroupGuard>),
    Namespace(Box<Namespace>),
}

impl Guard {
    pub fn namespace(&self) -> Option<&Namespace> {
        match self {
            Self::Cgroup(_) => None,
            Self::Namespace(namespace) => Some(namespace),
        }
    }

    /// Puts a policy's address rules in force, all at once.
    pub fn configure(&self, policy: &Policy, around: &Surroundings<'_>) -> io::Result<()> {
        match self {
            Self::Cgroup(guard) => guard.configure(policy, around),
            Self::Namespace(namespace) => namespace.configure(policy, around),
        }
    }

    /// Follows a change of policy. On nftables, every `configure` does this.
    pub fn forget_verdicts(&self) -> io::Result<()> {
        match self {
            Self::Cgroup(guard) => guard.forget_verdicts(),
            Self::Namespace(_) => Ok(()),
        }
    }

    /// Follows the resets of a change of policy. On nftables, `configure` leaves no flow to reset.
    pub fn extend(&self, deadline: Option<jiff::Timestamp>) -> io::Result<()> {
        match self {
            Self::Cgroup(guard) => guard.extend(deadline),
            Self::Namespace(_) => Ok(()),
        }
    }

    /// Counts a socket that predates the sandbox as one of its own.
    pub fn claim(&self, socket: BorrowedFd<'_>) -> io::Result<()> {
        match self {
            Self::Cgroup(guard) => guard.claim(socket),
            Self::Namespace(_) => Ok(()),
        }
    }

    /// Lets a socket with which the engine acts for the sandbox past the sandbox's own rules.
    pub fn exempt(&self, socket: &socket2::Socket) -> io::Result<()> {
        match self {
            Self::Cgroup(_) => Ok(()),
            Self::Namespace(_) => Namespace::exempt(socket),
        }
    }

    /// Readies a connection that the relay has accepted.
    pub fn welcome(&self, client: BorrowedFd<'_>) -> io::Result<()> {
        match self {
            // It inherits the listener's filter, and has no more use for it.
            Self::Cgroup(_) => socket2::SockRef::from(&client).detach_filter(),
            Self::Namespace(_) => super::nftables::segments::enlarge(client),
        }
    }

    /// The map that holds each socket's verdict.
    pub(super) fn sockets_fd(&self) -> io::Result<RawFd> {
        match self {
            Self::Cgroup(guard) => Ok(guard.sockets_fd()),
            Self::Namespace(_) => Err(io::ErrorKind::Unsupported.into()),
        }
    }

    /// Opens ports of an address until `expires` on the boot clock.
    pub fn pin_address(
        &self,
        address: Address,
        ports: &Ports,
        expires: Duration,
    ) -> io::Result<()> {
        match self {
            Self::Cgroup(guard) => guard.pin_address(address, ports, expires),
            Self::Namespace(namespace) => namespace.pin(address, ports, expires),
        }
    }

    /// Allows a TLS server name on ports of an address. On nftables only the relay reads names.
    pub fn pin_name(
        &self,
        name: &Name,
        address: Address,
        ports: &Ports,
        expires: Duration,
    ) -> io::Result<()> {
        match self {
            Self::Cgroup(guard) => guard.pin_name(name, address, ports, expires),
            Self::Namespace(_) => Ok(()),
        }
    }

    pub fn unpin_address(&self, address: Address) {
        match self {
            Self::Cgroup(guard) => guard.unpin_address(address),
            Self::Namespace(namespace) => namespace.unpin(address),
        }
    }

    pub fn unpin_name(&self, name: &Name, address: Address) {
        if let Self::Cgroup(guard) = self {
            guard.unpin_name(name, address);
        }
    }

    /// Whether a flow has lately used the pin.
    pub fn was_used(&self, address: Address) -> bool {
        match self {
            Self::Cgroup(guard) => guard.was_used(address),
            Self::Namespace(namespace) => namespace.was_used(address),
        }
    }

    pub fn asker(&self, client: SocketAddr, listener_port: u16) -> Option<Asker> {
        match self {
            Self::Cgroup(guard) => guard.asker(client, listener_port),
            Self::Namespace(namespace) => namespace.asker(client, listener_port),
        }
    }

    /// How many denials the kernel has had no room to report, since the last call.
    pub fn take_lost(&self) -> u64 {
        match self {
            Self::Cgroup(guard) => guard.take_lost(),
            Self::Namespace(namespace) => namespace.take_lost(),
        }
    }
}
