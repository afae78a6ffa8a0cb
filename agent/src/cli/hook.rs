//! `egresswall hook`

use std::io::{self, IsTerminal, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Result, ensure};

use crate::hook::{self, Agent, Answer, Settings};
use crate::policy::{self, Request, printable_path};

#[derive(clap::Args)]
#[command(args_conflicts_with_subcommands = true, arg_required_else_help = true)]
pub struct Hook {
    #[command(subcommand)]
    action: Option<Action>,

    /// The agent whose call is on standard input
    agent: Option<Agent>,

    /// The policy file [default: the sandbox's policy, or the nearest trusted egresswall.toml]
    #[arg(long, value_name = "FILE", requires = "agent")]
    policy: Option<PathBuf>,
}

#[derive(clap::Subcommand)]
enum Action {
    /// Add the hook to an agent's settings, and keep all else there
    Install {
        #[command(flatten)]
        place: Place,

        /// Have the hook use this policy file
        #[arg(long, value_name = "FILE")]
        policy: Option<PathBuf>,
    },
    /// Take the hook out of an agent's settings
    Uninstall(Place),
}

#[derive(clap::Args)]
struct Place {
    agent: Agent,

    /// Change your own settings, for every project, and not those in this directory
    #[arg(long)]
    user: bool,
}

impl Hook {
    pub fn run(self) -> Result<ExitCode> {
        match self.action {
            None => return answer(self.agent.unwrap_or(Agent::Generic), self.policy),
            Some(Action::Install { place, policy }) => {
                if let Some(file) = &policy {
                    policy::load(&Request::file(file.clone()))?;
                }
                let settings = Settings::find(place.agent, place.user)?;
                let changed = settings.install(policy.as_deref())?;
                let done = if changed { "Installed the hook in" } else { "The hook is already in" };
                println!("{done} {}.", printable_path(&settings.path));
                if changed && place.agent == Agent::Codex {
                    println!("Codex runs a new hook only once you have trusted it there.");
                }
            }
            Some(Action::Uninstall(place)) => {
                let settings = Settings::find(place.agent, place.user)?;
                let changed = settings.uninstall()?;
                let done = if changed { "Removed the hook from" } else { "The hook is not in" };
                println!("{done} {}.", printable_path(&settings.path));
            }
        }
        Ok(ExitCode::SUCCESS)
    }
}

/// The agent, if the arguments are just `hook AGENT`. Building the whole command line would take a
/// fifth of such a call.
pub fn agent_alone() -> Option<Agent> {
    let [verb, agent] = &Vec::from_iter(std::env::args_os().skip(1))[..] else { return None };
    clap::ValueEnum::from_str(agent.to_str().filter(|_| verb == "hook")?, false).ok()
}

pub fn answer(agent: Agent, policy: Option<PathBuf>) -> Result<ExitCode> {
    ensure!(
        !io::stdin().is_terminal(),
        "an agent runs this, with a call on standard input. `egresswall hook install` sets that up"
    );
    // An agent goes on with the call after a crash.
    std::panic::set_hook(Box::new(|panic| {
        writeln!(io::stderr(), "Blocked by egresswall: its hook failed: {panic}").ok();
        std::process::exit(Answer::BLOCK.into());
    }));
    let answer = hook::answer(agent, io::stdin().lock(), policy.as_deref());
    io::stderr().write_all(answer.stderr.as_bytes()).ok();
    io::stdout().write_all(answer.stdout.as_bytes())?;
    Ok(answer.status.into())
}
