//! Finds what a tool call would reach, read or run, and has each judged.

use anyhow::{Context, Result, bail, ensure};
use serde_json::Value;

use super::call::Call;
use super::credentials::Credentials;
use super::files::Hidden;
use super::search::Narrowing;
use super::{commands, urls};
use crate::events::{Event, Verdict, printable};
use crate::policy::{Extent, Mode, Policy, Reason};
use crate::report::Need;

const PATH_KEYS: &[&str] = &[
    "file_path",
    "file_paths",
    "filePath",
    "local_path",
    "scriptPath",
    "path",
    "paths",
    "absolute_path",
    "notebook_path",
    "dir_path",
    "target_file",
    "target_directory",
];
const MOST_URLS: usize = 10_000;
/// An MCP tool is approved for its URL only if its name says that it goes there. Any other could
/// be handed an allowed URL that it has no use for.
const FETCHING: &[&str] = &["fetch", "navigate", "goto", "visit", "browse", "scrape"];

/// What a tool does, under any agent's name for it.
enum Tool {
    Shell,
    Fetch,
    File,
    /// It replaces a file, and reads none.
    Write,
    Search,
    Mcp,
    /// It may list, read or upload any path that it is given.
    Other,
}

impl Tool {
    fn of(call: &Call) -> Self {
        let tool = call.tool.to_ascii_lowercase();
        match tool.as_str() {
            "monitor" if call.input.get("command").is_none_or(Value::is_null) => Self::Mcp,
            "bash" | "shell" | "run_shell_command" | "shell_command" | "exec_command"
            | "local_shell" | "monitor" => Self::Shell,
            "webfetch" | "web_fetch" => Self::Fetch,
            "read" | "readfile" | "read_file" | "notebookread" | "edit" | "multiedit"
            | "notebookedit" | "replace" | "view_image" => Self::File,
            "write" | "write_file" | "delete" => Self::Write,
            "grep" | "grep_search" | "search_file_content" | "read_many_files" => Self::Search,
            _ if tool.replace('_', "").starts_with("readmcpresource") => Self::Mcp,
            _ if tool.starts_with("mcp_") || tool.starts_with("mcp:") => Self::Mcp,
            _ => Self::Other,
        }
    }
}

/// How much of the policy the call is judged by.
pub fn extent(call: &Call) -> Extent {
    match Tool::of(call) {
        Tool::Fetch | Tool::Mcp => Extent::Rules,
        _ => Extent::FilesAndCommands,
    }
}

/// The decision, or none if no rule speaks of the call. An error means that it cannot be judged.
pub fn judge(call: &Call, policy: &Policy, sandboxed: bool) -> Result<Option<Event>> {
    let mut hidden = Hidden::new(&policy.filesystem.deny_read, &call.cwd);
    // A sandbox has covered them already, and knows which of them its presets open.
    hidden.credentials = (!sandboxed).then(|| Credentials::but_for(&policy.filesystem.allow_read));
    hidden.sandboxed = sandboxed;
    let paths = call.strings(PATH_KEYS);
    match Tool::of(call) {
        Tool::Shell => {
            // Claude Code's prompt is all that keeps such a command in its own sandbox.
            let escapes = call.input.get("dangerouslyDisableSandbox").is_some_and(|it| it != false);
            let event = commands::judge(&script(call)?, &policy.commands, &hidden)?;
            Ok(event.filter(|event| event.is_denial() || !escapes))
        }
        Tool::Fetch => fetch(call, policy, &hidden),
        Tool::File if paths.is_empty() => bail!("it names no file"),
        Tool::File | Tool::Other => hidden.judge(&paths),
        Tool::Search => hidden.judge_search(&paths, &narrowing(call)),
        Tool::Mcp => mcp(call, policy, &hidden),
        Tool::Write => Ok(None),
    }
}

pub fn not_understood(error: &anyhow::Error) -> Event {
    let words: Vec<_> = format!("{error:#}").split_whitespace().map(printable).collect();
    let cause = words.join(" ");
    let cause = cause[..cause.floor_char_boundary(1000)].trim_end_matches('.');
    let message = format!("This call cannot be judged: {cause}.");
    Event::refused(Mode::Enforce, Reason::NotUnderstood.into()).message(message)
}

