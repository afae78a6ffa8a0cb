//! The soak's clock, and its record of what was tried, what failed, and when the daemon was down.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, RwLock};
use std::thread;
use std::time::{Duration, Instant};

const SHOWN: usize = 20;

pub type Outcome = Result<(), String>;

pub struct Journal {
    start: Instant,
    length: Duration,
    is_over: AtomicBool,
    /// Shared by each step of work, so that a census can have none under way.
    steps: RwLock<()>,
    restarts: Mutex<Vec<Range<Instant>>>,
    attempts: Mutex<BTreeMap<&'static str, Attempts>>,
}

#[derive(Default)]
struct Attempts {
    count: usize,
    failures: Vec<Failure>,
}

struct Failure {
    /// A restart excuses it only by overlapping this.
    needed_daemon: Option<Range<Instant>>,
    text: String,
}

/// Ends the soak when any thread ends, so that one which panics is not waited out.
struct End<'a>(&'a AtomicBool);

impl Drop for End<'_> {
    fn drop(&mut self) {
        self.0.store(true, Ordering::Relaxed);
    }
}

impl Journal {
    pub fn new(length: Duration) -> Self {
        Self {
            start: Instant::now(),
            length,
            is_over: AtomicBool::new(false),
            steps: RwLock::default(),
            restarts: Mutex::default(),
            attempts: Mutex::default(),
        }
    }

    pub fn elapsed(&self) -> Duration {
        self.start.elapsed()
    }

    /// From 0 at the start to 1 at the end.
    pub fn progress(&self) -> f64 {
        self.elapsed().div_duration_f64(self.length)
    }

    /// Calls `work` with 0, 1, 2 and so on until the end, and rests for `pause` between calls.
    pub fn repeat(&self, pause: Duration, mut work: impl FnMut(usize)) {
        let _end = End(&self.is_over);
        let is_on = |_: &usize| self.progress() < 1.0 && !self.is_over.load(Ordering::Relaxed);
        for round in (0..).take_while(is_on) {
            work(round);
            thread::sleep(pause);
        }
    }

    /// The same, for work that [`Self::at_rest`] waits for.
    pub fn repeat_steps(&self, pause: Duration, mut step: impl FnMut(usize)) {
        self.repeat(pause, |round| {
            let _under_way = self.steps.read();
            step(round);
        });
    }

    pub fn at_rest<T>(&self, work: impl FnOnce() -> T) -> T {
        let _alone = self.steps.write();
        work()
    }

    /// A restart lasts from just before the signal until the next daemon has answered `status`.
    pub fn restart(&self, work: impl FnOnce()) {
        let start = Instant::now();
        work();
        self.restarts.lock().unwrap().push(start..Instant::now());
    }

    /// Records work that has just ended, and may fail only if a restart came after `since`.
    /// With `None`, it may never fail.
    pub fn record(&self, kind: &'static str, since: Option<Instant>, outcome: Outcome) {
        let mut attempts = self.attempts.lock().unwrap();
        let attempts = attempts.entry(kind).or_default();
        attempts.count += 1;
        attempts.failures.extend(outcome.err().map(|error| Failure {
            needed_daemon: since.map(|since| since..Instant::now()),
            text: format!("{kind}, at {:.3?}: {}", self.elapsed(), error.trim()),
        }));
    }

    /// Prints the tally, and gives the faults.
    pub fn judge(&self) -> Vec<String> {
        let restarts = self.restarts.lock().unwrap();
        let is_excused = |failure: &&Failure| {
            let Some(time) = &failure.needed_daemon else { return false };
            restarts.iter().any(|down| down.start <= time.end && time.start <= down.end)
        };
        let mut faults = Vec::new();
        println!("\n{:<40}{:>8}{:>22}{:>12}", "", "tried", "failed in a restart", "otherwise");
        for (kind, Attempts { count, failures }) in self.attempts.lock().unwrap().iter() {
            let (excused, others): (Vec<_>, Vec<_>) = failures.iter().partition(is_excused);
            println!("{kind:<40}{count:>8}{:>22}{:>12}", excused.len(), others.len());
            faults.extend(others.iter().take(SHOWN).map(|failure| failure.text.clone()));
            faults.extend((failures.len() == *count).then(|| format!("{kind} never worked")));
        }
        faults.extend(restarts.is_empty().then(|| "there was no time for a restart".to_owned()));
        let down: Duration = restarts.iter().map(|down| down.end - down.start).sum();
        println!("\n{} restarts took {down:.1?} of {:.0?}.", restarts.len(), self.elapsed());
        if !faults.is_empty() {
            let times = restarts.iter().map(|down| down.start - self.start..down.end - self.start);
            println!("They were at {:.3?}.", times.collect::<Vec<_>>());
        }
        faults
    }
}
