//! Carries Claude Code's settings over into a policy.

use std::path::Path;

use anyhow::{Context, Result};
use jsonc_parser::cst::CstRootNode;
use serde_json::Value;

use super::draft::{Draft, List};
use crate::policy::{Preset, printable_path};

/// Settings that say only that there is a sandbox, or whose effect `run` has anyway.
const IMPLIED: &[&str] =
    &["sandbox.enabled", "sandbox.failIfUnavailable", "sandbox.network.allowLocalBinding"];

pub fn import_claude_settings(draft: &mut Draft, file: &Path) -> Result<()> {
    let mut read = || import(draft, &std::fs::read_to_string(file)?);
    read().with_context(|| format!("cannot read {}", printable_path(file)))
}

pub(super) fn import(draft: &mut Draft, text: &str) -> Result<()> {
    let root = CstRootNode::parse(text.trim_start_matches('\u{feff}'), &Default::default())?;
    let settings = root.to_serde_value().filter(Value::is_object);
    let settings = settings.context("it holds no JSON object")?;
    draft.preset(Preset::named("claude-code")?, "");
    let mut import = Import { draft, narrowed: Vec::new() };
    for name in ["sandbox", "permissions"] {
        import.setting(name, &settings[name]);
    }
    if !import.narrowed.is_empty() {
        let hosts = import.narrowed.join(", ");
        draft.note(format!(
            "Only ports 443 and 80 are open, and not every port, for {hosts}. Write \"name:*\" for all."
        ));
    }
    Ok(())
}

struct Import<'a> {
    draft: &'a mut Draft,
    narrowed: Vec<String>,
}

impl Import<'_> {
    fn setting(&mut self, name: &str, value: &Value) {
        match value {
            Value::Null => {}
            _ if IMPLIED.contains(&name) => {}
            Value::Object(fields) => {
                fields
                    .iter()
                    .for_each(|(key, value)| self.setting(&format!("{name}.{key}"), value));
            }
            Value::Array(entries) => {
                for entry in entries {
                    let text = entry.as_str().ok_or("it is no string".to_owned());
                    if let Err(why) = text.and_then(|text| self.entry(name, text.trim())) {
                        self.draft.note(format!("{name}: {entry} is left out: {why}."));
                    }
                }
            }
            _ => self
                .draft
                .note(format!("{name}: {value} is left out: a policy has no such setting.")),
        }
    }

    fn entry(&mut self, name: &str, text: &str) -> Result<(), String> {
        let list = match name {
            "permissions.allow" => return self.permission(text, true),
            "permissions.deny" => return self.permission(text, false),
            "permissions.ask" => return Err("Claude Code goes on asking by itself".to_owned()),
            "sandbox.network.allowedDomains" => {
                self.draft.checked(List::Allow, text)?;
                if !text.contains(':') && text.contains(char::is_alphabetic) {
                    self.narrowed.push(text.to_owned());
                }
                return Ok(());
            }
            "sandbox.network.deniedDomains" => return self.draft.checked(List::Deny, text),
            "sandbox.excludedCommands" => {
                let glob = command(text);
                let glob = if glob.contains([' ', '*']) { glob } else { glob + " *" };
                return self.draft.checked(List::Unsandboxed, &glob);
            }
            "sandbox.network.allowUnixSockets" => List::Sockets,
            "sandbox.filesystem.allowWrite" | "permissions.additionalDirectories" => {
                List::AllowWrite
            }
            "sandbox.filesystem.denyWrite" => List::DenyWrite,
            "sandbox.filesystem.denyRead" => List::DenyRead,
            "sandbox.filesystem.allowRead" => {
                self.draft.note(format!("{name}: \"{text}\" makes no exception to deny_read."));
                List::AllowRead
            }
            _ => return Err("a policy has no such setting".to_owned()),
        };
        self.draft
            .checked(list, text.strip_prefix('/').filter(|t| t.starts_with('/')).unwrap_or(text))
    }

    fn permission(&mut self, text: &str, allows: bool) -> Result<(), String> {
        let parts = text.strip_suffix(')').and_then(|text| text.split_once('('));
        let (tool, argument) = parts.unwrap_or((text, ""));
        let argument = argument.trim();
        let (list, entry) = match (tool, allows) {
            _ if argument.is_empty() => return Err("a policy has no rule for a whole tool".into()),
            ("WebFetch", _) => {
                let host = argument.strip_prefix("domain:").ok_or("it names no domain")?;
                (if allows { List::Allow } else { List::Deny }, host.trim().to_owned())
            }
            ("Bash", true) => (List::AllowCommand, command(argument)),
            ("Bash", false) => (List::DenyCommand, command(argument)),
            ("Read", false) => (List::DenyRead, path(argument)),
            ("Edit" | "Write", false) => (List::DenyWrite, path(argument)),
            _ => return Err("it stays Claude Code's to apply".to_owned()),
        };
        self.draft.checked(list, &entry)?;
        if list == List::Allow {
            self.draft.note(format!("{text} opens {entry} to every program, and to uploads."));
        }
        Ok(())
    }
}

/// `npm test:*` is the older spelling of `npm test *`.
fn command(glob: &str) -> String {
    glob.strip_suffix(":*").map_or_else(|| glob.to_owned(), |prefix| format!("{prefix} *"))
}

/// A permission's path is a gitignore pattern: `//` is the root, and `/` the project.
fn path(pattern: &str) -> String {
    let path = match pattern.strip_prefix('/') {
        Some(absolute) if absolute.starts_with('/') => absolute.to_owned(),
        Some(inside) => format!("./{inside}"),
        None if pattern.trim_end_matches('/').contains('/') || pattern == "~" => pattern.to_owned(),
        None => format!("**/{pattern}"),
    };
    path.strip_suffix("/**").filter(|path| !path.is_empty()).unwrap_or(&path).to_owned()
}
