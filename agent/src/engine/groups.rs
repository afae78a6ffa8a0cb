//! Keeps attached workloads from joining multicast groups by 32-bit calls, where the kernel can.
//!
//! A kernel may list the BPF security module, and yet refuse to load or to attach our program.

use std::os::fd::BorrowedFd;
use std::path::Path;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering};

use super::{Engine, host};
use crate::datapath::{Datapath, Error};

#[derive(Default)]
pub(super) struct Support {
    is_loaded: OnceLock<bool>,
    was_refused: AtomicBool,
}

impl Support {
    fn is_loaded(&self, datapath: &Datapath) -> bool {
        let load = || datapath.load_groups_32().map_err(|error| self.refused(error)).is_ok();
        *self.is_loaded.get_or_init(|| host::has_bpf_lsm() && load())
    }

    pub fn attach(&self, datapath: &Datapath, cgroup: BorrowedFd<'_>, pins: &Path) {
        if self.is_loaded(datapath)
            && let Err(error) = datapath.attach_groups_32(cgroup, pins)
        {
            self.refused(error);
        }
    }

    fn refused(&self, error: Error) {
        if !self.was_refused.swap(true, Ordering::Relaxed) {
            let error = anyhow::Error::from(error);
            tracing::warn!(
                "32-bit calls of attached workloads can join multicast groups: {error:#}"
            );
        }
    }
}

impl Engine {
    /// Whether the program is loaded, and no cgroup has been attached without it.
    pub fn stops_32_bit_joins(&self) -> bool {
        self.datapath.as_ref().is_some_and(|datapath| self.groups_32.is_loaded(datapath))
            && !self.groups_32.was_refused.load(Ordering::Relaxed)
    }
}
