//! Changes a file that a person also edits.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::{FileExt, MetadataExt, fchown};
use std::path::{Path, PathBuf};

use toml::de::DeTable;

use super::{Error, FILE_NAME, Grant, Policy, Problem, Request, Sources, Trust, printable_path};

/// Writes all of `text` or none, through any link, keeping the file's owner and mode.
pub fn replace_file(path: &Path, text: &str) -> io::Result<()> {
    let path = path.canonicalize().unwrap_or_else(|_| path.to_owned());
    let draft = path.with_added_extension(format!("{}.new", std::process::id()));
    let mut file = File::create_new(&draft)?;
    let written = (|| {
        if let Ok(old) = fs::metadata(&path) {
            fchown(&file, Some(old.uid()), Some(old.gid()))?;
            file.set_permissions(old.permissions())?;
        }
        file.write_all(text.as_bytes())?;
        file.sync_all()?;
        fs::rename(&draft, &path)
    })();
    if written.is_err() {
        fs::remove_file(&draft).ok();
    }
    written
}

/// A policy file with one more allow rule, checked and not yet written.
pub struct Amendment {
    path: PathBuf,
    /// The file's sources once it is written, if they are then to be trusted.
    trusted: Option<Sources>,
    before: String,
    after: String,
}

impl Amendment {
    pub fn new(path: &Path, grant: &Grant) -> Result<Self, Error> {
        let mut sources = Sources::read(&Request::file(path.to_owned()))?;
        // Any other file is used only by name, and needs no trust.
        let needs_trust = path.ends_with(FILE_NAME);
        if needs_trust {
            Trust::require(&sources)?;
        }
        let rules = Policy::compile(&sources)?.network.rule_count();
        let before = sources.files[0].text.clone();
        let after = with_entry(&before, &grant.to_string());
        sources.files[0].text = after.clone().unwrap_or_default();
        let grew = |policy: Policy| (rules..=rules + 1).contains(&policy.network.rule_count());
        match after {
            Some(after) if Policy::compile(&sources).is_ok_and(grew) => Ok(Self {
                path: path.into(),
                trusted: needs_trust.then_some(sources),
                before,
                after,
            }),
            _ => {
                let message =
                    format!("cannot find where the rule goes in {}", printable_path(path));
                Err(Problem::new(message, format!("Add {grant} to network.allow by hand.")).into())
            }
        }
    }

    pub fn save(self) -> Result<(), Error> {
        self.write().map_err(|error| {
            let message = format!("cannot write to {}: {error}", printable_path(&self.path));
            Problem::new(message, "Add the rule to network.allow by hand.")
        })?;
        self.trusted.as_ref().map_or(Ok(()), Trust::grant)
    }

    /// In place: a new file would slip out from under the mount that keeps a sandbox from it.
    fn write(&self) -> io::Result<()> {
        let mut file = File::options().read(true).write(true).open(&self.path)?;
        file.lock()?;
        let old = io::read_to_string(&mut file)?;
        let mark = old.strip_suffix(&self.before).filter(|mark| matches!(*mark, "" | "\u{feff}"));
        let new = mark.ok_or(io::Error::other("it changed meanwhile"))?.to_owned() + &self.after;
        // The end goes first, so that a full disk spoils nothing.
        let (start, end) = new.as_bytes().split_at(old.len());
        if let Err(error) = file.write_all_at(end, old.len() as u64) {
            file.set_len(old.len() as u64)?;
            return Err(error);
        }
        file.write_all_at(start, 0)?;
        file.sync_all()
    }
}

/// Only inserts, so that every comment and space stays.
pub(super) fn with_entry(text: &str, entry: &str) -> Option<String> {
    let newline = if text.contains("\r\n") { "\r\n" } else { "\n" };
    let line_start = |at: usize| text[..at].rfind('\n').map_or(0, |end| end + 1);
    let insert = |at: usize, more: String| format!("{}{more}{}", &text[..at], &text[at..]);
    let root = DeTable::parse(text).ok()?.into_inner();
    let Some((key, network)) = root.get_key_value("network") else {
        let gap = if text.is_empty() || text.ends_with('\n') { "" } else { newline };
        return Some(format!("{text}{gap}{newline}[network]{newline}allow = [{entry}]{newline}"));
    };
    let table = network.get_ref().as_table()?;
    let Some(list) = table.get("allow") else {
        let (start, end) = (line_start(key.span().start), network.span().end);
        return Some(if text[network.span()].starts_with('{') {
            let comma = if table.is_empty() { "" } else { "," };
            insert(network.span().start + 1, format!(" allow = [{entry}]{comma}"))
        } else if text[start..].trim_start().starts_with('[') {
            let end = text[end..].find(['\r', '\n']).map_or(text.len(), |length| end + length);
            insert(end, format!("{newline}allow = [{entry}]"))
        } else {
            insert(start, format!("network.allow = [{entry}]{newline}"))
        });
    };

    let (entries, close) = (list.get_ref().as_array()?, list.span().end - 1);
    if entries.iter().any(|known| &text[known.span()] == entry) {
        return Some(text.to_owned());
    }
    let last = entries.last().map(toml::Spanned::span);
    if !text[line_start(close)..close].trim().is_empty() {
        return Some(match last {
            Some(last) => insert(last.end, format!(", {entry}")),
            None => insert(close, entry.to_owned()),
        });
    }
    let lead = last.as_ref().map(|last| &text[line_start(last.start)..last.start]);
    let indent = lead.filter(|lead| lead.trim().is_empty()).unwrap_or("  ");
    let mut text_after = insert(line_start(close), format!("{indent}{entry},{newline}"));
    if let Some(last) = last {
        let mut code = text[last.end..close].lines().filter_map(|line| line.split('#').next());
        if !code.any(|code| code.contains(',')) {
            text_after.insert(last.end, ',');
        }
    }
    Some(text_after)
}

#[cfg(test)]
mod tests {
    use super::with_entry;

    #[test]
    fn a_rule_is_added_in_the_files_own_manner() {
        for (before, after) in [
            ("# a", "# a\n\n[network]\nallow = ['n']\n"),
            ("[network] # a\r\ndeny = []", "[network] # a\r\nallow = ['n']\r\ndeny = []"),
            ("network.deny = []", "network.allow = ['n']\nnetwork.deny = []"),
            ("network = { deny = [] }", "network = { allow = ['n'], deny = [] }"),
            ("network.allow = []", "network.allow = ['n']"),
            ("network.allow = ['a',] # b", "network.allow = ['a', 'n',] # b"),
            ("network.allow = ['n']", "network.allow = ['n']"),
            ("network.allow = [\n]", "network.allow = [\n  'n',\n]"),
            ("network.allow = [\n\t'a', # b\n]", "network.allow = [\n\t'a', # b\n\t'n',\n]"),
            (
                "network.allow = [\n {to='a'} # b, c\n]",
                "network.allow = [\n {to='a'}, # b, c\n 'n',\n]",
            ),
        ] {
            assert_eq!(with_entry(before, "'n'").unwrap(), after);
        }
    }
}
