//! A socket call that carries an address. This is the only place where the IP versions differ.

use agent_common::Address;
use agent_common::maps::Endpoint;
use aya_ebpf::bindings::bpf_sock_addr;
use aya_ebpf::helpers::generated as helper;
use aya_ebpf::programs::SockAddrContext;

use super::SOL_SOCKET;
use super::sock::{self, Sock, field};

const SO_MARK: i32 = 36;

pub struct Call<const V6: bool>(*mut bpf_sock_addr);

impl<const V6: bool> Call<V6> {
    #[inline(always)]
    pub fn new(context: &SockAddrContext) -> Self {
        Self(context.sock_addr)
    }

    #[cfg(feature = "debug")]
    #[inline(always)]
    pub fn context(&self) -> SockAddrContext {
        SockAddrContext::new(self.0)
    }

    #[inline(always)]
    pub fn sock(&self) -> Sock {
        Sock::new(field!(self.0, __bindgen_anon_1.sk))
    }

    #[inline(always)]
    pub fn endpoint(&self) -> Endpoint {
        let address = if V6 {
            Address([
                field!(self.0, user_ip6[0]),
                field!(self.0, user_ip6[1]),
                field!(self.0, user_ip6[2]),
                field!(self.0, user_ip6[3]),
            ])
        } else {
            Address::v4(field!(self.0, user_ip4))
        };
        Endpoint { address, port: u16::from_be(field!(self.0, user_port) as u16).into() }
    }

    #[inline(always)]
    pub fn set_endpoint(&self, to: &Endpoint) {
        let [a, b, c, d] = to.address.0;
        // SAFETY: the hooks that we attach to may write these fields.
        unsafe {
            if V6 {
                (&raw mut (*self.0).user_ip6[0]).write_volatile(a);
                (&raw mut (*self.0).user_ip6[1]).write_volatile(b);
                (&raw mut (*self.0).user_ip6[2]).write_volatile(c);
                (&raw mut (*self.0).user_ip6[3]).write_volatile(d);
            } else {
                (&raw mut (*self.0).user_ip4).write_volatile(d);
            }
            (&raw mut (*self.0).user_port).write_volatile((to.port as u16).to_be().into());
        }
    }

    /// Returns whether it worked.
    #[inline(always)]
    pub fn set_mark(&self, mut mark: u32) -> bool {
        // SAFETY: the size is that of the value.
        unsafe {
            helper::bpf_setsockopt(self.0.cast(), SOL_SOCKET, SO_MARK, (&raw mut mark).cast(), 4)
                == 0
        }
    }

    /// Shows `look` the TCP listener for `to`, if there is one.
    #[inline(always)]
    pub fn listener<T>(&self, to: &Endpoint, look: impl FnOnce(Sock) -> T) -> Option<T> {
        sock::receiver(self.0.cast(), true, &Endpoint { address: to.address, port: 0 }, to, look)
    }
}
