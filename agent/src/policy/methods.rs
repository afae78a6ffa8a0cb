//! Sets of HTTP methods.

use std::fmt;

use super::error::Problem;
use super::text::{nearest, quoted};

/// A rule takes only these, so that a typing error cannot leave a deny rule with nothing to deny.
const NAMES: [&str; 20] = [
    "GET",
    "HEAD",
    "WEBSOCKET",
    "POST",
    "PUT",
    "PATCH",
    "DELETE",
    "OPTIONS",
    "QUERY",
    "TRACE",
    "PROPFIND",
    "PROPPATCH",
    "MKCOL",
    "COPY",
    "MOVE",
    "LOCK",
    "UNLOCK",
    "REPORT",
    "SEARCH",
    "PURGE",
];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Methods(u32);

impl Methods {
    pub const NONE: Self = Self(0);
    const GET: Self = Self(1);
    const HEAD: Self = Self(2);
    /// No method, but an upgrade that starts as a GET and then carries anything.
    pub const WEBSOCKET: Self = Self(4);
    const UNLISTED: Self = Self(1 << NAMES.len());
    pub const READ: Self = Self::GET.and(Self::HEAD);
    pub const ALL: Self = Self(u32::MAX);
    pub const ALL_BUT_WEBSOCKET: Self = Self(!Self::WEBSOCKET.0);

    /// Reads one entry of a rule's `methods`.
    pub fn parse(text: &str) -> Result<Self, Problem> {
        match Self::named(&text.trim().to_ascii_uppercase()) {
            Some(Self::GET) => Ok(Self::READ),
            Some(method) => Ok(method),
            None => {
                let lower = NAMES.map(str::to_ascii_lowercase);
                let help = match text.contains([',', '|', '*']) {
                    true => "List each on its own, as in [\"GET\", \"POST\"], or leave \"methods\" out for all.".into(),
                    false => nearest(text, &lower.each_ref().map(String::as_str)),
                };
                Err(Problem::new(format!("{} is not a known HTTP method", quoted(text)), help))
            }
        }
    }

    /// What an allow rule must hold for a request. Methods are case-sensitive.
    pub fn needed(method: &str, websocket: bool) -> Self {
        match Self::named(method) {
            _ if websocket => Self::WEBSOCKET,
            None | Some(Self::WEBSOCKET) => Self::UNLISTED,
            Some(method) => method,
        }
    }

    /// All that a server might take a request for, any of which a deny rule may name.
    pub fn suspected(method: &str, websocket: bool) -> Self {
        Self::needed(method, websocket).and(Self::needed(&method.to_ascii_uppercase(), false))
    }

    fn named(name: &str) -> Option<Self> {
        NAMES.iter().position(|known| *known == name).map(|index| Self(1 << index))
    }

    pub const fn and(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }

    pub fn without(self, other: Self) -> Self {
        Self(self.0 & !other.0)
    }

    pub fn meets(self, other: Self) -> bool {
        self.0 & other.0 != 0
    }
}

impl fmt::Display for Methods {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let shown = if self.meets(Self::GET) { self.0 & !Self::HEAD.0 } else { self.0 };
        let names =
            (0..).zip(NAMES).filter(|(index, _)| shown & 1 << index != 0).map(|(_, name)| name);
        f.write_str(&names.collect::<Vec<_>>().join(", "))
    }
}
