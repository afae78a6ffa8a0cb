//! Keeps the view as it should be while outside processes change the files behind it.

use std::fs::File;
use std::time::{Duration, Instant};

use anyhow::Result;

use super::channel::{Channel, Report};
use super::mirror::Mirror;
use super::mounts;
use super::view::View;

/// An outside process may make a denied file anew with no change to the mounts, so init looks from
/// time to time, and often just after such a change. Closing an inotify watch would slow each exit.
const SHORTEST_PAUSE: Duration = Duration::from_millis(1);
const LONGEST_PAUSE: Duration = Duration::from_millis(250);
const PAUSE_PER_COVER: Duration = Duration::from_micros(200);

pub struct Watch<'a> {
    view: &'a View,
    /// Signals `POLLPRI` when a mount comes or goes.
    pub table: File,
    mirrors: Vec<Mirror>,
    pause: Duration,
    last: Instant,
}

impl<'a> Watch<'a> {
    pub fn new(view: &'a View, table: File, mirrors: Vec<Mirror>) -> Self {
        Self { view, table, mirrors, pause: LONGEST_PAUSE, last: Instant::now() }
    }

    /// Until the next look is due.
    pub fn left(&self) -> Duration {
        self.pause.saturating_sub(self.last.elapsed())
    }

    pub fn look(&mut self, mounts_changed: bool, channel: &Channel) -> Result<()> {
        if mounts_changed || self.left().is_zero() {
            for index in mounts::cover_again(self.view)? {
                channel.send(&Report::Uncovered(index), None)?;
            }
            self.mirrors.iter_mut().for_each(|mirror| mirror.refresh(self.view));
            let longest = LONGEST_PAUSE.max(PAUSE_PER_COVER * self.view.covers.len() as u32);
            self.pause = if mounts_changed { SHORTEST_PAUSE } else { longest.min(self.pause * 2) };
            self.last = Instant::now();
        }
        Ok(())
    }
}
