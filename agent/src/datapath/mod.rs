//! The kernel's side: eBPF decides, and nftables and netlink speak the refusal. Without eBPF,
//! nftables does both, for a whole network namespace.

mod diag;
mod ebpf;
mod error;
mod guard;
mod nftables;
mod refusal;

pub use diag::{Diag, Flow};
pub use ebpf::{
    Asker, Capacity, Datapath, Guard as CgroupGuard, InheritedPin, Legacy, PinQuota, Reports,
    Surroundings, c_text, detach, restrictions,
};
pub use error::Error;
pub use guard::Guard;
#[cfg(any(test, feature = "fuzz"))]
pub(crate) use nftables::fuzz;
pub use nftables::{DOCKER_RESOLVER, Namespace};
pub use refusal::Refuser;
