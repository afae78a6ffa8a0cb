//! Inside a sandbox, this program comes first in `PATH` under each unsandboxed command's name.

use std::env;
use std::ffi::{OsStr, OsString};
use std::io::{self, Write};
use std::os::fd::AsFd;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, ExitCode};

use anyhow::{Context, Result, anyhow};

use crate::control::{Client, Plea, Request, receive_message, send_message};
use crate::engine::{Footprint, RUNTIME};
use crate::policy::{Policy, Sources};
use crate::sandbox::{CANNOT_RUN, NOT_FOUND};
use crate::sys::started_as;

/// If the process was started as such a command, runs it and gives its status.
pub fn stand_in() -> Option<ExitCode> {
    let link = started_as().filter(|path| path.starts_with(RUNTIME))?;
    let (name, directory) = (link.file_name()?, link.parent()?.parent()?);
    let status = run(name, directory).unwrap_or_else(|error| {
        writeln!(io::stderr(), "egresswall: cannot run {}: {error:#}", name.display()).ok();
        if format!("{error:#}").contains("no such executable") { NOT_FOUND } else { CANNOT_RUN }
    });
    Some(status.into())
}

fn run(name: &OsStr, directory: &Path) -> Result<u8> {
    let events = directory.join("events.jsonl");
    let words: Vec<_> = [name.to_owned()].into_iter().chain(env::args_os().skip(1)).collect();
    let texts = words.iter().cloned().map(OsString::into_string).collect::<Result<Vec<_>, _>>();
    let policy = Policy::compile(&Sources::of_sandbox(&events)?)?;
    let Some(words) = texts.ok().filter(|words| policy.commands.leaves(words).is_some()) else {
        return Err(run_inside(&words));
    };

    let (ours, theirs) = super::packet_pair()?;
    let (stdin, stdout, stderr) = (io::stdin(), io::stdout(), io::stderr());
    send_message(&ours, &env::current_dir()?, &[stdin.as_fd(), stdout.as_fd(), stderr.as_fd()])?;
    let engine = Client::connect(&Footprint::agent_socket_beside(&events))?;
    let mut engine = engine.context("this sandbox's engine is not running")?;
    engine.ask_with(&Request::Plea(Plea::Outside { words }), theirs.as_fd())?;
    drop((engine, theirs));
    let (outcome, _): (Result<u8, String>, _) = receive_message(&ours)
        .ok()
        .context("`run` has dropped it. It runs at most 64 at a time")?;
    outcome.map_err(|message| anyhow!(message))
}

/// Becomes the program that the name would otherwise have found.
fn run_inside(words: &[OsString]) -> anyhow::Error {
    let path = env::var_os("PATH").unwrap_or_default();
    let places = env::split_paths(&path).filter(|directory| !directory.starts_with(RUNTIME));
    match places.map(|directory| directory.join(&words[0])).find(|path| path.is_file()) {
        Some(program) => Command::new(program).arg0(&words[0]).args(&words[1..]).exec().into(),
        None => anyhow!("there is no such executable program"),
    }
}
