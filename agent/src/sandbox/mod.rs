//! Starts a command that cannot leave its cgroup, reach outside processes or change protected files.
//!
//! ```text
//! run ── init (pid 1 of new namespaces) ── the command
//! ```
//!
//! All three stay in the caller's session and process group, so the terminal and job control work
//! as they do without a sandbox.

mod broker;
mod channel;
mod comforts;
mod command;
mod credentials;
mod deny;
mod descriptors;
mod devices;
mod doors;
mod forward;
mod git;
mod glob;
mod grants;
mod hard_links;
mod identity;
mod init;
mod landlock;
mod launch;
mod layout;
mod logins;
mod mirror;
mod mounts;
mod nested;
mod paths;
mod plan;
mod protected;
mod review;
mod seccomp;
mod seed;
mod state;
mod supervise;
mod sys;
mod view;
mod walk;
mod watch;

pub use command::{CANNOT_RUN, NOT_FOUND};
pub use credentials::own_credentials;
pub use doors::{Door, doors, needs_unix_guard};
pub use identity::Identity;
pub use launch::{Guarded, Held, fork};
pub use nested::{check as check_nesting, is_inside as is_nested};
pub use paths::resolve;
pub use plan::{Plan, check_events};
pub use supervise::{Finished, Running};
#[cfg(any(test, feature = "fuzz"))]
pub(crate) use {glob::fuzz as glob_fuzz, logins::fuzz as logins_fuzz};

/// The exit status when the sandbox could not be set up, as in `env`.
pub const SETUP_FAILED: u8 = 125;
