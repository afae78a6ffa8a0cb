//! Logs the hook's decisions.

use std::fs::{self, DirBuilder, File};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use crate::control::{Client, Plea, Request};
use crate::events::{Event, previous};
use crate::policy::trust_store;

const PATIENCE: std::time::Duration = std::time::Duration::from_secs(2);
const LARGEST_FILE: u64 = 8 << 20;

/// Where decisions go that are made in no sandbox.
fn outside_log() -> PathBuf {
    trust_store().with_file_name("hook.jsonl")
}

/// A decision stands even if it cannot be logged.
pub fn record(event: &Event, events: Option<&Path>) {
    if events.is_none() {
        append(event).ok();
    } else if let Ok(Some(mut engine)) = Client::of_own_sandbox()
        && engine.set_patience(PATIENCE).is_ok()
    {
        engine.ask(&Request::Plea(Plea::Note(event.clone().into()))).ok();
    }
}

fn append(event: &Event) -> io::Result<()> {
    let path = outside_log();
    DirBuilder::new().recursive(true).mode(0o700).create(path.with_file_name(""))?;
    let mut file = File::options().append(true).create(true).mode(0o600).open(&path)?;
    let event = Event { time: jiff::Timestamp::now(), sandbox: "none".to_owned(), ..event.clone() };
    file.lock()?;
    file.write_all(&event.to_line())?;
    let written = file.metadata()?;
    if written.len() > LARGEST_FILE && fs::metadata(&path)?.ino() == written.ino() {
        fs::rename(&path, previous(&path))?;
    }
    Ok(())
}
