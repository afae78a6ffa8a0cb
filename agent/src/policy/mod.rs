//! Parses, merges and decides. It does no I/O but reading its files and keeping the trust store.

mod address;
mod commands;
mod compile;
mod destination;
mod document;
mod edit;
mod error;
mod filesystem;
#[cfg(any(test, feature = "fuzz"))]
pub(crate) mod fuzz;
mod grants;
mod http;
mod index;
mod level;
mod locator;
mod methods;
mod name;
mod network;
mod outline;
mod path;
mod ports;
mod presets;
mod proxy;
mod reviewer;
mod rule;
mod sources;
#[cfg(test)]
mod tests;
mod text;
mod trust;
mod values;
mod warnings;

use std::path::PathBuf;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

pub use address::Scope;
pub use commands::{CommandRule, Commands};
pub use compile::Extent;
pub use destination::{Destination, Host};
pub use edit::{Amendment, replace_file};
pub use error::{Error, Problem};
pub use filesystem::{Filesystem, State, directory_in};
pub use grants::{Grant, rule_for_name};
pub use http::{HttpRefusal, HttpRequest};
pub use name::Name;
pub use network::{Network, Provenance, Reason, Refusal, RuleRef};
pub use ports::Ports;
pub use presets::Preset;
pub use reviewer::{Reviewer, duration};
pub use sources::{FILE_NAME, Request, Sources, decode, project_file};
pub use text::{printable, printable_path};
pub use trust::{Trust, trust_store};
pub use warnings::{HANDOVERS, Warning};

/// What happens to traffic that no rule allows.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Mode {
    #[default]
    Enforce,
    /// Refuse it, unless an approver grants it.
    Ask,
    /// Report it, and block nothing.
    Audit,
}

impl FromStr for Mode {
    type Err = Problem;

    fn from_str(text: &str) -> Result<Self, Problem> {
        match text.trim().to_ascii_lowercase().as_str() {
            "enforce" => Ok(Self::Enforce),
            "audit" => Ok(Self::Audit),
            "ask" => Ok(Self::Ask),
            other => Err(Problem::new(
                format!("there is no mode {}", text::quoted(text)),
                text::nearest(other, &["enforce", "ask", "audit"]),
            )),
        }
    }
}

/// Files, presets and flags, merged. The default denies all network access.
#[derive(Clone, Debug, Default)]
pub struct Policy {
    pub mode: Mode,
    pub network: Network,
    pub filesystem: Filesystem,
    pub commands: Commands,
    pub reviewer: Option<Reviewer>,
    /// Variables to set for the command.
    pub environment: Vec<(String, String)>,
    /// The policy files, by absolute path: both as they were named and with links resolved.
    pub files: Vec<PathBuf>,
    pub warnings: Vec<Warning>,
    /// Soon after its first timed grant ends. An engine has replaced the policy by then; if none
    /// has, the kernel stops honouring it.
    pub deadline: Option<jiff::Timestamp>,
}

impl Policy {
    pub fn compile(sources: &Sources) -> Result<Self, Error> {
        compile::compile(sources, Extent::Whole)
    }

    /// Compiles part of sources that are known to be valid, since the rest is not checked.
    pub fn compile_part(sources: &Sources, extent: Extent) -> Result<Self, Error> {
        compile::compile(sources, extent)
    }

    /// Keeps only the network access that `ceiling` allows too. The ceiling's rules are shared,
    /// not copied. One in audit mode blocks nothing, and so changes nothing.
    pub fn within(mut self, ceiling: &Self) -> Result<Self, Error> {
        if ceiling.mode == Mode::Audit {
            return Ok(self);
        }
        if self.mode == Mode::Audit {
            let label = ceiling.network.own.label();
            let message = format!(
                "audit mode blocks nothing, so it cannot run within the enforced policy {label}"
            );
            return Err(Problem::new(message, "Use the mode \"enforce\".").into());
        }
        self.network = self.network.within(&ceiling.network);
        self.deadline = self.deadline.into_iter().chain(ceiling.deadline).min();
        Ok(self)
    }

    /// Compiles one file's text, for a caller that has no use for its paths.
    pub fn from_text(text: &str) -> Result<Self, Error> {
        let nowhere = "/nonexistent".as_ref();
        Self::compile(&Sources::from_text(FILE_NAME, text, nowhere, nowhere))
    }
}

/// Reads and compiles the policy that was named, or else the nearest one, if that is trusted.
pub fn load(request: &Request) -> Result<(Sources, Policy), Error> {
    let found = match request.policy {
        Some(_) => None,
        None => sources::nearest_file()?,
    };
    let sources = Sources::read(&Request {
        policy: request.policy.clone().or(found.clone()),
        ..request.clone()
    })?;
    let policy = Policy::compile(&sources)?;
    if found.is_some() {
        Trust::require(&sources)?;
    }
    Ok((sources, policy))
}
