//! The entry points. Each turns one outcome into the kernel's return value.
//!
//! `connect` decides for TCP and stores the verdict with the socket; `egress` lets through only
//! what a verdict covers.

#![no_std]
#![feature(core_intrinsics)]
#![allow(internal_features, reason = "the BPF target has no other atomic addition")]
#![allow(unsafe_code, reason = "entry points are exported; the modules below deny it again")]

/// Logs through aya-log in a build with the `debug` feature.
macro_rules! debug {
    ($context:expr, $($message:tt)*) => {
        #[cfg(feature = "debug")]
        aya_log_ebpf::debug!($context, $($message)*);
    };
}

mod kernel;

#[deny(unsafe_code)]
mod connect;
#[deny(unsafe_code)]
mod datagram;
#[deny(unsafe_code)]
mod decide;
#[deny(unsafe_code)]
mod emit;
#[deny(unsafe_code)]
mod local;
#[deny(unsafe_code)]
mod packet;
#[deny(unsafe_code)]
mod redirect;
#[deny(unsafe_code)]
mod server_name;
#[deny(unsafe_code)]
mod sockets;
#[deny(unsafe_code)]
mod stream;

use agent_common::maps::INSIDE_PRIORITY;
use aya_ebpf::macros::{
    cgroup_skb, cgroup_sock, cgroup_sock_addr, cgroup_sockopt, lsm_cgroup, socket_filter,
};
use aya_ebpf::programs::{LsmContext, SkBuffContext, SockAddrContext, SockContext, SockoptContext};

use crate::kernel::{Call, Skb};
use crate::packet::Packet;

const PASS: i32 = 1;
const DROP: i32 = 0;

#[cgroup_sock(sock_create)]
fn create(context: SockContext) -> i32 {
    if sockets::create(kernel::created(&context)) {
        PASS
    } else {
        kernel::fail(kernel::EPROTONOSUPPORT)
    }
}

/// For an attached workload. A `run` has a seccomp filter for these options.
#[cgroup_sockopt(setsockopt)]
fn setsockopt(context: SockoptContext) -> i32 {
    on_option(kernel::option(&context).1)
}

/// The same for 32-bit calls, which pass that hook by.
#[lsm_cgroup(hook = "socket_setsockopt")]
fn any_setsockopt(context: LsmContext) -> i32 {
    on_option((context.arg(1), context.arg(2)))
}

#[inline(always)]
fn on_option(option: (i32, i32)) -> i32 {
    if sockets::joins_group(option) && kernel::config().audit == 0 { DROP } else { PASS }
}

/// For a `run`. Programs set these options out of habit, so the call succeeds and does nothing.
#[cgroup_sockopt(setsockopt)]
fn own_ports(context: SockoptContext) -> i32 {
    let (sock, option) = kernel::option(&context);
    if sockets::shares_port(sock, option) && kernel::config().audit == 0 {
        kernel::skip_option(&context);
    }
    PASS
}

/// Defines a hook on a socket call for both IP versions.
macro_rules! both_versions {
    ($v4:ident, $v6:ident, $body:expr) => {
        #[cgroup_sock_addr($v4)]
        fn $v4(context: SockAddrContext) -> i32 {
            $body(Call::<false>::new(&context))
        }

        #[cgroup_sock_addr($v6)]
        fn $v6(context: SockAddrContext) -> i32 {
            $body(Call::<true>::new(&context))
        }
    };
}

both_versions!(connect4, connect6, on_connect);
both_versions!(sendmsg4, sendmsg6, on_send);
both_versions!(recvmsg4, recvmsg6, on_read_address);
both_versions!(getpeername4, getpeername6, on_read_address);

#[inline(always)]
fn on_connect<const V6: bool>(call: Call<V6>) -> i32 {
    let passes =
        if call.sock().is_tcp() { connect::connect(&call) } else { redirect::datagram(&call) };
    debug!(call.context(), "connect to port {}: {}", call.endpoint().port, u8::from(passes));
    if passes { PASS } else { kernel::fail(kernel::ECONNREFUSED) }
}

#[inline(always)]
fn on_send<const V6: bool>(call: Call<V6>) -> i32 {
    if redirect::datagram(&call) { PASS } else { kernel::fail(kernel::ECONNREFUSED) }
}

#[inline(always)]
fn on_read_address<const V6: bool>(call: Call<V6>) -> i32 {
    redirect::restore(&call);
    PASS
}

#[cgroup_skb(egress)]
fn egress(context: SkBuffContext) -> i32 {
    let skb = Skb::new(&context);
    let passes = match skb.sock() {
        Some(sock) if sock.is_tcp() => stream::egress(skb, sock),
        Some(sock) => datagram::egress(skb, sock),
        None => false,
    };
    debug!(&context, "packet of {} bytes: {}", skb.len(), u8::from(passes));
    if passes || kernel::config().audit != 0 { PASS } else { DROP }
}

#[cgroup_skb(ingress)]
fn ingress(context: SkBuffContext) -> i32 {
    let skb = Skb::new(&context);
    let Some(sock) = skb.sock() else { return PASS };
    // A sandbox that stood in for its own upstream resolver could have any address pinned.
    if sock.port() == redirect::DNS_PORT && skb.interface() == local::LOOPBACK {
        return DROP;
    }
    if sock.is_listening() && !stream::call(skb, sock) && kernel::config().audit == 0 {
        return DROP;
    }
    if sock.is_udp() && skb.priority() != INSIDE_PRIORITY {
        let mut packet = Packet::default();
        if packet.read(skb) {
            datagram::ingress(skb, sock, &packet);
        }
    }
    PASS
}

/// The filter on the engine's listeners, which turns away all but their own sandbox.
#[socket_filter]
fn door(context: SkBuffContext) -> i64 {
    let skb = Skb::new(&context);
    if skb.priority() == INSIDE_PRIORITY { i64::from(skb.len()) } else { 0 }
}

// For kernels whose Landlock cannot close Unix sockets.

#[lsm_cgroup(hook = "socket_post_create")]
fn unix_create(context: LsmContext) -> i32 {
    if let Some(sock) = kernel::created_unix(&context) {
        sockets::adopt(sock);
    }
    PASS
}

#[lsm_cgroup(hook = "unix_stream_connect")]
fn unix_connect(context: LsmContext) -> i32 {
    if sockets::is_ours(kernel::unix_listener(&context)) { PASS } else { DROP }
}

#[lsm_cgroup(hook = "unix_may_send")]
fn unix_send(context: LsmContext) -> i32 {
    if kernel::unix_receiver(&context).is_some_and(sockets::is_ours) { PASS } else { DROP }
}

#[unsafe(no_mangle)]
#[unsafe(link_section = "license")]
static LICENSE: [u8; 13] = *b"Dual MIT/GPL\0";

#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    // The verifier rejects a program that can get here.
    loop {}
}
