//! The fuzz target for path patterns. Its input is a pattern and a path, on a line each.

use std::ffi::OsStr;
use std::path::Path;

use globset::GlobBuilder;

use super::{Part, Pattern, alternatives};
use crate::fuzz::{Target, seeds};
use crate::policy::Policy;

pub const TARGETS: &[Target] = &[Target { name: "glob", check: glob, seeds: || seeds(PAIRS) }];

const PAIRS: [&str; 3] =
    ["**/.env*\na/b/.env.local", "{a,b/{c,d}}/*.k?\nb/d/e.ks/f", "[!a][]*]\\{/**\nb*{/c"];

/// A pattern that the policy takes covers in a sandbox all that it matches for the hook.
fn glob(bytes: &[u8]) {
    let Some((typed, path)) = str::from_utf8(bytes).ok().and_then(|text| text.split_once('\n'))
    else {
        return;
    };
    let list = format!("filesystem.deny_read = [{}]", toml::Value::from(format!("/{typed}")));
    let Ok(policy) = Policy::from_text(&list) else { return };
    let text = &policy.filesystem.deny_read[0];
    // A sandbox does not start with a pattern that it cannot use.
    let Ok(choices) = alternatives(text) else { return };
    let patterns: Result<Vec<_>, _> = choices.iter().map(|text| Pattern::parse(0, text)).collect();
    let Ok(patterns) = patterns else { return };

    let names: Vec<_> = path.split('/').filter(|name| !matches!(*name, "" | "." | "..")).collect();
    let path = format!("/{}", names.join("/"));
    let covers = |pattern: &Pattern| {
        let rest = Path::new(&path).strip_prefix(&pattern.base);
        rest.is_ok_and(|rest| leads_into(&pattern.rest, &Vec::from_iter(rest)))
    };
    let reference = GlobBuilder::new(text).literal_separator(true).build().unwrap();
    // To globset, a class such as `[!a]` can stand for a slash.
    let may_span = text.contains('[') && names.len() != text.matches('/').count();
    if (1..8).contains(&names.len()) && !may_span && reference.compile_matcher().is_match(&path) {
        assert!(patterns.iter().any(covers), "{text} misses {path}");
    }
}

fn leads_into(parts: &[Part], names: &[&OsStr]) -> bool {
    match (parts, names) {
        ([], _) => true,
        ([Part::AnyDepth, rest @ ..], _) => {
            (0..=names.len()).any(|at| leads_into(rest, &names[at..]))
        }
        ([part, rest @ ..], [name, below @ ..]) => part.matches(name) && leads_into(rest, below),
        (_, []) => false,
    }
}
