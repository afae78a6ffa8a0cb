//! The last steps before `exec`: every privilege goes, and the caller's signal settings come back.

use std::io::{self, Write};
use std::os::fd::AsFd;

use anyhow::{Context, Result, ensure};
use nix::sys::signal::{SigSet, Signal};
use rustix::io::Errno;
use rustix::thread::{self, CapabilitiesSecureBits, CapabilitySet, CapabilitySets};

use super::broker::Broker;
use super::channel::Channel;
use super::descriptors::Inherited;
use super::launch::Guarded;
use super::plan::Plan;
use super::seccomp::{self, Unix};
use super::{SETUP_FAILED, doors, landlock, mounts, sys};
use crate::engine::Footprint;

pub const CANNOT_RUN: u8 = 126;
pub const NOT_FOUND: u8 = 127;

/// The settings that `run` and init have to change for themselves. All others are just inherited.
pub struct CallerSignals {
    blocked: SigSet,
    ignored_sigchld: bool,
}

impl CallerSignals {
    /// Also stops ignoring SIGCHLD, which would discard exit statuses.
    pub fn take() -> Result<Self> {
        Ok(Self {
            blocked: SigSet::thread_get_mask()?,
            ignored_sigchld: sys::set_ignored(Signal::SIGCHLD, false),
        })
    }

    fn restore(&self) -> nix::Result<()> {
        sys::set_ignored(Signal::SIGCHLD, self.ignored_sigchld);
        sys::set_ignored(Signal::SIGPIPE, sys::caller_ignored_sigpipe());
        self.blocked.thread_set_mask()
    }
}

pub struct Confinement {
    rules: landlock::Rules,
    filter: seccompiler::BpfProgram,
    to_broker: Option<Channel>,
}

impl Confinement {
    /// Call it once the view is built, since rules attach to what a path leads to.
    pub fn prepare(
        plan: &Plan,
        guarded: &Guarded,
        inherited: &Inherited,
    ) -> Result<(Self, Option<Broker>)> {
        ensure!(
            !(plan.is_nested && plan.names_sockets && doors::needs_unix_guard()),
            "inside another sandbox, `sockets` needs Linux 7.1 or later; remove it from the inner policy"
        );
        let is_brokered = !guarded.unix_guarded && doors::needs_unix_guard();
        let unix = if is_brokered { Unix::Brokered } else { Unix::Any };
        let (to_broker, from_command) = is_brokered.then(Channel::pair).transpose()?.unzip();
        let broker = from_command.map(|command| {
            let engine = Footprint::agent_socket_beside(&guarded.events);
            Broker { command, open: mounts::stand_ins(&plan.view).chain([engine]).collect() }
        });
        let confinement = Self {
            rules: landlock::Rules::new(&plan.view, &guarded.directory, inherited)
                .context("cannot make the Landlock rules")?,
            filter: seccomp::filter(unix).context("cannot make the seccomp filter")?,
            to_broker,
        };
        Ok((confinement, broker))
    }

    pub fn exec(self, plan: &Plan, guarded: &Guarded, caller: &CallerSignals) -> ! {
        let Err(error) = self.enter(plan, guarded, caller);
        fail(SETUP_FAILED, &format!("{error:#}"))
    }

    fn enter(self, plan: &Plan, guarded: &Guarded, caller: &CallerSignals) -> Result<!> {
        if !plan.is_nested {
            drop_privileges().context("cannot drop the command's privileges")?;
        }
        self.rules.enforce().context("cannot apply the Landlock rules")?;
        apply(&self.filter, self.to_broker, plan).context("cannot apply the seccomp filter")?;
        for (name, value) in plan.environment.iter().chain(&guarded.environment) {
            sys::set_variable(name, Some(value.as_ref()));
        }
        sys::set_variable("EGRESSWALL_SANDBOX", Some(guarded.name.as_ref()));
        sys::set_variable(crate::control::EVENTS_VARIABLE, Some(guarded.events.as_ref()));
        caller.restore()?;
        let program = &plan.command[0];
        let Err(error) = nix::unistd::execvp(program, &plan.command);
        let status = if error == nix::Error::ENOENT { NOT_FOUND } else { CANNOT_RUN };
        fail(status, &format!("cannot run {:?}: {}", program.to_string_lossy(), error.desc()))
    }
}

fn apply(filter: &seccompiler::BpfProgram, to_broker: Option<Channel>, plan: &Plan) -> Result<()> {
    let Some(broker) = to_broker else { return Ok(sys::install_filter(filter)?) };
    match sys::install_filter_with_listener(filter) {
        // A process can have one listener, and some container runtimes have taken it.
        Err(error) if error.raw_os_error() == Some(libc::EBUSY) => {
            let problem = format!(
                "{}, and another program supervises this one through seccomp. So `sockets`, the SSH \
                 agent, `request` and unsandboxed commands cannot work; {}",
                doors::UNIX_CAUSE,
                doors::UNIX_REMEDY
            );
            ensure!(!plan.names_sockets, problem);
            let _ = writeln!(io::stderr(), "egresswall: warning: {problem}");
            Ok(sys::install_filter(&seccomp::filter(Unix::None)?)?)
        }
        listener => Ok(broker.send(&(), Some(listener?.as_fd()))?),
    }
}

fn fail(status: u8, message: &str) -> ! {
    let _ = writeln!(io::stderr(), "egresswall: {message}");
    sys::exit(status)
}

/// With an empty bounding set and `NO_ROOT`, not even user 0 regains a capability at `exec`.
fn drop_privileges() -> rustix::io::Result<()> {
    thread::set_no_new_privs(true)?;
    thread::set_capabilities_secure_bits(
        CapabilitiesSecureBits::NO_ROOT | CapabilitiesSecureBits::NO_ROOT_LOCKED,
    )?;
    for bit in 0..u64::BITS {
        match thread::remove_capability_from_bounding_set(CapabilitySet::from_bits_retain(1 << bit))
        {
            Err(Errno::INVAL) => break,
            removed => removed?,
        }
    }
    let none = CapabilitySet::empty();
    thread::set_capabilities(
        None,
        CapabilitySets { effective: none, permitted: none, inheritable: none },
    )
}
