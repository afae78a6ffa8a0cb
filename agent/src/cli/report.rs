//! `egresswall report` and `egresswall learn`

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};

use super::answer;
use crate::events::Event;
use crate::policy::printable_path;
use crate::report::{Digest, Learner, read_events};

#[derive(clap::Args)]
pub struct Events {
    /// Event files, as `run --events FILE` writes them; - is standard input
    #[arg(required = true)]
    events: Vec<PathBuf>,
}

#[derive(clap::Args)]
pub struct Report {
    /// Write one self-contained page, with a timeline, to this file
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,

    /// List every group, and not only the commonest
    #[arg(long, conflicts_with = "html")]
    all: bool,

    #[command(flatten)]
    events: Events,
}

impl Events {
    fn read(&self, take: impl FnMut(Event)) -> Result<()> {
        read_events(&self.events, take)?.iter().for_each(|warning| eprintln!("warning: {warning}"));
        Ok(())
    }

    pub fn learn(self) -> Result<ExitCode> {
        let mut learner = Learner::default();
        self.read(|event| learner.add(event))?;
        let heading =
            "Drafted by `egresswall learn`. It allows whatever the run used, so read it first.";
        Ok(answer::give(Ok((learner.finish().text(heading), ExitCode::SUCCESS))))
    }
}

impl Report {
    pub fn run(self) -> Result<ExitCode> {
        let mut digest = Digest::default();
        self.events.read(|event| digest.add(event))?;
        let text = match &self.html {
            None => digest.text(self.all),
            Some(file) if file == "-" => digest.html(),
            Some(file) => {
                let name = printable_path(file);
                // As in `report --html *.jsonl`.
                let is_events = file.extension().is_some_and(|end| end == "jsonl")
                    || self.events.events.contains(file);
                ensure!(
                    !is_events,
                    "{name} is an event file. Name the page first: --html report.html"
                );
                // A sandbox may have left a link to one of the person's files under this name.
                ensure!(
                    !file.is_symlink(),
                    "{name} is a link, and is not followed. Remove it, or use - for standard output"
                );
                ensure!(
                    is_replaceable(file).with_context(|| format!("cannot write {name}"))?,
                    "{name} is no HTML page, and is left as it is. Name the page first: --html report.html"
                );
                let mut page = File::options();
                page.write(true).create(true).truncate(true).custom_flags(libc::O_NOFOLLOW);
                let written =
                    page.open(file).and_then(|mut page| page.write_all(digest.html().as_bytes()));
                written.with_context(|| format!("cannot write {name}"))?;
                format!("Wrote {name}.\n")
            }
        };
        Ok(answer::give(Ok((text, ExitCode::SUCCESS))))
    }
}

/// Whether the file holds nothing, or a page.
fn is_replaceable(file: &Path) -> io::Result<bool> {
    if !file.metadata().is_ok_and(|file| file.len() != 0) {
        return Ok(true);
    }
    let mut start = Vec::new();
    File::open(file)?.take(1024).read_to_end(&mut start)?;
    let start = String::from_utf8_lossy(&start).to_ascii_lowercase();
    let start = start.trim_start_matches('\u{feff}').trim_start();
    Ok(start.starts_with("<!doctype html") || start.starts_with("<html"))
}
