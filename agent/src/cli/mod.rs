//! Arguments in, text out. One file a command.

mod allow;
mod answer;
mod attach;
mod check;
mod daemon;
mod denials;
mod doctor;
mod engine;
mod hook;
mod init;
#[cfg(feature = "kubernetes")]
mod kubernetes;
mod policy_args;
mod presets;
mod reload;
mod report;
mod run;
mod runtime;
mod self_test;
mod status;
mod trust;
mod watch;
mod why;

use std::fmt::Display;
use std::io::{self, Write};
use std::process::ExitCode;

use clap::{CommandFactory, Parser, Subcommand};
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use crate::events::printable;
use crate::sandbox::SETUP_FAILED;

/// An egress firewall for AI agents.
#[derive(Parser)]
#[command(name = "egresswall", version, arg_required_else_help = true)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Run a command in a new sandbox (exit 125 if that fails, and otherwise the command's)
    Run(run::Run),
    /// Print what was refused, and why
    Denials(denials::Denials),
    /// See traffic, denials and requests live, and approve with one key
    Watch(watch::Watch),
    /// Grant a running sandbox one more rule
    Allow(allow::Allow),
    /// From inside a sandbox, ask for a rule and wait (exit 0 granted, 1 refused)
    Request(allow::Ask),
    /// Summarise a run from its events
    Report(report::Report),
    /// Print the policy that a run would have needed
    Learn(report::Events),
    /// Write egresswall.toml from the project's lock files, and trust it
    Init(init::Init),
    /// Judge an agent's tool calls and tell it what was blocked, or install that hook
    Hook(hook::Hook),
    /// Give the verdict and the deciding rule for a destination (exit 0 allowed, 1 denied)
    Why(why::Why),
    /// Validate a policy and warn of risky rules (exit 0 valid, 2 invalid)
    Check(check::Check),
    /// Accept the present content of the project's egresswall.toml
    Trust,
    /// List the built-in presets, or print one
    Presets(presets::Presets),
    /// Probe this host, and prove enforcement with a local self-test
    Doctor(doctor::Doctor),
    /// Serve every user's `run`, and guard units and containers
    Daemon(daemon::Daemon),
    /// Guard a cgroup, a systemd unit, a container or this network namespace
    Attach(attach::Attach),
    /// Stop guarding something that was attached
    Detach(attach::Detach),
    /// List sandboxes, with their rules, pins and counters (exit 1 if one is not well guarded)
    Status(status::Status),
    /// Read the policy files again, and reset the connections that they no longer allow
    Reload,
    /// A container runtime for Docker, which guards each container before it starts
    Runtime(runtime::Runtime),
    /// The parts that the Helm chart runs in a cluster
    #[cfg(feature = "kubernetes")]
    #[command(subcommand)]
    Kubernetes(kubernetes::Kubernetes),
    #[command(hide = true)]
    Engine,
}

/// The whole command line, for manual pages and shell completions.
pub fn command() -> clap::Command {
    Cli::command()
}

/// Runs the command that the process's arguments name.
pub fn main() -> ExitCode {
    if let Some(status) = crate::outside::stand_in() {
        return status;
    }
    #[cfg(feature = "kubernetes")]
    if let Some(status) = crate::kubernetes::plugin() {
        return status;
    }
    if let Some(agent) = hook::agent_alone() {
        return hook::answer(agent, None).unwrap_or_else(no_answer);
    }
    let command = match Cli::try_parse() {
        Ok(cli) => cli.command,
        // Any other status would pass for the wrapped command's.
        Err(error)
            if error.use_stderr()
                && std::env::args_os().nth(1).is_some_and(|word| word == "run") =>
        {
            error.print().ok();
            return SETUP_FAILED.into();
        }
        Err(error) => error.exit(),
    };
    match command {
        Command::Run(run) => run.run(),
        Command::Denials(denials) => conclude(denials.run()),
        Command::Watch(watch) => conclude(watch.run()),
        Command::Allow(allow) => conclude(allow.run()),
        Command::Request(request) => request.run().unwrap_or_else(no_answer),
        Command::Report(report) => report.run().unwrap_or_else(no_answer),
        Command::Learn(events) => events.learn().unwrap_or_else(no_answer),
        Command::Init(init) => init.run().unwrap_or_else(no_answer),
        Command::Hook(hook) => hook.run().unwrap_or_else(no_answer),
        Command::Why(why) => why.run(),
        Command::Check(check) => check.run(),
        Command::Trust => trust::run(),
        Command::Presets(presets) => presets.run(),
        Command::Doctor(doctor) => conclude(doctor.run()),
        Command::Daemon(daemon) => conclude(daemon.run()),
        Command::Attach(attach) => conclude(attach.run()),
        Command::Detach(detach) => conclude(detach.run()),
        Command::Status(status) => conclude(status.run()),
        Command::Reload => conclude(reload::run()),
        Command::Runtime(runtime) => conclude(runtime.run()),
        #[cfg(feature = "kubernetes")]
        Command::Kubernetes(part) => conclude(part.run()),
        Command::Engine => conclude(engine::run()),
    }
}

/// Tells the person something, on standard error. Only its line ends act on a terminal.
fn say(message: impl Display) {
    let lines: Vec<_> = message.to_string().lines().map(printable).collect();
    io::stderr().write_all(format!("egresswall: {}\n", lines.join("\n")).as_bytes()).ok();
}

/// A reader that has had enough is no failure, and does not change the command's status.
fn print_lines(lines: impl IntoIterator<Item = String>) -> io::Result<()> {
    let text: String = lines.into_iter().map(|line| printable(&line) + "\n").collect();
    io::stdout()
        .write_all(text.as_bytes())
        .or_else(|error| if is_unread(&error) { Ok(()) } else { Err(error) })
}

/// Whether an error comes from a standard output that nobody reads, and not from another pipe.
fn is_unread(error: &io::Error) -> bool {
    let stdout = io::stdout();
    let mut closed = [PollFd::new(&stdout, PollFlags::empty())];
    error.kind() == io::ErrorKind::BrokenPipe
        && poll(&mut closed, Some(&Timespec::default())) == Ok(1)
}

fn fail(error: &anyhow::Error, status: u8) -> ExitCode {
    say(format_args!("{error:#}"));
    status.into()
}

fn no_answer(error: anyhow::Error) -> ExitCode {
    fail(&error, answer::FAILED)
}

fn conclude(outcome: anyhow::Result<ExitCode>) -> ExitCode {
    // The error of an engine's socket has a context, and so does not come first.
    outcome.unwrap_or_else(|error| match error.chain().next().and_then(|it| it.downcast_ref()) {
        Some(cause) if is_unread(cause) => ExitCode::SUCCESS,
        _ => fail(&error, 1),
    })
}
