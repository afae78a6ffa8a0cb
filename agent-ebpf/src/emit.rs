//! Tells the engine what happened, once for each kind, and within the sandbox's budget.

use agent_common::hello::NAME_BYTES;
use agent_common::maps::{Endpoint, Socket};
use agent_common::report::{Finding, Kind, REPORTS_PER_SECOND};

use crate::kernel::{self, BUDGETS, REPEATS};

/// The facts of a report that the socket does not hold.
pub struct Facts<'a> {
    pub finding: Finding,
    pub protocol: u8,
    pub name_tag: u16,
    /// Set when this was reported before, and the socket still waits to be told.
    pub again: bool,
    pub name: Option<&'a [u8; NAME_BYTES]>,
    /// The source and cookie of a socket that the engine must tell of a dropped packet. The
    /// kernel's BTF has no form for an `Option` of both.
    pub waiting: Option<&'a Endpoint>,
    pub cookie: u64,
    pub interface: u32,
}

impl Facts<'_> {
    #[inline(always)]
    pub fn new(finding: Finding, protocol: u8) -> Self {
        Self {
            finding,
            protocol,
            name_tag: 0,
            again: false,
            name: None,
            waiting: None,
            cookie: 0,
            interface: 0,
        }
    }
}

#[inline(never)]
pub fn report(socket: &Socket, facts: &Facts) {
    let refused = facts.finding != Finding::ALLOWED;
    let kind = Kind {
        sandbox: socket.sandbox,
        finding: facts.finding,
        protocol: facts.protocol,
        name_tag: facts.name_tag,
        destination: socket.destination,
        process_name: if refused { socket.process.name } else { [0; 4] },
    };
    // A refused name is no part of the kind, so such reports cannot be folded here.
    let foldable = !(facts.again || (refused && facts.name.is_some()));
    let mut counted = facts.again;
    if foldable && let Some(repeats) = REPEATS.get(&kind) {
        if refused {
            kernel::increment(repeats);
        }
        if facts.waiting.is_none() {
            return;
        }
        counted = true;
    }

    let Some(budget) = BUDGETS.get(&socket.sandbox) else { return };
    let second = kernel::now() >> 30;
    if budget.second != second {
        (budget.second, budget.spent) = (second, 0);
    }
    // First uses and reminders get half, so that they cannot crowd out a new denial.
    let allowance = REPORTS_PER_SECOND >> u32::from(counted || !refused);
    let sent = budget.spent < allowance
        && kernel::send_report(|report| {
            report.kind = kind;
            report.process = socket.process;
            report.peer = socket.peer;
            report.again = counted.into();
            report.cookie = facts.cookie;
            [report.interface[0], report.interface[1], report.interface[2], _] =
                facts.interface.to_le_bytes();
            if let Some(source) = facts.waiting {
                report.source = *source;
            }
            match facts.name {
                Some(name) => kernel::copy_name(name, &mut report.name),
                None => report.name[0] = 0,
            }
            // Before the engine can read the report, and so look for the count.
            if foldable && !counted {
                REPEATS.insert(&kind, &0);
            }
        });
    if sent {
        kernel::increment(&mut budget.spent);
    } else if refused && !counted {
        kernel::increment(&mut budget.lost);
    }
}
