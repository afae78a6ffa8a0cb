//! What a sandbox may say. None of it is believed.

use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use tokio::time::Instant;

use super::{Desk, Job, Plea, Ruling, Topic};
use crate::control::foreign::Foreign;
use crate::control::{Peer, Reply, Server};
use crate::engine::Sandbox;
use crate::events::{Event, printable, untrusted};
use crate::policy::{Grant, Mode, Reason};

const LONGEST_NOTE: usize = 8 << 10;
const LONGEST_CALL: usize = 1 << 20;
const LONGEST_LOGGED_COMMAND: usize = 4 << 10;
/// A sandbox may have 2 MiB of its own words logged at once, and then 500 bytes a second.
const BURST: u32 = 2 << 20;
const BYTE: Duration = Duration::from_millis(2);
/// In `tool`, these mark what the engine itself vouches for.
const OURS: [&str; 3] = ["grant", "request", "unsandboxed"];

impl Server {
    pub(in crate::control) async fn hear(
        self: &Arc<Self>,
        plea: Plea,
        peer: &Peer,
        descriptor: Option<Foreign<OwnedFd>>,
    ) -> Result<Reply> {
        let sandbox = peer.inside.as_ref();
        let sandbox = sandbox
            .context("this is for use inside a sandbox. From outside, use `egresswall allow`")?;
        match plea {
            Plea::Ask { topic, purpose } => {
                let purpose = untrusted(purpose.trim().as_bytes());
                return Ok(Reply::Ruling(match topic {
                    Topic::Network { rule } => {
                        self.request(sandbox, Grant::new(&rule)?, purpose).await
                    }
                    Topic::Tool { ref tool, .. } => {
                        let policy = sandbox.policy();
                        let is_seen =
                            policy.reviewer.as_ref().is_some_and(|reviewer| reviewer.sees(tool));
                        ensure!(is_seen, "no reviewer sees this tool");
                        ensure!(
                            serde_json::to_vec(&topic)?.len() <= LONGEST_CALL,
                            "it is over 1 MiB, which is too long to review"
                        );
                        self.ask(sandbox, topic, purpose).await
                    }
                }));
            }
            Plea::Note(event) => {
                ensure!(event.to_line().len() <= LONGEST_NOTE, "the note is over 8 KiB");
                let tool = event.tool.clone().filter(|tool| !OURS.contains(&tool.as_str()));
                let tool = tool.or(Some("hook".to_owned()));
                // With a process, it would read as something that the kernel saw.
                let event =
                    Event { pid: None, process: None, asked: None, rule_text: None, ..*event };
                self.log_within_budget(sandbox, Event { v: 1, tool, count: 1, ..event });
            }
            Plea::Outside { words } => {
                let policy = sandbox.policy();
                let Some(rule) = policy.commands.leaves(&words) else {
                    bail!("commands.unsandboxed does not cover this command");
                };
                let line = shlex::try_join(words.iter().map(String::as_str))?;
                let kept = &line[..line.floor_char_boundary(LONGEST_LOGGED_COMMAND)];
                let command = printable(kept) + if kept.len() < line.len() { "…" } else { "" };
                let event =
                    Event::allowed(Some(&rule.cited)).message("It ran outside the sandbox.");
                let socket = descriptor.context("the command's socket is missing")?;
                let (tool, command) = (Some("unsandboxed".to_owned()), Some(command));
                let event = Event { tool, command, ..event };
                ensure!(
                    self.desk(sandbox).affords(&event),
                    "commands come too fast to be logged. Try again shortly"
                );
                self.desk(sandbox).hand_over(&Job::Run { words }, &socket)?;
                sandbox.log.record_each(event);
            }
        }
        Ok(Reply::Done(Vec::new()))
    }

    fn log_within_budget(&self, sandbox: &Sandbox, event: Event) {
        match self.desk(sandbox).affords(&event) {
            true => sandbox.log.record_each(event),
            false => sandbox.log.lose(event.verdict, 1),
        }
    }

    async fn request(
        self: &Arc<Self>,
        sandbox: &Arc<Sandbox>,
        grant: Grant,
        purpose: String,
    ) -> Ruling {
        let policy = sandbox.policy();
        if let Some(rule) = grant.needless(&policy) {
            return Ruling::Allow(format!("It is allowed already, by {}.", rule.origin));
        }
        let (ruling, refusal) = match grant.overruled(&policy) {
            Some(refusal) => {
                let hint = refusal.rule.as_ref().and_then(|rule| rule.hint.as_ref());
                let hint =
                    hint.map(|hint| format!(" The policy's hint: {hint}")).unwrap_or_default();
                (
                    Ruling::Deny(format!(
                        "A rule denies it, and no approval overrides that.{hint}"
                    )),
                    refusal,
                )
            }
            None => {
                let topic = Topic::Network { rule: grant.rule.clone() };
                (self.ask(sandbox, topic, purpose.clone()).await, Reason::NotApproved.into())
            }
        };
        if let Ruling::Deny(words) | Ruling::Unanswered(words) = &ruling {
            let event = Event::refused(Mode::Enforce, refusal)
                .message(format!("{} was asked for. {words}", grant.rule));
            let (tool, asked) = (Some("request".to_owned()), Some(grant.rule));
            self.log_within_budget(sandbox, Event { tool, asked, purpose: Some(purpose), ..event });
        }
        ruling
    }
}

impl Desk {
    /// Keeps a sandbox from pushing the night's earlier events out of its log.
    fn affords(&self, event: &Event) -> bool {
        let (now, mut state) = (Instant::now(), self.state.lock());
        let cost = BYTE * (event.to_line().len() + 200) as u32;
        let paid = state.paid_until.map_or(now, |time| time.max(now)) + cost;
        let affords = paid <= now + BYTE * BURST;
        if affords {
            state.paid_until = Some(paid);
        }
        affords
    }
}
