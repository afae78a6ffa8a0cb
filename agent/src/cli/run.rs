//! `egresswall run`

use std::ffi::OsString;
use std::fs::File;
use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result};

use super::policy_args::PolicyArgs;
use crate::control::{self, Companion, Start};
use crate::events::{Summary, printable};
use crate::outside::Outside;
use crate::relay::CallerTrust;
use crate::sandbox::{self, Guarded, Identity, Plan, SETUP_FAILED};
use crate::{engine, policy};

/// How many kinds of denial the summary at exit lists.
const LISTED: usize = 5;

#[derive(clap::Args)]
pub struct Run {
    #[command(flatten)]
    policy: PolicyArgs,

    /// The sandbox's name, in events and `status` [default: run-ID]
    #[arg(long)]
    name: Option<String>,

    /// Append the sandbox's events to this file, as JSON Lines
    #[arg(long, value_name = "FILE")]
    events: Option<PathBuf>,

    /// Run the command as this user; needs root [default: the caller, also under sudo]
    #[arg(long)]
    user: Option<String>,

    /// The command and its arguments
    #[arg(required = true, trailing_var_arg = true, value_name = "CMD")]
    command: Vec<OsString>,
}

impl Run {
    pub fn run(self) -> ExitCode {
        self.launch().unwrap_or_else(|error| super::fail(&error, SETUP_FAILED))
    }

    fn launch(self) -> Result<ExitCode> {
        self.name.as_deref().map(engine::check_name).transpose()?;
        sandbox::check_nesting()?;
        let identity = self.user.as_deref().map_or_else(Identity::caller, Identity::named)?;
        // Root has to reach its engine before it becomes the user. Anyone else may be asked for
        // a password, and should first hear of a mistake in the policy.
        let early = match control::engine_for_run()? {
            None if rustix::process::geteuid().is_root() => Some(control::start_private()?),
            running => running,
        };
        identity.assume()?;

        let request = policy::Request { proxies: true, ..self.policy.request() };
        let (sources, policy) = policy::load(&request)?;
        for warning in policy.warnings.iter().filter(|warning| warning.at_run) {
            super::say(format_args!("warning: {warning}"));
        }
        if let Some(path) = &self.events {
            sandbox::check_events(&policy, &identity, path)?;
        }
        let copy = self.events.as_ref().map(open_events).transpose()?;
        let protect = self.events.iter().map(std::path::absolute).collect::<io::Result<_>>()?;
        let plan = Plan::new(&policy, identity, self.command, protect)?;

        let outside = Outside::new(&policy, &plan)?;

        let mut client = early.map_or_else(control::start_private, Ok)?;
        let writable = plan.writable();
        let held = sandbox::fork(plan)?;
        let start = Start {
            name: self.name,
            sources,
            unix_guard: sandbox::needs_unix_guard(),
            trust: CallerTrust::of_this_process(),
        };
        let mut started = client.start(start, held.pid())?;
        let outside = outside.map(|outside| outside.employ(&mut started)).transpose()?;
        let companion = Companion::new(client, &started, copy, request, policy, &writable)?;
        let running = held.release(Guarded {
            name: started.name,
            directory: started.directory,
            events: started.events,
            unix_guarded: started.unix_guarded,
            environment: started.environment,
        })?;
        outside.map(|outside| outside.start()).transpose()?;

        let (finished, summary) =
            companion.accompany(|text| super::say(text), || running.wait())?;
        let finished = finished?;
        summarise(&summary).ok();
        finished.notes.iter().for_each(super::say);
        Ok(finished.exit_code())
    }
}

fn open_events(path: &PathBuf) -> Result<File> {
    let file = File::options().append(true).create(true).mode(0o600).open(path);
    file.with_context(|| format!("cannot write events to {}", policy::printable_path(path)))
}

fn summarise(summary: &Summary) -> io::Result<()> {
    let (denials, total) = (summary.sentences(), summary.total());
    let mut text = match total {
        0 => return Ok(()),
        1 => "egresswall: 1 denial\n".to_owned(),
        _ => format!("egresswall: {total} denials\n"),
    };
    // Without --events, this is all that is left of a request.
    let (requests, denials): (Vec<_>, Vec<_>) =
        denials.iter().partition(|event| event.asked.is_some());
    for request in requests.iter().take(10 * LISTED) {
        text += &format!(
            "  {request} It said: {}\n",
            printable(request.purpose.as_deref().unwrap_or_default())
        );
    }
    for denial in denials.iter().take(LISTED) {
        let advice = denial.hint.clone().or(denial.fix_outside());
        let advice = advice.map(|advice| format!(" {}", printable(&advice))).unwrap_or_default();
        text += &format!("  {denial}{advice}\n");
    }
    let more = denials.len().saturating_sub(LISTED) + requests.len().saturating_sub(10 * LISTED);
    if more != 0 {
        text += &format!("  and {more} more; --events FILE keeps them all\n");
    }
    io::stderr().write_all(text.as_bytes())
}
