//! The paths of requests and of rules.
//!
//! A path goes to the server exactly as it came, so it is judged only if servers agree on which
//! segments it has. Where they still differ, an allow rule takes the narrowest reading and a deny
//! rule the widest.

use std::borrow::Cow;

use foldhash::HashMap;
use percent_encoding::percent_decode_str;

use super::error::Problem;
use super::text::quoted;

const MOST_SEGMENTS: usize = 32;
/// Unicode normalisation turns each of these into dots or a slash.
const LOOK_ALIKES: [char; 7] =
    ['\u{2024}', '\u{2025}', '\u{fe30}', '\u{fe52}', '\u{ff0e}', '\u{ff0f}', '\u{ff3c}'];

/// The decoded segments of a path, or what makes it ambiguous. One may hold a `/` that was `%2F`.
pub(super) fn segments(path: &str) -> Result<Vec<Cow<'_, str>>, &'static str> {
    let path = path.strip_prefix('/').ok_or("it does not start with \"/\"")?;
    path.split_terminator('/').map(segment).collect()
}

fn segment(raw: &str) -> Result<Cow<'_, str>, &'static str> {
    let is_escape = |after: &str| {
        after.as_bytes().get(..2).is_some_and(|two| two.iter().all(u8::is_ascii_hexdigit))
    };
    if !raw.split('%').skip(1).all(is_escape) {
        return Err("it has a \"%\" that starts no escape");
    }
    let text = percent_decode_str(raw).decode_utf8().map_err(|_| "it is not UTF-8")?;
    if text.split('%').skip(1).any(is_escape) {
        Err("it is percent-encoded twice")
    } else if text.contains(|c: char| c == '\\' || c.is_control() || LOOK_ALIKES.contains(&c)) {
        Err("it has a backslash, a control character or a look-alike of \".\" or \"/\"")
    } else if text.split('/').any(|part| stem(part).is_empty()) {
        Err("it has an empty, \".\" or \"..\" segment")
    } else {
        Ok(text)
    }
}

/// What is left of a segment on a server that cuts off parameters, or trailing dots and spaces.
fn stem(segment: &str) -> &str {
    let end = segment.find([';', '?', '#']).unwrap_or(segment.len());
    segment[..end].trim_end_matches(|c: char| c == '.' || c.is_whitespace()).trim_start()
}

/// The spelling that deny rules compare. Forges serve a repository with and without `.git`.
pub(super) fn folded(segment: &str) -> String {
    let folded = stem(segment).to_uppercase().to_lowercase();
    folded.strip_suffix(".git").filter(|name| !name.is_empty()).map(Into::into).unwrap_or(folded)
}

/// Whether a segment that a rule does not spell out may pass. An encoded slash may not, but for
/// the one in npm's `@scope%2Fname`. In place of a `*`, it must not shift or cut off what follows.
pub(super) fn is_plain(segment: &str, wildcard: bool) -> bool {
    if wildcard {
        return !segment.contains(['/', '?', '#']);
    }
    segment.matches('/').count() <= usize::from(segment.starts_with('@'))
}

/// The path of a rule. `None` stands for `*`.
#[derive(Clone, Debug, Default)]
pub(super) struct Pattern(Vec<Option<Box<str>>>);

impl Pattern {
    pub fn parse(path: &str) -> Result<Self, Problem> {
        let invalid = |what: &str, help: &str| {
            Problem::new(format!("the path {} {what}", quoted(path)), help)
        };
        if path.contains(['?', '#']) {
            return Err(invalid(
                "has a query or a fragment",
                "Rules match the path alone. Remove the \"?\" or \"#\" and what follows.",
            ));
        }
        if path.contains(char::is_whitespace) {
            return Err(invalid(
                "holds a space",
                "Give each rule as an entry of its own. For a space in a path, write %20.",
            ));
        }
        let raw = || path.split_terminator('/').skip(1);
        if raw().any(|segment| segment.contains('*') && segment != "*") {
            let help = "A \"*\" stands for one whole segment. A path covers all that is below it, with no wildcard.";
            return Err(invalid("has a \"*\" in the wrong place", help));
        }
        let decoded = segments(path).map_err(|why| {
            invalid(&format!("is ambiguous: {why}"), "Write it as the server spells it.")
        })?;
        if decoded.len() > MOST_SEGMENTS {
            return Err(invalid(&format!("has more than {MOST_SEGMENTS} segments"), "Shorten it."));
        }
        Ok(Self(raw().zip(decoded).map(|(raw, text)| (raw != "*").then(|| text.into())).collect()))
    }

    pub fn folded(&self) -> Self {
        Self(self.0.iter().map(|segment| Some(folded(segment.as_ref()?).into())).collect())
    }
}

/// Finds the patterns that cover a path, at a cost that does not depend on how many there are.
#[derive(Clone, Debug, Default)]
pub(super) struct Tree {
    values: Vec<u32>,
    named: HashMap<Box<str>, Tree>,
    any: Option<Box<Tree>>,
}

impl Tree {
    pub fn insert(&mut self, pattern: &Pattern, value: u32) {
        let node = pattern.0.iter().fold(self, |node, segment| match segment {
            Some(text) => node.named.entry(text.clone()).or_default(),
            None => node.any.get_or_insert_default(),
        });
        node.values.push(value);
    }

    /// Up to `most` values of the patterns that cover all that `pattern` does.
    pub fn around(&self, pattern: &Pattern, most: usize) -> Vec<u32> {
        let mut values: Vec<_> = self.values.iter().copied().take(most).collect();
        let mut nodes = vec![self];
        for segment in &pattern.0 {
            let below = nodes.into_iter().flat_map(|node| {
                [segment.as_ref().and_then(|text| node.named.get(text)), node.any.as_deref()]
            });
            nodes = below.flatten().take(most).collect();
            let room = most - values.len();
            values.extend(nodes.iter().flat_map(|node| &node.values).take(room));
        }
        values
    }

    /// The first value that `wanted` accepts, among the patterns that cover `path`. Each segment
    /// that the pattern does not spell out has to be `free`.
    pub fn find(
        &self,
        path: &[impl AsRef<str>],
        free: fn(&str, bool) -> bool,
        wanted: &impl Fn(u32) -> bool,
    ) -> Option<u32> {
        let here = self.values.iter().copied().find(|value| wanted(*value));
        here.filter(|_| path.iter().all(|segment| free(segment.as_ref(), false))).or_else(|| {
            let (first, rest) = path.split_first()?;
            let any = self.any.as_deref().filter(|_| free(first.as_ref(), true));
            self.named
                .get(first.as_ref())
                .into_iter()
                .chain(any)
                .find_map(|node| node.find(rest, free, wanted))
        })
    }
}
