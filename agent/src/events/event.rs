//! One line of an event file.

use std::io::{self, BufRead};
use std::net::IpAddr;

use agent_common::{Address, Protocol};
use jiff::Timestamp;
use serde::{Deserialize, Serialize, Serializer};

use super::printable;
use crate::policy::{Mode, Reason, Refusal, RuleRef};

/// The version of the format.
const VERSION: u32 = 1;

/// How much is kept of a text that the sandbox chose.
const MAX_TEXT: usize = 256;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Verdict {
    Allow,
    Deny,
    WouldDeny,
    /// The hook left it to the agent's own prompt.
    Ask,
}

impl Verdict {
    /// What a refusal comes to in this mode.
    pub fn refused(mode: Mode) -> Self {
        if mode == Mode::Audit { Self::WouldDeny } else { Self::Deny }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Event {
    pub v: u32,
    #[serde(serialize_with = "milliseconds")]
    pub time: Timestamp,
    pub sandbox: String,
    pub verdict: Verdict,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reason: Option<Reason>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub protocol: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub host: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ip: Option<IpAddr>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub port: Option<u16>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub method: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub path: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pid: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub process: Option<String>,
    /// The agent's tool that the hook judged, or `request`, `grant` or `unsandboxed`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tool: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub command: Option<String>,
    /// The rule of a request or a grant.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub asked: Option<String>,
    /// What the sandbox said that it needs the rule for.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub purpose: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub rule: Option<String>,
    /// The allow rule that does not reach a private address. A lookup has no port, but this has.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub rule_text: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub hint: Option<String>,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub quiet: bool,
    /// How many occurrences this line stands for.
    pub count: u64,
    pub message: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub fix: Option<String>,
}

fn milliseconds<S: Serializer>(time: &Timestamp, out: S) -> Result<S::Ok, S::Error> {
    out.collect_str(&format_args!("{time:.3}"))
}

impl Event {
    pub(super) fn new(verdict: Verdict) -> Self {
        Self {
            v: VERSION,
            time: Timestamp::UNIX_EPOCH,
            sandbox: String::new(),
            verdict,
            reason: None,
            protocol: None,
            host: None,
            ip: None,
            port: None,
            method: None,
            path: None,
            pid: None,
            process: None,
            tool: None,
            command: None,
            asked: None,
            purpose: None,
            rule: None,
            rule_text: None,
            hint: None,
            quiet: false,
            count: 1,
            message: String::new(),
            fix: None,
        }
    }

    /// The first use of a destination.
    pub fn allowed(rule: Option<&RuleRef>) -> Self {
        Self { rule: rule.map(|rule| rule.origin.clone()), ..Self::new(Verdict::Allow) }
    }

    /// A denial, or in audit mode what would have been one.
    pub fn refused(mode: Mode, refusal: Refusal) -> Self {
        let mut event = Self { reason: Some(refusal.reason), ..Self::new(Verdict::refused(mode)) };
        if let Some(rule) = refusal.rule {
            (event.rule, event.hint, event.quiet) = (Some(rule.origin), rule.hint, rule.quiet);
            event.rule_text = (refusal.reason == Reason::PrivateAddress).then_some(rule.text);
        }
        event
    }

    /// `dns`, `tcp`, `udp`, `icmp`, `tls` or `http`.
    pub fn protocol(mut self, protocol: &str) -> Self {
        self.protocol = Some(protocol.to_owned());
        self
    }

    pub fn transport(self, protocol: Protocol) -> Self {
        self.protocol(match protocol {
            Protocol::Icmp => "icmp",
            Protocol::Tcp => "tcp",
            Protocol::Udp => "udp",
        })
    }

    /// The host as the sandbox gave it. It need not be a valid name.
    pub fn host(mut self, host: impl AsRef<[u8]>) -> Self {
        self.host = Some(untrusted(host.as_ref()));
        self
    }

    pub fn ip(mut self, address: Address) -> Self {
        self.ip = Some(address.into());
        self
    }

    pub fn port(mut self, port: u16) -> Self {
        self.port = Some(port);
        self
    }

    /// An HTTP request. The query is left out, since it may hold secrets.
    pub fn request(mut self, method: &str, target: &str) -> Self {
        let path = target.split(['?', '#']).next().unwrap_or_default();
        self.method = Some(untrusted(method.as_bytes()));
        self.path = Some(untrusted(path.as_bytes()));
        self
    }

    pub fn process(mut self, pid: u32, name: impl AsRef<[u8]>) -> Self {
        // The nftables back end knows no process.
        if pid != 0 {
            self.pid = Some(pid);
            self.process = Some(untrusted(name.as_ref()));
        }
        self
    }

    /// Logs the event without showing it to the agent.
    pub fn quiet(mut self) -> Self {
        self.quiet = true;
        self
    }

    pub fn count(mut self, count: u64) -> Self {
        self.count = count;
        self
    }

    /// Replaces the usual wording for the event's reason.
    pub fn message(mut self, message: impl Into<String>) -> Self {
        self.message = message.into();
        self
    }

    /// Replaces the usual advice for the event's reason.
    pub fn fix(mut self, fix: impl Into<String>) -> Self {
        self.fix = Some(fix.into());
        self
    }

    pub fn is_denial(&self) -> bool {
        self.verdict != Verdict::Allow
    }

    /// The event as a line of an event file.
    pub fn to_line(&self) -> Vec<u8> {
        let mut line = serde_json::to_vec(self).expect("an event holds only JSON types");
        line.push(b'\n');
        line
    }
}

/// Text that a sandbox chose, cut short and fit for a terminal.
pub fn untrusted(bytes: &[u8]) -> String {
    printable(&String::from_utf8_lossy(&bytes[..bytes.len().min(MAX_TEXT)]))
}

/// Reads the events of a file. A last line that is still being written is left out.
pub fn read(mut file: impl BufRead) -> impl Iterator<Item = io::Result<Event>> {
    let mut line = Vec::new();
    std::iter::from_fn(move || {
        line.clear();
        match file.read_until(b'\n', &mut line) {
            Ok(_) if !line.ends_with(b"\n") => None,
            Ok(_) => Some(serde_json::from_slice(&line).map_err(io::Error::from)),
            Err(error) => Some(Err(error)),
        }
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_line_has_the_documented_form() {
        let refusal = Refusal { reason: Reason::NameNotAllowed, rule: None };
        let mut event = Event::refused(Mode::Enforce, refusal)
            .protocol("dns")
            .host("cdn.example.net")
            .process(4242, "node")
            .message("No.");
        event.time = "2027-01-02T03:04:05.678Z".parse().unwrap();
        event.sandbox = "night-loop".into();
        let line = r#"{"v":1,"time":"2027-01-02T03:04:05.678Z","sandbox":"night-loop","verdict":"deny","reason":"name_not_allowed","protocol":"dns","host":"cdn.example.net","pid":4242,"process":"node","count":1,"message":"No."}"#;
        assert_eq!(event.to_line(), format!("{line}\n").as_bytes());

        let file = format!("{line}\n{}", &line[..40]);
        let events: Vec<_> = read(file.as_bytes()).map(Result::unwrap).collect();
        assert_eq!(events, [event]);
    }

    #[test]
    fn a_request_loses_its_query() {
        let event = Event::allowed(None).request("GET", "/a/b?token=secret");
        assert_eq!(event.path.as_deref(), Some("/a/b"));
    }
}
