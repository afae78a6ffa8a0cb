//! Runs the reviewer: a question on its standard input, and a word on its standard output.

use std::fs::File;
use std::io::{self, Read, Seek, Write};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Stdio;

use anyhow::{Context, Result, bail, ensure};
use rustix::fs::{MemfdFlags, memfd_create};
use rustix::process::{Pid, Signal, kill_process_group};

use super::command::ends_within;
use super::setting::Setting;
use crate::control::{Question, Ruling};
use crate::events::untrusted;
use crate::policy::{Reviewer, printable_path};

/// Set for the reviewer. If that is an agent, its own hook must not ask for a review.
pub const REVIEWING: &str = "EGRESSWALL_REVIEWING";

pub struct Review {
    reviewer: Reviewer,
    program: PathBuf,
    setting: Setting,
}

/// A review for a hook that runs in no sandbox.
pub fn review_here(reviewer: &Reviewer, question: &Question) -> Result<Ruling> {
    if !question.is_for_reviewer() {
        return Ok(Ruling::Pass);
    }
    let review = Review::new(reviewer, &Setting::apart_from(Vec::new()))?;
    Ok(review.ruling(&serde_json::to_vec(question)?))
}

impl Review {
    pub fn new(reviewer: &Reviewer, setting: &Setting) -> Result<Self> {
        let program = setting.find(&reviewer.program)?;
        let program = program.with_context(|| {
            format!("{} is no executable program", printable_path(&reviewer.program))
        })?;
        setting.check_started(setting.sought_by(&program, &reviewer.arguments))?;
        // A script or a prompt that the sandbox can edit is the sandbox's own answer.
        for argument in &reviewer.arguments {
            let path = Path::new(
                argument
                    .split_once("=/")
                    .map_or(argument.as_str(), |(option, _)| &argument[option.len() + 1..]),
            );
            if path.is_absolute() || path.is_file() {
                setting.check(&std::path::absolute(path)?)?;
            }
        }
        Ok(Self { reviewer: reviewer.clone(), program, setting: setting.clone() })
    }

    pub fn serve(&self, mut socket: UnixStream) {
        let mut question = Vec::new();
        if socket.read_to_end(&mut question).is_ok() {
            // The engine takes silence for a failure.
            serde_json::to_writer(socket, &self.ruling(&question)).ok();
        }
    }

    fn ruling(&self, question: &[u8]) -> Ruling {
        self.run(question)
            .unwrap_or_else(|error| Ruling::Unanswered(format!("The reviewer failed: {error:#}.")))
    }

    fn run(&self, question: &[u8]) -> Result<Ruling> {
        // With files for streams, a reviewer that reads nothing or leaves a child holds nobody up.
        let file = || io::Result::Ok(File::from(memfd_create("review", MemfdFlags::CLOEXEC)?));
        let (mut input, mut output) = (file()?, file()?);
        input.write_all(&[question, b"\n"].concat())?;
        input.rewind()?;
        let mut command = self.setting.command(Some(&self.program))?;
        command
            .args(&self.reviewer.arguments)
            .env(REVIEWING, "1")
            .current_dir("/")
            .process_group(0);
        let mut child =
            command.stdin(input).stdout(output.try_clone()?).stderr(Stdio::null()).spawn()?;
        let ended = ends_within(&child, Some(self.reviewer.timeout), None);
        kill_process_group(Pid::from_child(&child), Signal::KILL).ok();
        let status = child.wait()?;
        ensure!(ended?, "it gave no answer in {:?}", self.reviewer.timeout);
        ensure!(status.success(), "it ended with {status}");
        let mut answer = Vec::new();
        output.rewind()?;
        output.take(4096).read_to_end(&mut answer)?;
        read(&String::from_utf8_lossy(&answer))
    }
}

/// The first word decides, and the rest is the reason.
fn read(answer: &str) -> Result<Ruling> {
    let mut words = answer.split_whitespace();
    let first = words.next().unwrap_or_default().trim_matches(['*', '`', '"', '.', ',', ':', '!']);
    let reason = untrusted(words.collect::<Vec<_>>().join(" ").as_bytes());
    let said = |verb| format!("The reviewer {verb} it. {reason}").trim_end().to_owned();
    match first.to_ascii_lowercase().as_str() {
        "allow" => Ok(Ruling::Allow(said("allowed"))),
        "deny" => Ok(Ruling::Deny(said("denied"))),
        "ask" => Ok(Ruling::Pass),
        _ => bail!("its answer does not start with allow, deny or ask"),
    }
}
