//! The table that goes with the eBPF programs: it answers a marked SYN with a RST.

use std::io;
use std::os::fd::{AsFd, OwnedFd};

use agent_common::maps::REFUSAL_MARK;
use nftnl::{ChainType, Hook};

use super::batch::Batch;
use super::netlink::Netlink;
use super::rule::Step::{PacketMark, Reset, TcpFlags, Transport};
use super::rule::{Chain, RST, TCP};

/// After connection tracking, so that a host's "drop invalid" rule knows the RST for a reply, and
/// before the mangle chains, which may change the mark.
const HOOK: (ChainType, Hook, i32) = (ChainType::Filter, Hook::Out, -175);

/// The table lasts as long as its socket. Until then nobody else can change or flush it.
pub struct RefusalTable {
    _owner: OwnedFd,
}

impl RefusalTable {
    /// Adds the table to the calling thread's network namespace.
    pub fn install(name: &str) -> io::Result<Self> {
        // With fwmark_reflect the RST has the mark too, and must not be rejected in its turn.
        let rule = vec![PacketMark(REFUSAL_MARK), Transport(TCP), TcpFlags(RST, 0), Reset];
        let (mut batch, mut netlink) = (Batch::new(name), Netlink::open()?);
        batch.own_table();
        batch.chains(&[Chain { name: "refuse".to_owned(), hook: Some(HOOK), rules: vec![rule] }]);
        batch.commit(&mut netlink)?;
        Ok(Self { _owner: netlink.as_fd().try_clone_to_owned()? })
    }
}
