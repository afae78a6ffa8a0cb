//! Rules that a person or a reviewer adds to a running sandbox.

use std::path::Path;

use jiff::{SignedDuration, Timestamp};
use serde::{Deserialize, Serialize};

use super::error::{Error, Problem};
use super::locator::{Hosts, Locator};
use super::network::includes;
use super::rule::{Effect, Place, Rule};
use super::sources::Sources;
use super::text::{printable_path, quoted};
use super::{Destination, Host, Name, Network, Policy, Reason, Refusal, RuleRef};

const LONGEST_RULE: usize = 400;
/// How long an engine has to end a grant.
const GRACE: SignedDuration = SignedDuration::from_secs(3);

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Grant {
    pub rule: String,
    pub private: bool,
    /// With none, it lasts as long as the sandbox.
    pub until: Option<Timestamp>,
    /// The policy's file has it too, and so speaks for it from the next reload on.
    pub saved: bool,
}

impl Grant {
    /// The rule in its one spelling, which is ASCII, so that no host can pass for another.
    pub fn new(typed: &str) -> Result<Self, Error> {
        let mut grant = Self { rule: typed.to_owned(), private: false, until: None, saved: false };
        if typed.len() <= LONGEST_RULE {
            grant.alone()?;
            grant.rule = spelling(typed.trim(), Locator::parse(typed)?);
        }
        if grant.rule.len() > LONGEST_RULE
            || !grant.rule.bytes().all(|byte| byte.is_ascii_graphic())
        {
            let help = "Write one rule of up to 400 bytes, with any path percent-encoded.";
            return Err(Problem::new(format!("{} cannot be granted", quoted(typed)), help).into());
        }
        Ok(grant)
    }

    /// What the person should know before granting it.
    pub fn warnings(&self) -> Vec<String> {
        let policy = self.alone().unwrap_or_default();
        let agent = "this run does not get your SSH agent. If the rule is saved, later runs do.";
        let agent = policy.filesystem.ssh_agent.then(|| agent.to_owned());
        policy.warnings.into_iter().map(|warning| warning.message).chain(agent).collect()
    }

    /// The name or `*.name`, if a reviewer may grant the rule. An address could be that of a denied
    /// name, a path could read as a host, and a risky rule is for the person to weigh.
    pub fn reviewable_host(&self) -> Option<String> {
        let locator = Locator::parse(&self.rule).ok().filter(|locator| locator.path.is_none())?;
        let (Hosts::Exact(name) | Hosts::Below(name)) = &locator.hosts else { return None };
        let is_loopback = name.as_str().rsplit('.').next() == Some("localhost");
        (!is_loopback && self.alone().ok()?.warnings.is_empty()).then(|| hosts(&locator.hosts))
    }

    /// The policy of this rule and no other.
    pub fn alone(&self) -> Result<Policy, Error> {
        Policy::compile(&Sources { grants: vec![self.clone()], ..Sources::default() })
    }

    /// A rule that allows it, if the policy has open all that the grant would open.
    pub fn needless(&self, policy: &Policy) -> Option<RuleRef> {
        let destination = Destination::parse(&self.rule).ok()?;
        let (_, rule) = destination.decide(&policy.network).ok()?;
        let open = |network: &Network| match &destination.host {
            Host::Name(name) => network.open_ports(name),
            Host::Address(address) => network.open_ports_at(*address),
        };
        let may_widen =
            matches!(&destination.host, Host::Name(name) if policy.network.own.has_http_rule(name));
        let is_open = includes(&open(&policy.network), &open(&self.alone().ok()?.network));
        (is_open && !may_widen).then_some(rule)
    }

    /// The deny rule that would leave the grant without effect.
    pub fn overruled(&self, policy: &Policy) -> Option<Refusal> {
        let refusal = Destination::parse(&self.rule).ok()?.decide(&policy.network).err();
        refusal.filter(|refusal| refusal.reason == Reason::DeniedByRule)
    }
}

/// An allow rule with its scheme and ports, for this name alone. None for an HTTP rule.
pub fn rule_for_name(rule: &str, name: &Name) -> Option<String> {
    Rule::parse(rule, Effect::Allow, Place::default()).ok().filter(|rule| rule.http.is_none())?;
    let locator = Locator { hosts: Hosts::Exact(name.clone()), ..Locator::parse(rule).ok()? };
    Some(spelling(rule.trim(), locator))
}

fn hosts(hosts: &Hosts) -> String {
    match hosts {
        Hosts::Exact(name) => name.to_string(),
        Hosts::Below(name) => format!("*.{name}"),
        Hosts::Public => "*".to_owned(),
        Hosts::Range(range) => range.to_string(),
    }
}

