//! Host names, in the one spelling that rules and queries are compared in.

use std::borrow::{Borrow, Cow};
use std::fmt;
use std::sync::Arc;

use super::error::Problem;
use super::text::quoted;

const LONGEST_NAME: usize = 253;
const LONGEST_LABEL: usize = 63;
const LOCAL_SUFFIXES: [&str; 5] = [".test", ".localhost", ".internal", ".local", ".home.arpa"];

/// A host name in lower-case ASCII, with no trailing dot.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Name(Arc<str>);

impl Name {
    /// Reads a name as a person types it: in any case or script, with or without a final dot.
    pub fn parse(typed: &str) -> Result<Self, Problem> {
        let typed = typed.trim();
        let invalid = |help| Problem::new(format!("{} is not a host name", quoted(typed)), help);
        let ascii = if typed.is_ascii() {
            Ok(Cow::Borrowed(typed))
        } else {
            idna::domain_to_ascii_cow(typed.as_bytes(), idna::AsciiDenyList::EMPTY)
        };
        let name = ascii.ok().and_then(|name| Self::from_ascii(name.as_bytes()));
        match name {
            None => Err(invalid(
                "A name is letters, digits, \"-\" and \"_\", in parts of 1 to 63 characters \
                 joined by dots, 253 in all.",
            )),
            Some(name) if name.ends_in_number() => Err(invalid(
                "It looks like an address that programs read in different ways. Write four \
                 decimal numbers up to 255 with no leading zeros, such as 10.0.0.1.",
            )),
            Some(name) => Ok(name),
        }
    }

    /// Reads a name from the wire.
    pub fn from_ascii(bytes: &[u8]) -> Option<Self> {
        let bytes = bytes.trim_suffix(b".");
        let mut buffer = [0; LONGEST_NAME];
        let lower = buffer.get_mut(..bytes.len())?;
        lower.copy_from_slice(bytes);
        lower.make_ascii_lowercase();
        let valid = lower.split(|byte| *byte == b'.').all(|label| {
            (1..=LONGEST_LABEL).contains(&label.len())
                && label.iter().all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'-' | b'_'))
        });
        valid.then_some(Self(str::from_utf8(lower).ok()?.into()))
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }

    /// Whether the name can only mean something on a private network.
    pub fn is_local(&self) -> bool {
        !self.0.contains('.') || LOCAL_SUFFIXES.iter().any(|suffix| self.0.ends_with(suffix))
    }

    /// Whether `*` covers the name.
    pub(super) fn is_public(&self) -> bool {
        !self.is_local() && !self.ends_in_number()
    }

    /// `b.c` and then `c`, for `a.b.c`.
    pub(super) fn parents(&self) -> impl Iterator<Item = &str> + Clone {
        self.0.match_indices('.').map(|(dot, _)| &self.0[dot + 1..])
    }

    /// `inet_aton` and URL parsers take such a name for an address: `1.2.3`, `0x7f.1`, `010.0.0.1`.
    fn ends_in_number(&self) -> bool {
        let last = self.0.rsplit('.').next().unwrap_or_default();
        match last.strip_prefix("0x") {
            Some(digits) => digits.bytes().all(|byte| byte.is_ascii_hexdigit()),
            None => last.bytes().all(|byte| byte.is_ascii_digit()),
        }
    }
}

impl Borrow<str> for Name {
    fn borrow(&self) -> &str {
        &self.0
    }
}

impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.0)
    }
}
