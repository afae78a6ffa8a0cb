//! The policies that hold a pod though they no longer select it. No I/O, and no clock.
//!
//! A policy that is deleted together with a workload goes at once, and the workload's pods only
//! later. Its text comes from the sandbox, so that it outlasts a change of engine.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use toml::{Table, Value};

use super::pod::{Pod, PodExt};
use super::policies::{Part, Selection, merged};
use crate::policy::Sources;

pub const LINGER: Duration = Duration::from_secs(30);

/// Since when each has been on its way out, by name.
#[derive(Default)]
pub struct Lingering(HashMap<String, Instant>);

impl Lingering {
    /// What stays of the policies in force that are not in the selection.
    pub fn parts(
        &mut self,
        in_force: &Sources,
        pod: &Pod,
        selection: &Selection<'_>,
        now: Instant,
    ) -> Vec<Part> {
        let is_chosen = |name| selection.chosen.iter().any(|(entry, _)| entry.name == name);
        // The invalid one may be meant to take their place.
        let is_held = pod.is_ending() || selection.invalid.is_some();
        let (earlier, mut parts) = (std::mem::take(&mut self.0), Vec::new());
        for (name, text) in merged(in_force).filter(|(name, _)| !is_chosen(*name)) {
            let since = earlier.get(name).filter(|_| !is_held).map_or(now, |since| *since);
            self.0.insert(name.to_owned(), since);
            if now - since < LINGER {
                parts.push(remains(name, text, !selection.is_audit()));
            }
        }
        parts
    }
}

/// Beside a policy that enforces, its allow rules would only keep open what was meant to close.
fn remains(name: &str, text: &str, is_beside_enforcing: bool) -> Part {
    let mut keys: Table = text.parse().unwrap_or_default();
    let is_audit = keys.get("mode").and_then(Value::as_str) == Some("audit");
    let text = if is_beside_enforcing {
        keys.remove("presets");
        keys.get_mut("network").and_then(Value::as_table_mut).map(|rules| rules.remove("allow"));
        keys.to_string()
    } else {
        text.to_owned()
    };
    Part { name: name.to_owned(), text, is_audit }
}
