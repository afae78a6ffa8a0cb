//! A socket, as the programs see it.

use core::ffi::c_void;

use agent_common::maps::Endpoint;
use agent_common::{Address, Protocol};
use aya_ebpf::bindings::{BPF_TCP_LISTEN, bpf_sock, bpf_sock_tuple};
use aya_ebpf::helpers::generated as helper;
use aya_ebpf::programs::{LsmContext, SockContext, SockoptContext};

const AF_UNIX: i32 = 1;
const AF_INET: u32 = 2;
const SOCK_STREAM: u32 = 1;
const SOCK_DGRAM: u32 = 2;
const CURRENT_NETNS: u64 = u64::MAX;

/// Reads a field of a kernel object. Volatile, as the verifier allows only loads of whole fields.
macro_rules! field {
    ($pointer:expr, $($field:tt)*) => {{
        let pointer = $pointer;
        // SAFETY: the pointer came from the kernel, for this run of the program.
        unsafe { (&raw const (*pointer).$($field)*).read_volatile() }
    }};
}
pub(super) use field;

/// Reads both forms of an address and picks one. Reading in branches would make the compiler
/// compute the field's offset, which the verifier forbids.
macro_rules! address {
    ($sock:expr, $v4:ident, $v6:ident) => {{
        let v4 = Address::v4(field!($sock, $v4));
        let v6 = [
            field!($sock, $v6[0]),
            field!($sock, $v6[1]),
            field!($sock, $v6[2]),
            field!($sock, $v6[3]),
        ];
        if field!($sock, family) == AF_INET { v4 } else { Address(v6) }
    }};
}

#[derive(Clone, Copy)]
pub struct Sock(*mut bpf_sock);

impl Sock {
    #[inline(always)]
    pub(super) fn new(pointer: *mut bpf_sock) -> Self {
        Self(pointer)
    }

    #[inline(always)]
    pub(super) fn checked(pointer: *mut bpf_sock) -> Option<Self> {
        (!pointer.is_null()).then_some(Self(pointer))
    }

    #[inline(always)]
    pub(super) fn as_ptr(self) -> *mut c_void {
        self.0.cast()
    }

    #[inline(always)]
    pub fn protocol(self) -> u32 {
        field!(self.0, protocol)
    }

    #[inline(always)]
    pub fn is_datagram(self) -> bool {
        field!(self.0, type_) == SOCK_DGRAM
    }

    #[inline(always)]
    pub fn is_tcp(self) -> bool {
        self.protocol() == Protocol::Tcp as u32 && field!(self.0, type_) == SOCK_STREAM
    }

    #[inline(always)]
    pub fn is_udp(self) -> bool {
        self.protocol() == Protocol::Udp as u32 && self.is_datagram()
    }

    #[inline(always)]
    pub fn is_listening(self) -> bool {
        field!(self.0, state) == BPF_TCP_LISTEN
    }

    #[inline(always)]
    pub fn is_connected(self) -> bool {
        field!(self.0, dst_port) != 0
    }

    #[inline(always)]
    pub fn mark(self) -> u32 {
        field!(self.0, mark)
    }

    #[inline(always)]
    pub fn priority(self) -> u32 {
        field!(self.0, priority)
    }

    /// The interface that the socket is bound to, or 0.
    #[inline(always)]
    pub fn interface(self) -> u32 {
        field!(self.0, bound_dev_if)
    }

    #[inline(always)]
    pub fn port(self) -> u32 {
        field!(self.0, src_port)
    }

    /// Whom the socket is connected to, before any NAT.
    #[inline(always)]
    pub fn peer(self) -> Endpoint {
        let port = u16::from_be(field!(self.0, dst_port)).into();
        Endpoint { address: address!(self.0, dst_ip4, dst_ip6), port }
    }

    /// The socket's own end, before any NAT.
    #[inline(always)]
    pub fn local(self) -> Endpoint {
        Endpoint { address: address!(self.0, src_ip4, src_ip6), port: self.port() }
    }

