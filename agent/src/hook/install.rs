//! Puts the hook into an agent's settings, and takes it out. All else in the file stays as it is.

use std::path::{Path, PathBuf};
use std::{env, fs, io};

use anyhow::{Context, Result, bail};
use clap::ValueEnum;
use jsonc_parser::cst::{CstArray, CstInputValue, CstNode, CstObject, CstRootNode};
use jsonc_parser::{ParseOptions, json};

use super::Agent;
use crate::policy::{printable_path, replace_file};

/// Longer than a request waits for its answer, since a hook that times out blocks nothing.
const TIMEOUT_SECONDS: u32 = 600;

pub struct Settings {
    agent: Agent,
    pub path: PathBuf,
}

impl Settings {
    /// The settings of the project in the working directory, or else the user's.
    pub fn find(agent: Agent, user: bool) -> Result<Self> {
        let (directory, file, variable) = match agent {
            Agent::ClaudeCode => (".claude", "settings.json", Some("CLAUDE_CONFIG_DIR")),
            Agent::Codex => (".codex", "hooks.json", Some("CODEX_HOME")),
            Agent::Gemini => (".gemini", "settings.json", Some("GEMINI_CLI_HOME")),
            Agent::Cursor => (".cursor", "hooks.json", None),
            Agent::Generic => {
                bail!("`generic` has no settings. Have your agent run `egresswall hook generic`")
            }
        };
        let moved = variable.and_then(env::var_os).filter(|path| !path.is_empty());
        let directory = match (user, moved) {
            (false, _) => PathBuf::from(directory),
            // That variable stands for the home, and the others for the directory itself.
            (true, Some(home)) if agent == Agent::Gemini => Path::new(&home).join(directory),
            (true, Some(moved)) => moved.into(),
            (true, None) => env::home_dir().context("HOME is not set")?.join(directory),
        };
        Ok(Self { agent, path: directory.join(file) })
    }

    /// Returns whether the file changed.
    pub fn install(&self, policy: Option<&Path>) -> Result<bool> {
        let mut words = vec![program()?, "hook".to_owned(), self.agent_name()];
        if let Some(policy) = policy {
            words.extend(["--policy".to_owned(), text_of(&std::path::absolute(policy)?)?]);
        }
        let command = shlex::try_join(words.iter().map(String::as_str))?;
        self.edit(|root| {
            if self.agent == Agent::Cursor && root.get("version").is_none() {
                root.append("version", json!(1));
            }
            let hooks = root.object_value_or_create("hooks").context("\"hooks\" is no object")?;
            for &event in self.events() {
                let entries = hooks.array_value_or_create(event);
                let entries = entries.with_context(|| format!("hooks.{event} is no list"))?;
                // Any other failure, even a missing program, would let the call through.
                let blocks = event.to_lowercase().starts_with("pre") || event.contains("efore");
                let command = if blocks { format!("{command} || exit 2") } else { command.clone() };
                let ours = self.ours(&entries);
                for old in ours.iter().filter_map(|hook| hook.get("command")) {
                    let text = old.value().and_then(|value| value.to_serde_value());
                    if text.is_none_or(|text| text != command) {
                        old.set_value(command.as_str().into());
                    }
                }
                if ours.is_empty() {
                    entries.append(self.entry(command, blocks));
                }
            }
            Ok(())
        })
    }

    /// Returns whether the file changed.
    pub fn uninstall(&self) -> Result<bool> {
        if !self.path.exists() {
            return Ok(false);
        }
        self.edit(|root| {
            let Some(hooks) = root.object_value("hooks") else { return Ok(()) };
            let lists = hooks.properties().into_iter().filter_map(|event| event.array_value());
            for hook in lists.flat_map(|entries| self.ours(&entries)) {
                remove(hook.into());
            }
            Ok(())
        })
    }

    fn agent_name(&self) -> String {
        self.agent.to_possible_value().map(|name| name.get_name().to_owned()).unwrap_or_default()
    }

