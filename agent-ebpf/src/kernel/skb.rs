//! A packet, from its IP header on.

use agent_common::maps::Endpoint;
use aya_ebpf::EbpfContext;
use aya_ebpf::bindings::__sk_buff;
use aya_ebpf::helpers::generated as helper;
use aya_ebpf::programs::SkBuffContext;

use super::sock::{self, Sock, field};

#[derive(Clone, Copy)]
pub struct Skb(pub(super) *mut __sk_buff);

impl Skb {
    #[inline(always)]
    pub fn new(context: &SkBuffContext) -> Self {
        Self(context.as_ptr().cast())
    }

    #[inline(always)]
    pub fn len(self) -> u32 {
        field!(self.0, len)
    }

    #[inline(always)]
    pub fn is_v4(self) -> bool {
        field!(self.0, protocol) == u32::from(0x0800_u16.to_be())
    }

    #[inline(always)]
    pub fn interface(self) -> u32 {
        field!(self.0, ifindex)
    }

    #[inline(always)]
    pub fn priority(self) -> u32 {
        field!(self.0, priority)
    }

    #[inline(always)]
    pub fn set_priority(self, priority: u32) {
        // SAFETY: cgroup programs may write this field.
        unsafe { (&raw mut (*self.0).priority).write_volatile(priority) }
    }

    /// The socket that sends or receives the packet. For a SYN-ACK it is the listener.
    #[inline(always)]
    pub fn sock(self) -> Option<Sock> {
        let common = Sock::checked(field!(self.0, __bindgen_anon_2.sk))?;
        // SAFETY: the socket is one that the kernel gave us.
        Sock::checked(unsafe { helper::bpf_sk_fullsock(common.as_ptr().cast()) })
    }

    #[inline(always)]
    pub fn cookie(self) -> u64 {
        // SAFETY: the context is the one that the program was given.
        unsafe { helper::bpf_get_socket_cookie(self.0.cast()) }
    }

    #[inline(always)]
    pub fn byte(self, offset: u32) -> Option<u8> {
        let mut byte = 0_u8;
        // SAFETY: the size is that of the buffer.
        let result =
            unsafe { helper::bpf_skb_load_bytes(self.0.cast(), offset, (&raw mut byte).cast(), 1) };
        (result == 0).then_some(byte)
    }

    /// Copies words of the headers in network order, and returns whether they were long enough.
    /// Unlike a payload, headers can be read in place.
    #[inline(always)]
    pub fn words<const N: usize>(self, offset: u32, into: &mut [u32; N]) -> bool {
        let start = field!(self.0, data) as usize + offset as usize;
        if start + 4 * N > field!(self.0, data_end) as usize {
            return false;
        }
        for (index, word) in into.iter_mut().enumerate() {
            // SAFETY: it lies before the end.
            *word = unsafe { (start as *const u32).add(index).read_volatile() };
        }
        true
    }

    /// Shows `look` the socket on this host that would get a packet `from` → `to`.
    #[inline(always)]
    pub fn receiver<T>(
        self,
        tcp: bool,
        from: &Endpoint,
        to: &Endpoint,
        look: impl FnOnce(Sock) -> T,
    ) -> Option<T> {
        sock::receiver(self.0.cast(), tcp, from, to, look)
    }
}
