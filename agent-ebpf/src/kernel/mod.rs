//! Safe forms of the kernel's maps, contexts and helpers. All raw pointers stay in here.
//!
//! The verifier proves each access in bounds before a program runs. What is left to argue is that
//! a pointer is what the hook or helper documents.

mod call;
mod maps;
mod pages;
mod skb;
mod sock;

use core::ffi::c_void;

use agent_common::hello::NAME_BYTES;
use agent_common::maps::Process;
use aya_ebpf::helpers::generated as helper;

pub use call::Call;
pub use maps::*;
pub use skb::Skb;
pub use sock::{Sock, created, created_unix, option, skip_option, unix_listener, unix_receiver};

pub const SOL_SOCKET: i32 = 1;
pub const ECONNREFUSED: i32 = 111;
pub const EPROTONOSUPPORT: i32 = 93;

/// Makes the system call fail with `errno`, and returns the value that the hook must return.
#[inline(always)]
pub fn fail(errno: i32) -> i32 {
    // SAFETY: it takes no pointer.
    unsafe { helper::bpf_set_retval(-errno) };
    0
}

/// Nanoseconds since boot, suspend included.
#[inline(always)]
pub fn now() -> u64 {
    // SAFETY: it takes no pointer.
    unsafe { helper::bpf_ktime_get_boot_ns() }
}

/// Nanoseconds of TAI, which is the wall clock without its leap seconds.
#[inline(always)]
pub fn date() -> u64 {
    // SAFETY: it takes no pointer.
    unsafe { helper::bpf_ktime_get_tai_ns() }
}

/// Notes the calling process.
#[inline(always)]
pub fn note_caller(process: &mut Process) {
    let ids = aya_ebpf::helpers::bpf_get_current_pid_tgid();
    (process.pid, process.thread) = ((ids >> 32) as u32, ids as u32);
    // SAFETY: the size is that of the buffer.
    unsafe { helper::bpf_get_current_comm(process.name.as_mut_ptr().cast(), 16) };
}

/// Adds one to a counter that other CPUs share.
#[inline(always)]
pub fn increment(counter: &mut u64) {
    use core::intrinsics::{AtomicOrdering, atomic_xadd};
    // SAFETY: the pointer comes from a reference.
    unsafe { atomic_xadd::<_, _, { AtomicOrdering::Relaxed }>(counter, 1_u64) };
}

/// The body of a loop that the verifier checks once, however often it runs.
pub trait Loop {
    /// Returns whether to go on.
    fn step(&mut self, index: u32) -> bool;
}

#[inline(always)]
pub fn repeat<L: Loop>(times: u32, body: &mut L) {
    extern "C" fn step<L: Loop>(index: u64, body: *mut c_void) -> u64 {
        // SAFETY: the kernel passes on the pointer below, while its borrow lasts.
        u64::from(!unsafe { &mut *body.cast::<L>() }.step(index as u32))
    }
    // SAFETY: the callback has the signature that the helper calls.
    unsafe { helper::bpf_loop(times, step::<L> as *mut c_void, (&raw mut *body).cast(), 0) };
}

/// Keeps the compiler from reasoning about a value that the verifier sees otherwise.
#[inline(always)]
pub fn opaque<T: Copy>(value: &T) -> T {
    // SAFETY: the pointer comes from a reference.
    unsafe { core::ptr::read_volatile(value) }
}

/// Copies a name by words, where the compiler would call a byte-wise `memcpy`.
#[inline(always)]
pub fn copy_name(from: &[u8; NAME_BYTES], to: &mut [u8; NAME_BYTES]) {
    let (from, to) = (from.as_ptr().cast::<u32>(), to.as_mut_ptr().cast::<u32>());
    for word in 0..NAME_BYTES / 4 {
        // SAFETY: both names lie on word boundaries in their structs, and this is within them.
        unsafe { to.add(word).write_volatile(from.add(word).read_volatile()) }
    }
}
