//! One sandbox's events, on their way to its files.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Instant;

use jiff::Timestamp;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::fold::{Folder, Lost};
use super::{Event, EventFile, Verdict};
use crate::policy::Reason;

/// A file that one sandbox or several write to.
pub type Sink = Arc<Mutex<EventFile>>;

/// What a log has been given since its engine started.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Counters {
    /// Destinations that were used.
    pub allowed: u64,
    pub denied: BTreeMap<String, u64>,
    /// Events that were only counted, because they came too fast or a disk was full.
    pub lost: u64,
}

pub struct Log {
    sandbox: String,
    inner: Mutex<Inner>,
}

struct Inner {
    folder: Folder,
    /// Each file, with the count of events that it has not taken.
    sinks: Vec<(Sink, Lost)>,
    counters: Counters,
}

impl Log {
    pub fn new(sandbox: &str, sinks: impl IntoIterator<Item = Sink>) -> Self {
        let sinks = sinks.into_iter().map(|sink| (sink, Lost::new())).collect();
        let inner = Inner { folder: Folder::default(), sinks, counters: Counters::default() };
        Self { sandbox: sandbox.to_owned(), inner: inner.into() }
    }

    /// Logs an event. The first of its kind is in the files when this returns.
    pub fn record(&self, mut event: Event) {
        event.time = Timestamp::now();
        let mut inner = self.inner.lock();
        if let Some(event) = inner.folder.add(event, Instant::now()) {
            self.publish(&mut inner, event);
        }
    }

    /// Logs an event that is never folded or dropped. The caller bounds how fast these come.
    pub fn record_each(&self, event: Event) {
        self.publish(&mut self.inner.lock(), Event { time: Timestamp::now(), ..event });
    }

    /// Writes nothing more, since a file can have only one writer.
    pub fn close(&self) {
        self.inner.lock().sinks.clear();
    }

    /// Counts events that were lost before they got here.
    pub fn lose(&self, verdict: Verdict, count: u64) {
        self.inner.lock().folder.lose(verdict, count);
    }

    /// Logs the counts of repeats that are due, or with `all` every count, and of lost events.
    pub fn flush(&self, all: bool) {
        let inner = &mut *self.inner.lock();
        for event in inner.folder.take_repeats(Instant::now(), all) {
            self.publish(inner, event);
        }
        for (verdict, count) in inner.folder.take_lost() {
            inner.counters.lost += count;
            self.publish(inner, self.overloaded(verdict, count));
        }
        for (sink, missed) in &mut inner.sinks {
            missed.retain(|&verdict, &mut count| {
                let event = self.overloaded(verdict, count);
                let event = event.message("Events could not be written, and are only counted.");
                sink.lock().append(&event).is_err()
            });
        }
    }

    pub fn counters(&self) -> Counters {
        self.inner.lock().counters.clone()
    }

    fn overloaded(&self, verdict: Verdict, count: u64) -> Event {
        let event = Event { reason: Some(Reason::Overloaded), count, ..Event::new(verdict) };
        Event { time: Timestamp::now(), sandbox: self.sandbox.clone(), ..event }
    }

    fn publish(&self, inner: &mut Inner, event: Event) {
        let event = Event { sandbox: self.sandbox.clone(), ..event.worded().asking() };
        match event.reason.filter(|_| event.is_denial()) {
            Some(reason) => *inner.counters.denied.entry(label(reason)).or_default() += event.count,
            None => inner.counters.allowed += event.count,
        }
        let mut written = true;
        for (sink, missed) in &mut inner.sinks {
            if sink.lock().append(&event).is_err() {
                *missed.entry(event.verdict).or_default() += event.count;
                written = false;
            }
        }
        if !written {
            inner.counters.lost += event.count;
        }
    }
}

fn label(reason: Reason) -> String {
    serde_json::json!(reason).as_str().unwrap_or_default().to_owned()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::events::Tail;
    use crate::policy::Mode;

    #[test]
    fn repeats_and_losses_reach_the_file_and_the_counters() {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("events.jsonl");
        let file = EventFile::open(&path, rustix::process::geteuid().as_raw()).unwrap();
        let log = Log::new("box", [Arc::new(file.into())]);
        let mut tail = Tail::open(&path).unwrap();
        let mut logged = || -> Vec<_> {
            let events = std::iter::from_fn(|| tail.read().unwrap());
            events.map(|event| (event.reason.unwrap(), event.count)).collect()
        };

        let denial = Event::refused(Mode::Enforce, Reason::NameNotAllowed.into()).host("a.example");
        (0..3).for_each(|_| log.record(denial.clone()));
        assert_eq!(logged(), [(Reason::NameNotAllowed, 1)]);
        log.lose(Verdict::Deny, 7);
        log.flush(true);
        assert_eq!(logged(), [(Reason::NameNotAllowed, 2), (Reason::Overloaded, 7)]);
        assert_eq!((log.counters().denied["name_not_allowed"], log.counters().lost), (3, 7));
    }

    #[test]
    fn what_is_only_counted_keeps_its_verdict() {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("events.jsonl");
        let file = EventFile::open(&path, rustix::process::geteuid().as_raw()).unwrap();
        let log = Log::new("box", [Arc::new(file.into())]);
        let audited = Event::refused(Mode::Audit, Reason::NameNotAllowed.into());
        for port in 0..20_000 {
            log.record(Event::allowed(None).port(port));
            log.record(audited.clone().port(port));
        }
        log.flush(true);

        let (mut tail, mut totals) = (Tail::open(&path).unwrap(), Lost::new());
        while let Some(event) = tail.read().unwrap() {
            assert!(!event.message.contains("enforced"), "{event}");
            *totals.entry(event.verdict).or_default() += event.count;
        }
        assert_eq!(totals, [(Verdict::Allow, 20_000), (Verdict::WouldDeny, 20_000)].into());
        assert!(log.counters().lost != 0 && log.counters().allowed == 20_000);
    }
}
