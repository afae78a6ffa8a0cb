//! What one user's sandboxes may take of an engine.

use std::sync::{Arc, Weak};

use agent_common::maps::SandboxId;
use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};

use super::{Engine, Sandbox};
use crate::datapath::{Capacity, PinQuota};
use crate::policy::Sources;

/// Sandboxes inside one sandbox, at any depth.
const MOST_NESTED: usize = 16;
/// What the maps have room for.
const MOST_SANDBOXES: usize = Capacity::DAEMON.sandboxes as usize;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Quotas {
    pub sandboxes: usize,
    pub pins: usize,
    /// The text of all their policies together.
    pub policy_bytes: usize,
}

impl Default for Quotas {
    fn default() -> Self {
        Self { sandboxes: 1024, pins: 1 << 17, policy_bytes: 64 << 20 }
    }
}

impl Engine {
    pub fn quotas(&self, uid: u32) -> Quotas {
        match uid {
            0 => Quotas { sandboxes: MOST_SANDBOXES, pins: usize::MAX, policy_bytes: usize::MAX },
            _ => self.settings.read().quotas,
        }
    }

    pub(super) fn pin_quota(&self, owner: u32) -> PinQuota {
        let mut counts = self.pins_held.lock();
        let held = counts.get(&owner).and_then(Weak::upgrade).unwrap_or_else(|| {
            let held = Arc::default();
            counts.retain(|_, count| count.strong_count() != 0);
            counts.insert(owner, Arc::downgrade(&held));
            held
        });
        drop(counts);
        PinQuota { held, most: self.quotas(owner).pins }
    }

    /// Whether there is room for one more sandbox.
    pub(super) fn check_room(&self, owner: u32, outer: Option<&Sandbox>) -> Result<()> {
        let sandboxes = self.sandboxes.read();
        ensure!(
            sandboxes.len() < MOST_SANDBOXES,
            "this host has {MOST_SANDBOXES} sandboxes, which is the limit"
        );
        let most = self.quotas(owner).sandboxes;
        ensure!(
            sandboxes.values().filter(|sandbox| sandbox.owner == owner).count() < most,
            "you have {most} sandboxes, which is your quota. End one, or have quotas.sandboxes raised"
        );
        if let Some(top) = outer.map(top_of) {
            let nested = sandboxes
                .values()
                .filter(|sandbox| sandbox.outer.is_some() && top_of(sandbox) == top);
            ensure!(
                nested.count() < MOST_NESTED,
                "this sandbox has {MOST_NESTED} inside it, which is the limit"
            );
        }
        Ok(())
    }

    pub(super) fn check_policy_quota(
        &self,
        owner: u32,
        new: &Sources,
        replacing: Option<SandboxId>,
    ) -> Result<()> {
        let sandboxes = self.sandboxes.read();
        let others = sandboxes
            .values()
            .filter(|other| other.owner == owner && Some(other.id()) != replacing);
        let total = new.size() + others.map(|other| other.current.read().size).sum::<usize>();
        let most = self.quotas(owner).policy_bytes;
        ensure!(
            total <= most,
            "your policies would come to {total} bytes, and your quota is {most}"
        );
        Ok(())
    }
}

fn top_of(sandbox: &Sandbox) -> SandboxId {
    sandbox.outer.as_deref().map_or(sandbox.id(), top_of)
}
