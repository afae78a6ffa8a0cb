//! Adds up denials of one kind, for a person or an agent to read.

use std::collections::HashMap;
use std::fmt;

use super::fold::Kind;
use super::{Event, Verdict, printable};

/// Kinds that are kept apart. Later ones only add to the total.
const MAX_KINDS: usize = 100_000;

/// Denials in the order of their first occurrence, each with the count of all its repeats.
#[derive(Default)]
pub struct Summary {
    index: HashMap<(String, Kind), usize>,
    denials: Vec<Event>,
    total: u64,
}

impl Summary {
    /// Adds a denial, and returns whether it is the first of its kind.
    pub fn add(&mut self, event: &Event) -> bool {
        self.total = self.total.saturating_add(event.count);
        let key = (event.sandbox.clone(), Kind::of(event));
        if let Some(&index) = self.index.get(&key) {
            let count = &mut self.denials[index].count;
            *count = count.saturating_add(event.count);
            return false;
        }
        if self.denials.len() < MAX_KINDS {
            self.index.insert(key, self.denials.len());
            self.denials.push(event.clone());
        }
        true
    }

    pub fn denials(&self) -> &[Event] {
        &self.denials
    }

    /// The same, with those added up that read alike, as a lookup and its connection do in audit mode.
    pub fn sentences(&self) -> Vec<Event> {
        let (mut index, mut sentences) = (HashMap::new(), Vec::<Event>::new());
        for event in &self.denials {
            let words = (&event.process, &event.message, &event.fix, &event.asked);
            let at = *index.entry(words).or_insert_with(|| {
                sentences.push(event.clone().count(0));
                sentences.len() - 1
            });
            sentences[at].count = sentences[at].count.saturating_add(event.count);
        }
        sentences
    }

    pub fn total(&self) -> u64 {
        self.total
    }
}

/// One line: who, how often and why. The alternate form adds lines for the rule, hint and fix.
impl fmt::Display for Event {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.verdict == Verdict::WouldDeny {
            f.write_str("(audit) ")?;
        }
        if let Some(process) = &self.process {
            write!(f, "{}: ", printable(process))?;
        }
        f.write_str(&printable(&self.message))?;
        if self.count > 1 {
            write!(f, " ({} times)", self.count)?;
        }
        if f.alternate() {
            for (label, text) in [("rule", &self.rule), ("hint", &self.hint), ("fix", &self.fix)] {
                if let Some(text) = text {
                    write!(f, "\n  {label}: {}", printable(text))?;
                }
            }
        }
        Ok(())
    }
}
