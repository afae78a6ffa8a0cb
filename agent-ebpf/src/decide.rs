//! Looks a destination up in the sandbox's rules and pins.

use agent_common::maps::{Endpoint, PinKey, SandboxId};
use agent_common::{Access, Protocol};

use crate::kernel::{self, DEADLINES, Handshake, NAMES, PINS, port_access};

/// Whether a timed grant has ended with no engine to take it out. The programs cannot tell its
/// rule from the others, so none holds until an engine has.
#[inline(always)]
pub fn is_overdue(sandbox: SandboxId) -> bool {
    DEADLINES.get(&sandbox).is_some_and(|deadline| kernel::date() > *deadline)
}

/// What may be spoken to a destination. An address rule that covers it has the last word, but
/// cannot take a name's traffic past the relay.
#[inline(never)]
pub fn access(to: &Endpoint, protocol: u8) -> Access {
    let config = kernel::config();
    if is_overdue(config.sandbox) {
        return Access::NONE;
    }
    let by_address = kernel::prefix(config.rules, &to.address)
        .map_or(Access::NONE, |ports| port_access(ports, protocol, to.port));
    let by_name = match PINS.get(&PinKey { sandbox: config.sandbox, address: to.address }) {
        Some(pin) if kernel::now() < pin.expires => {
            if pin.used == 0 {
                pin.used = 1;
            }
            port_access(pin.ports, protocol, to.port)
        }
        _ => Access::NONE,
    };
    match by_address {
        Access::NONE => by_name,
        _ => Access(by_address.0 | by_name.0 & Access::RELAY.0),
    }
}

/// The tag of the hello's name, if the resolver gave the address for it and TLS may use the port.
#[inline(always)]
pub fn server_name(handshake: &Handshake, port: u32) -> Option<u16> {
    let pin = NAMES.get(handshake.name_key()).filter(|pin| kernel::now() < pin.expires)?;
    let access = port_access(pin.ports, Protocol::Tcp as u8, port);
    (access.is_direct() && access.has(Access::TLS | Access::UNCHECKED)).then_some(pin.tag)
}