    /// The first sequence number that the peer has not acknowledged.
    #[inline(always)]
    pub fn unacknowledged(self) -> Option<u32> {
        // SAFETY: the socket is one that the kernel gave us.
        let tcp = unsafe { helper::bpf_tcp_sock(self.0) };
        if tcp.is_null() { None } else { Some(field!(tcp, snd_una)) }
    }
}

/// Shows `look` the socket of this network namespace that would get a packet `from` → `to`.
#[inline(always)]
pub(super) fn receiver<T>(
    context: *mut c_void,
    tcp: bool,
    from: &Endpoint,
    to: &Endpoint,
    look: impl FnOnce(Sock) -> T,
) -> Option<T> {
    let (source, target) = (&from.address.0, &to.address.0);
    let ports = u32::from((from.port as u16).to_be()) | u32::from((to.port as u16).to_be()) << 16;
    let ([a, b, c, d], [e, f, g, h]) = (*source, *target);
    let mut tuple = [a, b, c, d, e, f, g, h, ports];
    let is_v4 = u32::from(to.address.is_v4());
    if is_v4 != 0 {
        [tuple[0], tuple[1], tuple[2]] = [d, h, ports];
    }
    // Chosen last, since Linux 6.1 forgets the value of a size that has been on the stack.
    let size = if super::opaque(&is_v4) != 0 { 12 } else { 36 };
    let tuple = tuple.as_mut_ptr().cast::<bpf_sock_tuple>();
    // SAFETY: the words are laid out as the tuple of that size.
    let found = Sock::checked(unsafe {
        if tcp {
            helper::bpf_sk_lookup_tcp(context, tuple, size, CURRENT_NETNS, 0)
        } else {
            helper::bpf_sk_lookup_udp(context, tuple, size, CURRENT_NETNS, 0)
        }
    })?;
    let seen = look(found);
    // SAFETY: the lookup took this reference.
    unsafe { helper::bpf_sk_release(found.as_ptr()) };
    Some(seen)
}

#[inline(always)]
pub fn created(context: &SockContext) -> Sock {
    Sock(context.sock)
}

/// The socket whose option is being set, and that option's level and name.
#[inline(always)]
pub fn option(context: &SockoptContext) -> (Sock, (i32, i32)) {
    // An older kernel would refuse a value of over a page. Zero has it use the caller's own.
    if field!(context.sockopt, optlen) > 4096 {
        set_length(context, 0);
    }
    let sock = Sock(field!(context.sockopt, __bindgen_anon_1.sk));
    (sock, (field!(context.sockopt, level), field!(context.sockopt, optname)))
}

/// Has the call succeed without setting the option.
#[inline(always)]
pub fn skip_option(context: &SockoptContext) {
    set_length(context, -1);
}

#[inline(always)]
fn set_length(context: &SockoptContext, length: i32) {
    // SAFETY: the hook may write this field.
    unsafe { (&raw mut (*context.sockopt).optlen).write_volatile(length) };
}

/// The start of the kernel's `struct socket`. Were `sk` elsewhere, the verifier would say so.
#[repr(C)]
struct UserSocket {
    before: [u64; 3],
    sk: *mut bpf_sock,
}

#[inline(always)]
fn argument<T: 'static>(context: &LsmContext, index: usize) -> *mut T {
    context.arg::<*const T>(index).cast_mut()
}

/// The socket of `socket_post_create`, if it is a Unix one.
#[inline(always)]
pub fn created_unix(context: &LsmContext) -> Option<Sock> {
    if context.arg::<i32>(1) != AF_UNIX {
        return None;
    }
    Sock::checked(field!(argument::<UserSocket>(context, 0), sk))
}

/// The other end in `unix_stream_connect`.
#[inline(always)]
pub fn unix_listener(context: &LsmContext) -> Sock {
    Sock(argument(context, 1))
}

/// The other end in `unix_may_send`.
#[inline(always)]
pub fn unix_receiver(context: &LsmContext) -> Option<Sock> {
    Sock::checked(field!(argument::<UserSocket>(context, 1), sk))
}
