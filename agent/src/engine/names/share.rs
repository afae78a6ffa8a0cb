//! Divides the room in the kernel's maps, which all sandboxes share.

use std::sync::atomic::{AtomicUsize, Ordering};

use crate::pins::QUOTA;

/// The pairs that a sandbox can hold whatever the others do.
const ASSURED_PINS: usize = 256;
/// The pairs that all sandboxes together can hold beyond that.
const POOLED_PINS: usize = 1 << 18;

pub(super) static POOL: Pool = Pool(AtomicUsize::new(0));

/// Counts the pooled pairs that are taken.
pub(super) struct Pool(AtomicUsize);

/// One sandbox's part of a pool.
pub(super) struct Share<'a> {
    pool: &'a Pool,
    taken: usize,
}

impl<'a> Share<'a> {
    pub(super) fn new(pool: &'a Pool) -> Self {
        Self { pool, taken: 0 }
    }

    /// Notes how many pairs the sandbox holds.
    pub(super) fn hold(&mut self, pairs: usize) {
        let taken = pairs.saturating_sub(ASSURED_PINS);
        self.pool.0.fetch_add(taken.wrapping_sub(self.taken), Ordering::Relaxed);
        self.taken = taken;
    }

    /// How many it may hold now. At that number a new pair takes the place of its own oldest.
    pub(super) fn quota(&self) -> usize {
        let free = POOLED_PINS.saturating_sub(self.pool.0.load(Ordering::Relaxed));
        QUOTA.min(ASSURED_PINS + self.taken + free)
    }
}

impl Drop for Share<'_> {
    fn drop(&mut self) {
        self.hold(0);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn floods_leave_every_sandbox_its_assured_part() {
        let pool = Pool(AtomicUsize::new(0));
        let mut shares: Vec<_> = (0..100).map(|_| Share::new(&pool)).collect();
        shares.iter_mut().for_each(|share| share.hold(share.quota()));
        let quotas: Vec<_> = shares.iter().map(Share::quota).collect();
        assert_eq!((quotas[0], quotas[99]), (QUOTA, ASSURED_PINS));
        assert_eq!(quotas.iter().sum::<usize>(), POOLED_PINS + 100 * ASSURED_PINS);

        shares.remove(0);
        assert_eq!(shares[98].quota(), QUOTA);
    }
}
