//! Adds up a run's events by what a person would do about them.

use std::collections::{BTreeMap, BTreeSet};

use foldhash::HashMap;
use jiff::Timestamp;

use super::need::Need;
use super::{counted, grouped};
use crate::events::{Event, Verdict, printable};
use crate::policy::Reason;

/// Groups that are kept apart in a section. Later ones only add to its total.
const MOST_GROUPS: usize = 100_000;
const MOST_NAMES: usize = 5;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Section {
    Requests,
    Blocked,
    WouldBlock,
    Prompted,
    Granted,
    Outside,
    Allowed,
    Quiet,
}

impl Section {
    fn of(event: &Event) -> Self {
        match event.verdict {
            Verdict::Allow if event.asked.is_some() => Self::Granted,
            Verdict::Allow if event.tool.as_deref() == Some("unsandboxed") => Self::Outside,
            Verdict::Allow => Self::Allowed,
            _ if event.quiet => Self::Quiet,
            _ if event.reason == Some(Reason::NotApproved) => Self::Requests,
            Verdict::Ask => Self::Prompted,
            Verdict::WouldDeny => Self::WouldBlock,
            _ => Self::Blocked,
        }
    }

    pub fn title(self) -> &'static str {
        match self {
            Self::Requests => "Asked for, and not approved",
            Self::Blocked => "Blocked",
            Self::WouldBlock => "Would be blocked",
            Self::Prompted => "Left to the agent's prompt",
            Self::Granted => "Granted",
            Self::Outside => "Run outside the sandbox",
            Self::Allowed => "Allowed",
            Self::Quiet => "Blocked quietly",
        }
    }
}

/// Events about one thing.
pub struct Group {
    pub count: u64,
    first: Timestamp,
    last: Timestamp,
    who: BTreeSet<String>,
    sample: Box<Event>,
}

#[derive(Default)]
pub(super) struct Tally {
    pub total: u64,
    groups: HashMap<(String, Option<Reason>, bool), Group>,
}

#[derive(Default)]
pub struct Digest {
    pub(super) sections: BTreeMap<Section, Tally>,
    sandboxes: BTreeSet<String>,
    /// For each second, the count of each verdict.
    pub(super) seconds: BTreeMap<i64, [u64; 4]>,
}

/// A group, with all its text fit for a terminal.
pub struct Row<'a> {
    pub group: &'a Group,
    pub subject: String,
    pub who: String,
    /// Labelled lines: why, and what would allow it.
    pub details: Vec<(&'static str, String)>,
}

/// What an event is about: a rule that was asked for, a command, a destination or a file.
pub fn subject(event: &Event) -> String {
    if let Some(text) = event.asked.as_ref().or(event.command.as_ref()) {
        return text.clone();
    }
    let address =
        |ip: std::net::IpAddr| if ip.is_ipv6() { format!("[{ip}]") } else { ip.to_string() };
    let Some(host) = event.host.clone().or_else(|| event.ip.map(address)) else {
        return event.path.as_ref().unwrap_or(&event.message).clone();
    };
    match (event.protocol.as_deref(), event.port, &event.method, &event.path) {
        (_, _, Some(method), Some(path)) if event.reason == Some(Reason::HttpNotAllowed) => {
            format!("{method} {host}{path}")
        }
        (Some("udp"), Some(port), ..) => format!("udp://{host}:{port}"),
        (_, Some(80 | 443), ..) if event.host.is_some() => host,
        (_, Some(port), ..) => format!("{host}:{port}"),
        (_, None, ..) => host,
    }
}

impl Digest {
    pub fn add(&mut self, event: Event) {
        let (section, count, time) = (Section::of(&event), event.count, event.time);
        let add = |total: &mut u64| *total = total.saturating_add(count);
        let tally = self.sections.entry(section).or_default();
        add(&mut tally.total);
        let second = self.seconds.entry(time.as_second()).or_default();
        if section != Section::Quiet {
            add(&mut second[event.verdict as usize]);
        }
        if self.sandboxes.len() <= MOST_NAMES && !self.sandboxes.contains(&event.sandbox) {
            self.sandboxes.insert(event.sandbox.clone());
        }
        // What the hook says is the sandbox's own word, and stays apart from what was seen.
        let key = (subject(&event), event.reason, event.tool.is_some());
        let who = event.process.as_ref().or(event.tool.as_ref());
        if let Some(group) = tally.groups.get_mut(&key) {
            add(&mut group.count);
            (group.first, group.last) = (group.first.min(time), group.last.max(time));
            let is_new = |who: &&String| group.who.len() <= MOST_NAMES && !group.who.contains(*who);
            group.who.extend(who.filter(is_new).cloned());
        } else if tally.groups.len() < MOST_GROUPS {
            let who = who.into_iter().cloned().collect();
            tally
                .groups
                .insert(key, Group { count, first: time, last: time, who, sample: event.into() });
        }
    }

