//! Folds repeats of an event into counts, and bounds how fast new ones are logged.

use std::collections::{BTreeMap, HashMap};
use std::net::IpAddr;
use std::time::{Duration, Instant};

use super::{Event, Verdict};
use crate::policy::Reason;

/// New kinds of denial that are logged in a second, and likewise first uses.
const NEW_PER_SECOND: u32 = 1000;
/// Kinds that are remembered. Past that, all are forgotten and may be logged afresh.
const MAX_KINDS: usize = 4096;
/// The wait before a count of repeats is logged. It doubles each time, up to the longest.
const FIRST_WAIT: Duration = Duration::from_secs(1);
const LONGEST_WAIT: Duration = Duration::from_secs(60);

/// How many events of each verdict were not logged.
pub(super) type Lost = BTreeMap<Verdict, u64>;

/// What makes two events repeats of each other.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) struct Kind {
    verdict: Verdict,
    reason: Option<Reason>,
    protocol: Option<String>,
    host: Option<String>,
    ip: Option<IpAddr>,
    port: Option<u16>,
    method: Option<String>,
    path: Option<String>,
    process: Option<String>,
    tool_call: Option<String>,
    quiet: bool,
}

impl Kind {
    pub(super) fn of(event: &Event) -> Self {
        let of_denial = |text: &Option<String>| text.clone().filter(|_| event.is_denial());
        Self {
            verdict: event.verdict,
            reason: event.reason,
            protocol: event.protocol.clone(),
            host: event.host.clone(),
            ip: event.ip.filter(|_| event.host.is_none()),
            port: event.port,
            method: of_denial(&event.method),
            path: of_denial(&event.path),
            process: of_denial(&event.process),
            tool_call: event.tool.as_ref().map(|_| event.message.clone()),
            quiet: event.quiet,
        }
    }
}

struct Repeats {
    /// The latest repeat, with the count of all that are not yet logged.
    pending: Option<Box<Event>>,
    due: Instant,
    wait: Duration,
}

#[derive(Default)]
pub(super) struct Folder {
    kinds: HashMap<Kind, Repeats>,
    /// Counts of forgotten kinds, which are due at once.
    overdue: Vec<Event>,
    second: Option<Instant>,
    /// New denials and first uses in that second.
    new: [u32; 2],
    lost: Lost,
}

impl Folder {
    /// Returns the event if it is the first of its kind, and so is to be logged now.
    pub(super) fn add(&mut self, mut event: Event, now: Instant) -> Option<Event> {
        let kind = Kind::of(&event);
        if let Some(repeats) = self.kinds.get_mut(&kind) {
            if event.is_denial() {
                event.count += repeats.pending.as_ref().map_or(0, |pending| pending.count);
                repeats.pending = Some(Box::new(event));
            }
            return None;
        }
        if self.second.is_none_or(|second| now >= second + Duration::from_secs(1)) {
            (self.second, self.new) = (Some(now), [0; 2]);
        }
        let new = &mut self.new[usize::from(event.is_denial())];
        if *new == NEW_PER_SECOND {
            self.lose(event.verdict, event.count);
            return None;
        }
        *new += 1;
        if self.kinds.len() == MAX_KINDS {
            let pending = self.kinds.drain().filter_map(|(_, repeats)| repeats.pending);
            self.overdue.extend(pending.map(|event| *event));
        }
        self.kinds.insert(kind, Repeats { pending: None, due: now + FIRST_WAIT, wait: FIRST_WAIT });
        Some(event)
    }

    /// Takes the counts that are due, or with `all` every count.
    pub(super) fn take_repeats(&mut self, now: Instant, all: bool) -> Vec<Event> {
        let mut events = std::mem::take(&mut self.overdue);
        for repeats in self.kinds.values_mut().filter(|repeats| all || repeats.due <= now) {
            if let Some(event) = repeats.pending.take() {
                repeats.wait = LONGEST_WAIT.min(repeats.wait * 2);
                repeats.due = now + repeats.wait;
                events.push(*event);
            }
        }
        events.sort_by_key(|event| event.time);
        events
    }

    pub(super) fn lose(&mut self, verdict: Verdict, count: u64) {
        if count != 0 {
            *self.lost.entry(verdict).or_default() += count;
        }
    }

    pub(super) fn take_lost(&mut self) -> Lost {
        std::mem::take(&mut self.lost)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::policy::{Mode, Refusal};

    fn denial(host: &str) -> Event {
        Event::refused(Mode::Enforce, Refusal { reason: Reason::NameNotAllowed, rule: None })
            .host(host)
    }

    #[test]
    fn the_first_is_logged_at_once_and_repeats_as_one_count() {
        let (mut folder, start) = (Folder::default(), Instant::now());
        assert!(folder.add(denial("a"), start).is_some());
        for _ in 0..9 {
            assert!(folder.add(denial("a"), start).is_none());
        }
        assert_eq!(folder.take_repeats(start, false), []);
        assert_eq!(folder.take_repeats(start + FIRST_WAIT, false), [denial("a").count(9)]);
        assert_eq!(folder.take_repeats(start + FIRST_WAIT, true), []);
    }

    #[test]
    fn every_denial_of_a_flood_is_logged_or_counted() {
        let (mut folder, start) = (Folder::default(), Instant::now());
        let mut logged = 0;
        for i in 0..60_000_u64 {
            let now = start + Duration::from_micros(i * 200);
            logged += folder.add(denial(&(i / 2).to_string()), now).map_or(0, |event| event.count);
            assert!(folder.kinds.len() <= MAX_KINDS);
        }
        assert_eq!(logged, 12 * u64::from(NEW_PER_SECOND));
        let repeats: u64 = folder.take_repeats(start, true).iter().map(|event| event.count).sum();
        assert_eq!(logged + repeats + folder.take_lost()[&Verdict::Deny], 60_000);
    }
}