fn script(call: &Call) -> Result<String> {
    let command = call.input.get("command").or(call.input.get("cmd"));
    match command.context("it holds no command")? {
        Value::String(script) => Ok(script.clone()),
        words => {
            let words: Vec<String> =
                serde_json::from_value(words.clone()).context("its command")?;
            Ok(shlex::try_join(words.iter().map(String::as_str))?)
        }
    }
}

/// Claude Code takes several globs in one string. Gemini CLI takes one, or a list with no `!`.
fn narrowing(call: &Call) -> Narrowing {
    let mut narrowing = Narrowing::default();
    let words = call.strings(&["glob"]).into_iter().flat_map(str::split_whitespace);
    let globs = words.flat_map(|word| word.split(move |c| c == ',' && !word.contains('{')));
    let globs = globs.chain(call.strings(&["include_pattern"]));
    globs.filter(|glob| !glob.is_empty()).for_each(|glob| narrowing.add(glob));
    narrowing.wanted.extend(call.strings(&["include"]).iter().map(|glob| glob.replace('\\', "/")));
    narrowing
}

fn count_urls(call: &Call) -> Result<()> {
    let links: usize = call.fields().iter().map(|(_, text)| text.matches("://").count()).sum();
    ensure!(links <= MOST_URLS, "it holds over {MOST_URLS} URLs");
    Ok(())
}

fn fetch(call: &Call, policy: &Policy, hidden: &Hidden) -> Result<Option<Event>> {
    count_urls(call)?;
    let mut found: Vec<_> = call.strings(&["url", "urls"]).into_iter().map(String::from).collect();
    // Gemini CLI's tool opens the URLs in its prompt, even if it is given another.
    if found.is_empty() || call.tool == "web_fetch" {
        for prompt in call.strings(&["prompt"]) {
            found.extend(urls::in_prose(prompt).map(String::from).chain(urls::as_words(prompt)));
        }
    }
    ensure!(!found.is_empty(), "it names no URL");
    let judged = found.iter().map(|url| urls::judge(url, "GET", policy, hidden));
    Ok(all(judged.collect::<Result<_>>()?))
}

fn mcp(call: &Call, policy: &Policy, hidden: &Hidden) -> Result<Option<Event>> {
    let method = call.strings(&["method"]).first().map(|method| method.trim().to_uppercase());
    let method = method.filter(|method| urls::METHODS.contains(&method.as_str()));
    let method = method.as_deref().unwrap_or("GET");
    count_urls(call)?;
    let mut judged = Vec::new();
    for (key, text) in call.fields() {
        if urls::is_target(key, text) {
            judged.push(urls::judge(text, method, policy, hidden)?);
        } else if PATH_KEYS.contains(&key) {
            judged.push(hidden.judge(&[text])?);
        } else {
            // A link in a comment or a file is no connection, so only a deny rule stops it.
            judged.extend(urls::in_prose(text).map(|url| {
                let event = urls::judge(url, "GET", policy, hidden).ok().flatten();
                event.filter(|event| event.reason == Some(Reason::DeniedByRule))
            }));
        }
    }
    let name = call.tool.rsplit("__").next().unwrap_or_default().to_ascii_lowercase();
    let fetches = name.split(['_', '-', ':']).any(|word| FETCHING.contains(&word));
    Ok(all(judged).filter(|event| event.is_denial() || (fetches && method == "GET")))
}

/// One refusal refuses the call, and it is allowed only if every part is. A refusal that can be
/// appealed comes after those that cannot, or one yes would let them through.
fn all(parts: Vec<Option<Event>>) -> Option<Event> {
    let rank = |part: &Option<Event>| match part {
        Some(event) if event.verdict == Verdict::Deny => match Need::of(event) {
            None => u8::from(event.rule.is_none()),
            Some(_) => 2 + u8::from(event.rule.is_none()),
        },
        Some(event) if event.verdict != Verdict::Allow => 4,
        None => 5,
        Some(_) => 6,
    };
    parts.into_iter().min_by_key(rank)?
}
