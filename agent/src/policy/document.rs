//! Reads TOML values, with errors that know their place.

use std::ops::Range;

use toml::Spanned;
use toml::de::{DeTable, DeValue};

use super::error::{Located, Problem};
use super::text::{nearest, quoted};

/// Every table's keys, by the table's name as messages give it.
const SCHEMA: [(&str, &[&str]); 9] = [
    (
        TOP,
        &[
            "presets",
            "include",
            "mode",
            "description",
            "network",
            "filesystem",
            "environment",
            "commands",
            "reviewer",
            "state",
        ],
    ),
    (NETWORK, &["allow", "deny", "inbound", "proxy", "decrypt_all"]),
    (FILESYSTEM, &["allow_write", "deny_write", "allow_read", "deny_read", "sockets"]),
    (ALLOW_RULE, &["to", "private", "methods"]),
    (DENY_RULE, &["to", "hint", "quiet", "methods"]),
    (STATE, &["path", "file", "seed", "shared", "read_only"]),
    (COMMANDS, &["allow", "deny", "unsandboxed"]),
    (COMMAND_RULE, &["command", "hint"]),
    (REVIEWER, &["command", "timeout", "tools"]),
];
const TOP: &str = "the top of the file";
pub(super) const NETWORK: &str = "[network]";
pub(super) const FILESYSTEM: &str = "[filesystem]";
pub(super) const ALLOW_RULE: &str = "an allow rule";
pub(super) const DENY_RULE: &str = "a deny rule";
pub(super) const COMMANDS: &str = "[commands]";
pub(super) const COMMAND_RULE: &str = "a denied command";
pub(super) const REVIEWER: &str = "[reviewer]";
pub(super) const STATE: &str = "[[state]]";

pub(super) struct Document<'a>(Spanned<DeValue<'a>>);

impl<'a> Document<'a> {
    pub fn parse(text: &'a str) -> Result<Self, Located> {
        let table = DeTable::parse(text).map_err(|error| {
            let span = error.span().unwrap_or_default();
            let message = format!("this is not valid TOML: {}", error.message());
            Problem::new(message, syntax_help(text, span.start)).at(span)
        })?;
        let span = table.span();
        Ok(Self(Spanned::new(span, DeValue::Table(table.into_inner()))))
    }

    pub fn root(&self) -> Result<Table<'_>, Located> {
        Value(&self.0).table(TOP)
    }
}

/// Names what cannot be seen in the line that holds `at`, or was pasted along with it.
fn syntax_help(text: &str, at: usize) -> &'static str {
    let start = text[..text.floor_char_boundary(at)].rfind('\n').map_or(0, |end| end + 1);
    let line = text[start..].lines().next().unwrap_or_default();
    if line.contains('\r') {
        "Its lines end in a lone carriage return. Save it with LF or CRLF line ends."
    } else if line.trim_start().starts_with("```") {
        "Remove the Markdown fence around the policy."
    } else if line.contains(|c: char| !c.is_ascii() && (c.is_whitespace() || c == '\u{200b}')) {
        "This line holds a no-break or invisible space. Type it again with plain spaces."
    } else {
        "Put text in straight quotes, with commas between entries: \
         allow = [\"a.example\", \"b.example\"]."
    }
}

#[derive(Clone, Copy)]
pub(super) struct Value<'a>(&'a Spanned<DeValue<'a>>);

/// A table whose keys are all known.
#[derive(Clone, Copy)]
pub(super) struct Table<'a>(&'a DeTable<'a>);

impl<'a> Value<'a> {
    pub fn span(self) -> Range<usize> {
        self.0.span()
    }

    pub fn blame(self, problem: Problem) -> Located {
        problem.at(self.span())
    }

    pub fn is_table(self) -> bool {
        self.0.get_ref().is_table()
    }

    pub fn string(self) -> Result<&'a str, Located> {
        let string = self.0.get_ref().as_str();
        string.ok_or_else(|| self.mistyped("a string", "Write it in quotes."))
    }

    pub fn boolean(self) -> Result<bool, Located> {
        let boolean = self.0.get_ref().as_bool();
        boolean.ok_or_else(|| self.mistyped("a boolean", "Write true or false, with no quotes."))
    }

    /// The entries of a table that takes any keys.
    pub fn entries(self) -> Result<impl Iterator<Item = (&'a str, Self)>, Located> {
        let entries = self.any_table()?.iter();
        Ok(entries.map(|(key, value)| (key.get_ref().as_ref(), Self(value))))
    }

    pub fn table(self, name: &str) -> Result<Table<'a>, Located> {
        let table = self.any_table()?;
        let valid = SCHEMA.iter().find(|(table, _)| *table == name);
        let valid = valid.map_or(&[][..], |(_, keys)| keys);
        let unknown = (table.keys())
            .filter(|key| !valid.contains(&key.get_ref().as_ref()))
            .min_by_key(|key| key.span().start);
        let Some(key) = unknown else {
            return Ok(Table(table));
        };
        let word = key.get_ref().as_ref();
        let help = match SCHEMA.iter().find(|(_, keys)| keys.contains(&word)) {
            Some((TOP, _)) => "It belongs at the top of the file, before any [table].".to_owned(),
            Some((home, _)) => format!("It belongs in {home}."),
            None => nearest(word, valid),
        };
        let within = if name == TOP { "at" } else { "in" };
        let message = format!("unknown key {} {within} {name}", quoted(word));
        Err(Problem::new(message, help).at(key.span()))
    }

    fn any_table(self) -> Result<&'a DeTable<'a>, Located> {
        let table = self.0.get_ref().as_table();
        table.ok_or_else(|| self.mistyped("a table", "Write its name as a [heading]."))
    }

    fn mistyped(self, expected: &str, help: &str) -> Located {
        let found = self.0.get_ref().type_str();
        self.blame(Problem::new(format!("expected {expected}, found {found}"), help))
    }
}

impl<'a> Table<'a> {
    pub fn get(self, key: &str) -> Option<Value<'a>> {
        self.0.get(key).map(Value)
    }

    /// The entries of a list. A missing list has none.
    pub fn list(self, key: &str) -> Result<impl Iterator<Item = Value<'a>> + use<'a>, Located> {
        let entries: &[_] = match self.get(key) {
            Some(value) => (value.0.get_ref().as_array()).ok_or_else(|| {
                value.mistyped("a list", &format!("Write it in brackets: {key} = […]."))
            })?,
            None => &[][..],
        };
        Ok(entries.iter().map(Value))
    }

    /// A boolean that is false unless given.
    pub fn flag(self, key: &str) -> Result<bool, Located> {
        self.get(key).map_or(Ok(false), Value::boolean)
    }
}
