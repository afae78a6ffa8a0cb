//! The tool-call hook: it judges a call before it runs, and afterwards tells the agent what was
//! blocked. It is advice to a willing agent. The sandbox holds without it.

mod agent;
mod appeal;
mod briefing;
mod call;
mod commands;
mod credentials;
mod files;
#[cfg(any(test, feature = "fuzz"))]
pub(crate) mod fuzz;
mod install;
mod judge;
mod news;
mod record;
mod search;
mod shell;
#[cfg(test)]
mod tests;
mod urls;

use std::io::Read;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::Result;

pub use agent::{Agent, Answer};
pub use install::Settings;

use crate::events::{Event, Verdict};
use crate::policy::{self, Extent, Policy, Request, Sources};
use appeal::Outcome;
use call::{Call, Moment};

const MOST_GRANTS: usize = 20;
const LAST_APPEAL: Duration = Duration::from_secs(30);

/// Answers the call on `input`. `file` takes the place of the sandbox's or the project's policy.
pub fn answer(agent: Agent, input: impl Read, file: Option<&Path>) -> Answer {
    let events = crate::control::own_events();
    let events = events.as_deref();
    let call = match Call::read(input) {
        Ok(call) => call,
        Err(error) => {
            let event = Event { tool: Some("hook".to_owned()), ..judge::not_understood(&error) };
            record::record(&event, events);
            return Answer::block(&event);
        }
    };
    let context = match call.moment {
        Moment::Before => return before(agent, &call, file, events),
        Moment::Start => policy(&call, file, events).map(|policy| {
            events.inspect(|events| news::start(events, &call.session));
            policy.map(|policy| briefing::write(&policy, events.is_some()))
        }),
        Moment::After => events.map_or(Ok(None), |events| news::take(events, &call.session)),
        Moment::Other => Ok(None),
    };
    context.map_or_else(|error| Answer::warn(&error), |text| agent.context(&call, text))
}

fn before(agent: Agent, call: &Call, file: Option<&Path>, events: Option<&Path>) -> Answer {
    let judged = decide(call, file, events);
    let mut decision = judged.unwrap_or_else(|error| Some(judge::not_understood(&error)));
    if let Some(event) = &mut decision {
        event.tool = Some(crate::events::untrusted(call.tool.as_bytes()));
        if events.is_some() {
            *event = event.clone().asking();
        }
        record::record(event, events);
    }
    agent.decision(call, decision.filter(|event| event.verdict != Verdict::WouldDeny).as_ref())
}

fn decide(call: &Call, file: Option<&Path>, events: Option<&Path>) -> Result<Option<Event>> {
    // An agent lets a call through if its hook times out, which a second wait might make it do.
    let start = Instant::now();
    for _ in 0..MOST_GRANTS {
        let Some(policy) = policy(call, file, events)? else { return Ok(None) };
        let judged = judge::judge(call, &policy, events.is_some())?;
        if start.elapsed() > LAST_APPEAL {
            return Ok(judged);
        }
        if let Outcome::Decided(decision) = appeal::appeal(call, &policy, events.is_some(), judged)?
        {
            return Ok(decision);
        }
    }
    anyhow::bail!("it needs over {MOST_GRANTS} grants")
}

/// None outside a sandbox, in a project that has no policy.
fn policy(call: &Call, file: Option<&Path>, events: Option<&Path>) -> Result<Option<Policy>> {
    if let Some(file) = file {
        let (sources, policy) = policy::load(&Request::file(file.to_owned()))?;
        let own = events.and_then(|events| Sources::of_sandbox(events).ok());
        return Ok(Some(match own.filter(|own| !own.grants().is_empty()) {
            Some(own) => Policy::compile(&sources.with_grants(own.grants().to_vec()))?,
            None => policy,
        }));
    }
    if let Some(events) = events {
        let extent = if call.moment == Moment::Start { Extent::Rules } else { judge::extent(call) };
        return Ok(Some(Policy::compile_part(&Sources::of_sandbox(events)?, extent)?));
    }
    // An agent that leaves its project is still under the project's policy.
    let project = ["CLAUDE_PROJECT_DIR", "GEMINI_PROJECT_DIR", "CURSOR_PROJECT_DIR"];
    let project = project.into_iter().filter_map(std::env::var_os).map(PathBuf::from);
    for directory in project.chain([call.cwd.clone()]) {
        // The process is already where the agent started it, if that directory is gone.
        std::env::set_current_dir(directory).ok();
        let (sources, policy) = policy::load(&Request::default())?;
        if sources.texts().next().is_some() {
            return Ok(Some(policy));
        }
    }
    Ok(None)
}