/// It leaves out the user of an `ssh://` rule, which means nothing and can look like a host.
fn spelling(rule: &str, locator: Locator) -> String {
    let scheme = locator.scheme.and(rule.split_once("://"));
    let scheme = scheme.map(|(scheme, _)| scheme.to_ascii_lowercase() + "://").unwrap_or_default();
    let usual = Locator::parse(&format!("{scheme}a")).ok().and_then(|bare| bare.ports);
    let ports =
        match locator.ports.filter(|ports| Some(ports) != usual.as_ref()).map(|p| p.into_inner()) {
            None => String::new(),
            Some((1, u16::MAX)) => ":*".to_owned(),
            Some((first, last)) if first == last => format!(":{first}"),
            Some((first, last)) => format!(":{first}-{last}"),
        };
    let hosts = hosts(&locator.hosts);
    let hosts = if hosts.contains(':') { format!("[{hosts}]") } else { hosts };
    [&scheme, &hosts, &ports, locator.path.unwrap_or_default()].concat()
}

/// As it is written in a policy.
impl std::fmt::Display for Grant {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let rule = toml::Value::from(self.rule.as_str());
        if self.private { write!(f, "{{ to = {rule}, private = true }}") } else { rule.fmt(f) }
    }
}

impl Sources {
    /// What the engine keeps beside a sandbox's events, grants and all.
    pub fn of_sandbox(events: &Path) -> Result<Self, Problem> {
        let path = events.with_file_name("policy.json");
        let read = || std::io::Result::Ok(serde_json::from_slice(&std::fs::read(&path)?)?);
        read().map_err(|error| {
            let message = format!("cannot read {}: {error}", printable_path(&path));
            Problem::new(message, "If this is no sandbox, unset EGRESSWALL_EVENTS.")
        })
    }

    pub fn grants(&self) -> &[Grant] {
        &self.grants
    }

    pub(super) fn deadline(&self) -> Option<Timestamp> {
        self.grants.iter().filter_map(|grant| grant.until).min()?.checked_add(GRACE).ok()
    }

    pub fn with_grants(&self, grants: impl IntoIterator<Item = Grant>) -> Self {
        Self { grants: grants.into_iter().collect(), ..self.clone() }
    }

    /// The same policy, read again, with the grants that `old` had.
    pub fn succeeding(mut self, old: &Self) -> Self {
        self.grants = old.grants.iter().filter(|grant| !grant.saved).cloned().collect();
        self
    }

    /// The top file as it was named, unless it was a pipe.
    pub fn file(&self) -> Option<&Path> {
        let top = self.files.first()?;
        self.paths.first().filter(|_| self.paths.contains(&top.real)).map(Path::new)
    }
}

#[cfg(test)]
mod tests {
    use super::{Grant, Policy};

    #[test]
    fn a_grant_is_needless_only_if_all_that_it_opens_is_open() {
        for (allowed, asked, is_needless) in [
            ("https://a.example", "a.example", false),
            ("a.example", "tcp://a.example:443", false),
            ("10.0.0.5:443", "10.0.0.5", false),
            ("https://a.example:8443", "a.example:8443", false),
            ("a.example:22", "ssh://a.example", false),
            ("localhost:443", "localhost", false),
            ("a.example/x", "a.example", false),
            ("a.example", "a.example", true),
            ("a.example", "a.example/x", true),
            ("*.example", "https://a.example", true),
            ("a.example:8080", "http://a.example:8080", true),
            ("tcp://a.example:*", "a.example", true),
            ("10.0.0.0/8", "10.0.0.5", true),
            ("localhost:*", "localhost:5432", true),
        ] {
            let policy = Policy::from_text(&format!("network.allow = ['{allowed}']")).unwrap();
            let found = Grant::new(asked).unwrap().needless(&policy);
            assert_eq!(found.is_some(), is_needless, "{asked} under {allowed}");
        }
    }

    #[test]
    fn a_rule_has_one_spelling_and_only_a_plain_one_is_for_a_reviewer() {
        for (typed, rule, host) in [
            (" Evil.Example. ", "evil.example", Some("evil.example")),
            (
                "HTTPS://bücher.example:443/",
                "https://xn--bcher-kva.example",
                Some("xn--bcher-kva.example"),
            ),
            ("ssh://github.com@evil.example:22", "ssh://evil.example", Some("evil.example")),
            ("*.a.example:80-81", "*.a.example:80-81", Some("*.a.example")),
            ("evil.example/.docs.rs", "evil.example/.docs.rs", None),
            ("*", "*", None),
            ("*.github.io", "*.github.io", None),
            ("localhost:1-65535", "localhost:*", None),
            ("198.51.100.7:443", "198.51.100.7:443", None),
            ("udp://10.0.0.0/8:123", "udp://10.0.0.0/8:123", None),
            ("2001:DB8::/32", "[2001:db8::/32]", None),
        ] {
            let grant = Grant::new(typed).unwrap();
            assert_eq!((&*grant.rule, grant.reviewable_host().as_deref()), (rule, host));
            assert_eq!(Grant::new(rule).unwrap(), grant);
        }
    }
}