    fn events(&self) -> &'static [&'static str] {
        match self.agent {
            Agent::Codex => &["SessionStart", "PreToolUse", "PostToolUse"],
            Agent::Gemini => &["SessionStart", "BeforeTool", "AfterTool"],
            Agent::Cursor => &[
                "sessionStart",
                "preToolUse",
                "beforeReadFile",
                "postToolUse",
                "postToolUseFailure",
            ],
            _ => &["SessionStart", "PreToolUse", "PostToolUse", "PostToolUseFailure"],
        }
    }

    /// With no matcher, it runs for every tool.
    fn entry(&self, command: String, blocks: bool) -> CstInputValue {
        let timeout = TIMEOUT_SECONDS * if self.agent == Agent::Gemini { 1000 } else { 1 };
        if self.agent == Agent::Cursor {
            return json!({ "command": command, "timeout": timeout, "failClosed": blocks });
        }
        json!({ "hooks": [{ "type": "command", "command": command, "timeout": timeout }] })
    }

    /// The hooks of one event that run this program for this agent.
    fn ours(&self, entries: &CstArray) -> Vec<CstObject> {
        let objects = |list: &CstArray| -> Vec<_> {
            list.elements().iter().filter_map(CstNode::as_object).collect()
        };
        let hooks =
            objects(entries).into_iter().flat_map(|entry| match entry.array_value("hooks") {
                Some(hooks) => objects(&hooks),
                None => vec![entry],
            });
        let is_ours = |hook: &CstObject| {
            let command = hook.get("command")?.value()?.to_serde_value()?;
            let words = shlex::split(command.as_str()?.trim_end_matches(" || exit 2"))?;
            let [program, verb, agent, rest @ ..] = &words[..] else { return None };
            let is_bare = rest.is_empty() || (rest.len() == 2 && rest[0] == "--policy");
            let is_hook = Path::new(program).ends_with("egresswall") && verb == "hook";
            Some(is_hook && is_bare && *agent == self.agent_name())
        };
        hooks.filter(|hook| is_ours(hook) == Some(true)).collect()
    }

    fn edit(&self, change: impl FnOnce(&CstObject) -> Result<()>) -> Result<bool> {
        let edit = || {
            let before = match fs::read_to_string(&self.path) {
                Err(error) if error.kind() == io::ErrorKind::NotFound => String::new(),
                read => read?,
            };
            let text = before.trim_start_matches('\u{feff}');
            let options = ParseOptions {
                allow_loose_object_property_names: false,
                allow_missing_commas: false,
                allow_single_quoted_strings: false,
                ..ParseOptions::default()
            };
            let root = CstRootNode::parse(text, &options)?;
            change(&root.object_value_or_create().context("it holds no JSON object")?)?;
            let after = format!("{}{root}", &before[..before.len() - text.len()]);
            if after != before {
                fs::create_dir_all(self.path.with_file_name(""))?;
                replace_file(&self.path, &after)?;
            }
            anyhow::Ok(after != before)
        };
        edit().with_context(|| format!("{} is left as it was", printable_path(&self.path)))
    }
}

/// Removes a hook, and whatever held nothing else.
fn remove(mut node: CstNode) {
    while let Some(parent) = node.parent().map(CstNode::from) {
        let is_needed = match (parent.as_array(), parent.as_object()) {
            (Some(list), _) => list.elements().len() > 1,
            // A matcher means nothing without its hooks.
            (_, Some(object)) => {
                let is_entry = object.parent().is_some_and(|parent| parent.is_array());
                let is_root = object.parent().is_some_and(|parent| parent.is_root());
                is_root || (!is_entry && object.properties().len() > 1)
            }
            _ => false,
        };
        if is_needed || parent.children().iter().any(CstNode::is_comment) {
            break;
        }
        node = parent;
    }
    node.remove();
}

/// The bare name if that finds this program, so that the settings can be shared.
fn program() -> Result<String> {
    let own = env::current_exe().context("cannot find this program's own file")?;
    let path = env::var_os("PATH").unwrap_or_default();
    let found = env::split_paths(&path).find_map(|dir| dir.join("egresswall").canonicalize().ok());
    if found.is_some_and(|found| found == own) {
        Ok("egresswall".to_owned())
    } else {
        text_of(&own)
    }
}

fn text_of(path: &Path) -> Result<String> {
    let text = path.to_str().with_context(|| format!("{} is not UTF-8", printable_path(path)))?;
    Ok(text.to_owned())
}