    /// One line: how many events, of which sandboxes, and when.
    pub(super) fn heading(&self) -> String {
        let total =
            self.sections.values().fold(0, |sum: u64, tally| sum.saturating_add(tally.total));
        let Some((first, last)) = self.span() else {
            return "No events.".to_owned();
        };
        let (events, sandboxes) = (counted(total, "event"), names(&self.sandboxes));
        format!("{events} of {sandboxes}, {} to {} UTC", minute(first), minute(last))
    }

    /// The first and the last second.
    pub(super) fn span(&self) -> Option<(i64, i64)> {
        Some((*self.seconds.first_key_value()?.0, *self.seconds.last_key_value()?.0))
    }

    /// A section's `most` commonest groups, and a line about the rest.
    pub(super) fn rows(&self, section: Section, most: usize) -> (Vec<Row<'_>>, Option<String>) {
        let tally = &self.sections[&section];
        let mut groups: Vec<_> = tally.groups.iter().map(|(key, group)| (&key.0, group)).collect();
        groups.sort_unstable_by_key(|(subject, group)| {
            (u64::MAX - group.count, group.first, *subject, &group.sample.message)
        });
        groups.truncate(most);
        let shown = groups.iter().fold(0, |sum: u64, (_, group)| sum.saturating_add(group.count));
        let rest = tally.total - shown;
        let rows = groups.into_iter().map(|(subject, group)| Row {
            group,
            subject: printable(subject),
            who: names(&group.who),
            details: details(section, subject, &group.sample),
        });
        (rows.collect(), (rest != 0).then(|| format!("and {}", counted(rest, "more event"))))
    }
}

fn details(section: Section, subject: &str, event: &Event) -> Vec<(&'static str, String)> {
    if matches!(section, Section::Allowed | Section::Quiet) {
        return Vec::new();
    }
    let remedy = match (&event.asked, Need::of(event)) {
        _ if !event.is_denial() || event.reason == Some(Reason::DeniedByRule) => None,
        (Some(rule), _) => Some(("allow", toml::Value::from(rule.as_str()).to_string())),
        (None, Some(need)) => Some(("allow", need.to_string())),
        (None, None) => event.fix_outside().map(|fix| ("fix", fix)),
    };
    let why = Some(event.message.clone()).filter(|message| message != subject);
    let labelled = [
        ("why", why),
        ("it said", event.purpose.clone()),
        ("rule", event.rule.clone()),
        ("hint", event.hint.clone()),
    ];
    let labelled = labelled.into_iter().filter_map(|(label, text)| Some((label, text?)));
    labelled.chain(remedy).map(|(label, text)| (label, printable(&text))).collect()
}

fn names(names: &BTreeSet<String>) -> String {
    let shown: Vec<_> = names.iter().take(MOST_NAMES).map(|name| printable(name)).collect();
    shown.join(", ") + if names.len() > MOST_NAMES { " and others" } else { "" }
}

pub(super) fn minute(second: i64) -> String {
    let time = Timestamp::from_second(second);
    time.map(|time| time.strftime("%Y-%m-%d %H:%M").to_string()).unwrap_or_default()
}

impl Group {
    pub(super) fn times(&self) -> String {
        grouped(self.count)
    }

    pub(super) fn when(&self) -> String {
        let is_long = self.last.as_second() - self.first.as_second() >= 86_400;
        let form = if is_long { "%b %-d %H:%M" } else { "%H:%M" };
        let [first, last] = [self.first, self.last].map(|time| time.strftime(form).to_string());
        if first == last { first } else { format!("{first} to {last}") }
    }
}
