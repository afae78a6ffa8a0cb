//! Keeps the relay from interrupting the programs whose bulk data it carries.
//!
//! A thread that is woken for each record takes the processor from the record's sender or reader.
//! If it waits for its turn, it moves many records at once. Lookups should not wait, so a thread
//! does that only just after it has carried bulk data.

use std::cell::Cell;

use crate::sys::set_batch_scheduling;

/// A full TLS record.
const BULK: usize = 16 << 10;
/// How many sleeps a thread waits its turn after. Acknowledgements wake it too.
const SLEEPS: u8 = 8;

thread_local! {
    /// A new thread may have inherited the policy, so its first sleep ends that.
    static LEFT: Cell<u8> = const { Cell::new(1) };
    static IS_PATIENT: Cell<bool> = const { Cell::new(true) };
}

pub(super) fn note_carried(bytes: usize) {
    if bytes >= BULK {
        LEFT.set(SLEEPS);
    }
}

/// For the runtime to call before one of its threads sleeps.
pub fn before_sleep() {
    LEFT.set(LEFT.get().saturating_sub(1));
    let is_patient = LEFT.get() != 0;
    if IS_PATIENT.replace(is_patient) != is_patient {
        set_batch_scheduling(is_patient);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The thread's scheduling policy, as the kernel gives it.
    fn policy() -> i32 {
        let stat = std::fs::read_to_string("/proc/thread-self/stat").unwrap();
        stat.rsplit_once(") ").unwrap().1.split(' ').nth(38).unwrap().parse().unwrap()
    }

    #[test]
    fn a_thread_waits_its_turn_only_just_after_bulk_data() {
        let after_a_sleep = || {
            before_sleep();
            policy()
        };
        let test = move || {
            note_carried(BULK - 1);
            assert_eq!(after_a_sleep(), libc::SCHED_OTHER);
            note_carried(BULK);
            assert_eq!(after_a_sleep(), libc::SCHED_BATCH);
            assert_eq!(std::thread::spawn(after_a_sleep).join().unwrap(), libc::SCHED_OTHER);
            (2..SLEEPS).for_each(|_| before_sleep());
            assert_eq!(after_a_sleep(), libc::SCHED_OTHER);
        };
        std::thread::spawn(test).join().unwrap();
    }
}
