//! What root does to the daemon meanwhile: reloads throughout, and restarts at both ends.

use std::ops::Range;
use std::time::Duration;

use lab::{Daemon, Lab, Probe, Signal};

use crate::census::{self, Census};
use crate::churn::succeeds;
use crate::internet::ECHO_PORT;
use crate::journal::{Journal, Outcome};

pub const POLICY: &str = "/etc/egresswall/service.toml";
/// The part of the soak that one daemon lives through, since a restart would hide what it leaks.
pub const ONE_LIFE: Range<f64> = 0.2..0.8;
const PAUSE: Duration = Duration::from_millis(400);
const TOGGLED: &str = "toggled.example.com";

pub fn write_policy(lab: &Lab, allows_toggled: bool) {
    let toggled = if allows_toggled { format!("'{TOGGLED}'") } else { String::new() };
    let text = format!(
        "[network]
         deny = ['forbidden.example.net']
         allow = [
           'ok.example.com', 'https://ok.example.com:{ECHO_PORT}', 'udp://ok.example.com:{ECHO_PORT}',
           '*.example.net', {{ to = 'api.example.com/org', methods = ['GET'] }}, {toggled}
         ]"
    );
    lab.write(POLICY, text);
}

pub struct Operator<'a> {
    pub lab: &'a Lab,
    pub daemon: Daemon<'a>,
    pub residents: [(&'a str, &'a Probe); 2],
    pub journal: &'a Journal,
}

impl Operator<'_> {
    pub fn drive(&mut self) -> Vec<Census> {
        let (journal, mut counts) = (self.journal, Vec::new());
        journal.repeat(PAUSE, |round| {
            match round % 5 {
                0 | 2 => journal.record("a valid reload", None, self.reload(round % 5 == 0)),
                1 => journal.record("an invalid reload", None, self.spoil()),
                3 if !ONE_LIFE.contains(&journal.progress()) => self.restart(round / 5),
                _ => {}
            }
            if journal.progress() * census::COUNT as f64 >= counts.len() as f64 {
                let take = || Census::take(self.lab, &self.daemon, self.residents[0].1, journal);
                let census = journal.at_rest(take);
                census.print(counts.len());
                counts.push(census);
            }
        });
        counts
    }

    fn reload(&self, allows_toggled: bool) -> Outcome {
        write_policy(self.lab, allows_toggled);
        succeeds(self.daemon.root("reload"))?;
        self.expect(allows_toggled)
    }

    /// Follows a reload that allowed the name.
    fn spoil(&self) -> Outcome {
        self.lab.write(POLICY, "network.allow = ['*'");
        let output = self.daemon.root("reload").output();
        write_policy(self.lab, true);
        (output.code == 1).ok_or(output.to_string())?;
        self.expect(true)
    }

    fn expect(&self, allows_toggled: bool) -> Outcome {
        let is_wrong =
            |(_, probe): &&(&str, &Probe)| probe.resolve(TOGGLED).is_empty() == allows_toggled;
        let wrong = self.residents.iter().find(is_wrong);
        wrong.map_or(Ok(()), |(name, _)| Err(format!("{name} is under the wrong policy")))
    }

    fn restart(&mut self, number: usize) {
        let (signal, code) =
            if number % 3 == 2 { (Signal::TERM, 0) } else { (Signal::KILL, 128 + 9) };
        self.journal.restart(|| {
            let output = self.daemon.stop(signal);
            let outcome = (output.code == code).ok_or(output.to_string());
            self.journal.record("the daemon lived until its signal", None, outcome);
            // Long enough for each sandbox to take a step with no daemon.
            std::thread::sleep(Duration::from_millis(number as u64 % 2 * 400));
            self.daemon.start();
        });
    }
}
