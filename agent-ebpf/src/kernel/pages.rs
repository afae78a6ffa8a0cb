//! Whether a packet's payload is the kernel's own copy.
//!
//! `sendfile`, `splice` and zero-copy sends lend TCP pages that the sender can still write to. Only
//! a flag behind the packet's buffer tells, and a program's view of the packet leaves that out.

use aya_ebpf::Global;
use aya_ebpf::helpers::generated as helper;

use super::Skb;
use super::sock::field;

/// The engine clears this on a kernel that is locked down, whose verifier then skips the reads.
#[unsafe(no_mangle)]
static MAY_READ_KERNEL: Global<u32> = Global::new(1);

/// `SKBFL_ZEROCOPY_ENABLE` and `SKBFL_SHARED_FRAG`.
const LENT: u8 = 0b11;

/// Four fields of `struct sk_buff`: `tail`, `end`, `head` and `data`. Their order is the same in
/// every kernel, but not their place, nor whether the first two have padding before or after them.
#[repr(C)]
#[derive(Default)]
struct Buffer {
    bounds: [u32; 4],
    head: u64,
    data: u64,
}

/// The start of `struct skb_shared_info`, which lies at the buffer's end.
#[repr(C)]
#[derive(Default)]
struct Shared {
    flags: [u8; 4],
    gso_size: u16,
    gso_segs: u16,
}

impl Skb {
    /// Reading the kernel's types would slow each start, so the fields are found by their values.
    /// If anything fails to match what the program's view says, the answer is no.
    #[inline(never)]
    pub fn has_own_payload(self) -> bool {
        if MAY_READ_KERNEL.load() == 0 {
            return false;
        }
        let (data, data_end) = (u64::from(field!(self.0, data)), field!(self.0, data_end));
        let (data, data_end) = (super::opaque(&data), super::opaque(&u64::from(data_end)));
        let (mut buffer, mut shared) = (Buffer::default(), Shared::default());
        // These lie well past the parts of the structure that a sender has a say in.
        let mut places = (144..256).step_by(8);
        if !places.any(|at| read(self.0 as u64 + at, &mut buffer) && buffer.data == data) {
            return false;
        }
        let tail = data_end.wrapping_sub(buffer.head) as u32;
        let end = match buffer.bounds {
            [_, found, end, _] | [.., found, end] if found == tail && end >= tail => end,
            _ => return false,
        };
        read(buffer.head.wrapping_add(end.into()), &mut shared)
            && u32::from(shared.gso_size) == field!(self.0, gso_size)
            && u32::from(shared.gso_segs) == field!(self.0, gso_segs)
            && shared.flags[0] & LENT == 0
    }
}

#[inline(always)]
fn read<T>(address: u64, into: &mut T) -> bool {
    let (into, size) = (core::ptr::from_mut(into).cast(), size_of::<T>() as u32);
    // SAFETY: the size is that of the buffer, whose fields are all integers. A bad address fails.
    unsafe { helper::bpf_probe_read_kernel(into, size, address as *const _) == 0 }
}
