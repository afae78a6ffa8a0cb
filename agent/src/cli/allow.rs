//! `egresswall allow` and `egresswall request`

use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, Result, bail};

use crate::control::{self, Client, Order, Request, Ruling, Seen, Term, Topic};
use crate::events::printable;
use crate::policy::{self, Grant};

#[derive(clap::Args)]
pub struct Allow {
    /// The running sandbox [default: your only one]
    #[arg(long, value_name = "NAME")]
    sandbox: Option<String>,

    /// End the grant after this time, such as 90s, 10m or 2h [default: with the sandbox]
    #[arg(long = "for", value_name = "DURATION", value_parser = policy::duration)]
    duration: Option<Duration>,

    /// Also add the rule to the sandbox's policy file
    #[arg(long, conflicts_with = "duration")]
    save: bool,

    /// Let the name resolve to a private address
    #[arg(long)]
    private: bool,

    /// Take an earlier grant back, and reset its connections
    #[arg(long, conflicts_with_all = ["duration", "save", "private"])]
    revoke: bool,

    /// A network rule, such as example.com, '*.example.com' or localhost:5432
    rule: String,
}

#[derive(clap::Args)]
pub struct Ask {
    /// A network rule, such as example.com or ssh://github.com
    rule: String,

    /// What it is needed for, in a sentence that the person will read
    #[arg(long, value_name = "TEXT")]
    reason: String,
}

impl Allow {
    pub fn run(self) -> Result<ExitCode> {
        let grant = Grant { private: self.private, ..Grant::new(&self.rule)? };
        let (mut engine, sandbox) = self.find()?;
        if self.revoke {
            engine.order(&Request::Order(Order::Revoke {
                sandbox: sandbox.id,
                rule: grant.rule.clone(),
            }))?;
            println!("{} no longer has the grant for {}.", sandbox.name, grant.rule);
            return Ok(ExitCode::SUCCESS);
        }
        for warning in grant.warnings() {
            eprintln!("warning: {warning}");
        }
        let term = if self.save { Term::Saved } else { self.duration.map_or(Term::Run, Term::For) };
        println!("{}", control::approve(&mut engine, &sandbox, grant, term)?);
        Ok(ExitCode::SUCCESS)
    }

    fn find(&self) -> Result<(Client, Seen)> {
        let mut engines = Client::of_every_engine()?;
        let mut all = Vec::new();
        for (index, engine) in engines.iter_mut().enumerate() {
            all.extend(
                engine.look(&Request::Order(Order::Look))?.into_iter().map(|seen| (index, seen)),
            );
        }
        let names: Vec<_> = all.iter().map(|(_, seen)| seen.name.clone()).collect();
        all.retain(|(_, seen)| self.sandbox.as_ref().is_none_or(|name| *name == seen.name));
        // Root sees every user's sandboxes, and two users may have chosen one name.
        let caller = crate::sandbox::Identity::caller()?.uid;
        if self.sandbox.is_some() && all.len() > 1 {
            all.retain(|(_, seen)| seen.owner == caller);
        }
        match (all.pop(), all.is_empty()) {
            (Some((index, seen)), true) => Ok((engines.swap_remove(index), seen)),
            _ if names.is_empty() => bail!("you have no running sandbox"),
            _ => bail!("name one of your running sandboxes with --sandbox: {}", names.join(", ")),
        }
    }
}

impl Ask {
    pub fn run(self) -> Result<ExitCode> {
        let rule = Grant::new(&self.rule)?.rule;
        let mut engine = Client::nearest()?
            .context("this is for use inside a sandbox. From outside, use `egresswall allow`")?;
        let (text, status) = match engine
            .plead(Topic::Network { rule: rule.clone() }, self.reason)?
        {
            Ruling::Allow(words) => (format!("{rule} is open. {words}"), 0),
            Ruling::Deny(words) => (format!("{rule} is refused. {words}"), 1),
            Ruling::Unanswered(words) => (
                format!(
                    "{rule} is refused for now. {words} The request is kept for the person to read."
                ),
                1,
            ),
            Ruling::Pass => return Err(control::out_of_turn()),
        };
        println!("{}", printable(&text));
        Ok(status.into())
    }
}
