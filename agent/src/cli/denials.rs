//! `egresswall denials`

use std::io::{self, BufWriter, Write};
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, Result, ensure};

use crate::control::{self, Client, Feed};
use crate::engine::Footprint;
use crate::events::{Event, Summary, printable};

const FOLLOW_GAP: Duration = Duration::from_millis(100);

#[derive(clap::Args)]
pub struct Denials {
    /// Only this sandbox [default: your own; inside one, that one]
    #[arg(long, value_name = "NAME")]
    sandbox: Option<String>,

    /// Print the events themselves, one JSON object a line
    #[arg(long)]
    json: bool,

    /// Go on printing new denials, until the sandbox ends
    #[arg(long, short)]
    follow: bool,
}

impl Denials {
    pub fn run(self) -> Result<ExitCode> {
        let (mut feeds, inside) = self.feeds()?;
        let named = feeds.len() > 1;
        let mut out = BufWriter::new(io::stdout().lock());
        let mut summary = Summary::default();
        let mut shown = 0;
        while !feeds.is_empty() {
            // Asked first, so that what is logged at the very end is still read.
            let ended: Vec<_> = feeds.iter().map(Feed::has_ended).collect();
            for feed in &mut feeds {
                for event in feed.read()? {
                    if !event.is_denial() || (inside && event.quiet) {
                    } else if self.json {
                        out.write_all(&event.to_line())?;
                    } else {
                        summary.add(&event);
                    }
                }
            }
            for denial in &summary.denials()[shown..] {
                show(&mut out, denial, named)?;
            }
            shown = summary.denials().len();
            out.flush()?;
            if !self.follow {
                break;
            }
            let mut ended = ended.into_iter();
            feeds.retain(|_| ended.next() == Some(false));
            std::thread::sleep(FOLLOW_GAP);
        }
        if shown == 0 && !self.json {
            super::say("no denials");
        }
        Ok(ExitCode::SUCCESS)
    }

    /// The events to read, and whether this process is inside the sandbox that they belong to.
    fn feeds(&self) -> Result<(Vec<Feed>, bool)> {
        let own = if let Some(path) = control::own_events() {
            let feed =
                Feed::of_file(&path).with_context(|| format!("cannot read {}", path.display()))?;
            Some((std::env::var("EGRESSWALL_SANDBOX").unwrap_or_default(), feed))
        } else {
            Client::of_daemon()?.map(control::own_feed).transpose()?.flatten()
        };
        if let Some((name, feed)) = own {
            let is_own = self.sandbox.as_ref().is_none_or(|wanted| *wanted == name);
            ensure!(is_own, "inside the sandbox {name}, only its own denials can be read");
            return Ok((vec![feed], true));
        }

        let listed = Footprint::list().into_iter();
        let wanted =
            listed.filter(|(name, _)| self.sandbox.as_ref().is_none_or(|wanted| wanted == name));
        let feeds: Vec<_> = wanted.filter_map(|(_, events)| Feed::of_file(&events).ok()).collect();
        ensure!(
            !feeds.is_empty(),
            "you have no running sandbox{}. `run --events FILE` keeps the events of one that ends",
            self.sandbox.as_ref().map(|name| format!(" named {name:?}")).unwrap_or_default()
        );
        Ok((feeds, false))
    }
}

fn show(out: &mut impl Write, denial: &Event, named: bool) -> io::Result<()> {
    if named {
        write!(out, "[{}] ", printable(&denial.sandbox))?;
    }
    writeln!(out, "{denial:#}")
}
