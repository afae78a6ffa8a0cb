//! Says in words why something was refused, and what would allow it.

use std::net::IpAddr;

use agent_common::Address;

use super::{Event, Verdict};
use crate::policy::{Destination, Host, Name, Reason, Scope, rule_for_name};

impl Event {
    /// Fills in `message` and `fix`, where they are not set already.
    pub fn worded(mut self) -> Self {
        if self.message.is_empty() {
            self.message = self.usual_message();
        }
        if self.fix.is_none() {
            self.fix = self.usual_fix();
        }
        self
    }

    /// For a connection that was open, and spoke no TLS that names a server.
    pub fn unchecked(self) -> Self {
        match self.unchecked_rule() {
            Some(rule) => self.fix(format!(
                "Connect by name with TLS, or add \"{rule}\" to network.allow, which drops the check."
            )),
            None => self,
        }
    }

    fn unchecked_rule(&self) -> Option<String> {
        Some(format!("tcp://{}:{}", self.valid_host()?, self.port?))
    }

    /// The host, or failing that the address.
    fn subject(&self) -> String {
        match (&self.host, self.ip) {
            (Some(host), _) if self.valid_host().is_some() => host.clone(),
            (Some(host), _) => format!("The name {host:?}"),
            (None, Some(IpAddr::V6(ip))) if self.port.is_some() => format!("[{ip}]"),
            (None, Some(ip)) => ip.to_string(),
            (None, None) => "The destination".to_owned(),
        }
    }

    fn target(&self) -> String {
        match self.port {
            Some(port) => format!("{}:{port}", self.subject()),
            None => self.subject(),
        }
    }

    fn valid_host(&self) -> Option<Name> {
        Name::from_ascii(self.host.as_ref()?.as_bytes())
    }

    /// What a rule would name. A client may give an address where a name belongs.
    fn rule_host(&self) -> Option<Host> {
        let Some(host) = &self.host else { return Some(Host::Address(self.ip?.into())) };
        match host.trim_matches(['[', ']']).parse::<IpAddr>() {
            Ok(ip) => Some(Host::Address(ip.into())),
            Err(_) => Some(Destination::parse(self.valid_host()?.as_str()).ok()?.host),
        }
    }

    fn scope(&self) -> Option<Scope> {
        Some(Scope::of(self.ip?.into()))
    }

    fn usual_message(&self) -> String {
        let (subject, target) = (self.subject(), self.target());
        let protocol = self.protocol.as_deref().unwrap_or("traffic").to_uppercase();
        let address = self.ip.map_or_else(|| "its address".to_owned(), |ip| ip.to_string());
        let Some(reason) = self.reason else {
            return format!("{target} was allowed.");
        };
        match reason {
            Reason::NameNotAllowed => format!("{subject} is not in this sandbox's allowlist."),
            Reason::DeniedByRule => format!("{target} is denied by a rule of this sandbox."),
            Reason::AddressNotAllowed => format!(
                "{target} is not allowed: no allowed name resolved to that address in this sandbox."
            ),
            Reason::PortNotAllowed => {
                format!("{subject} is allowed, but not on port {}.", self.port.unwrap_or_default())
            }
            Reason::ProtocolNotAllowed => format!("{protocol} to {target} is not allowed."),
            Reason::ServerNameNotAllowed => {
                format!("{subject} is not an allowed name for the server at {address}.")
            }
            Reason::PrivateAddress => format!(
                "{subject} resolved to {address}, which is not public. That takes `private = true` \
                 in its rule, or an address rule if it is link-local or cloud metadata."
            ),
            Reason::LoopbackNotAllowed => {
                format!("{target} is a service on this host, outside the sandbox.")
            }
            Reason::HttpNotAllowed => format!("This request to {subject} is not allowed."),
            Reason::NotApproved => format!("{target} was not approved."),
            Reason::NotUnderstood => "This call cannot be judged.".to_owned(),
            Reason::Overloaded => match self.verdict {
                Verdict::Deny => {
                    "Denials came too fast to list. They were enforced, and are only counted."
                }
                Verdict::WouldDeny => {
                    "Denials came too fast to list. They were let pass, and are only counted."
                }
                Verdict::Ask => "Prompts came too fast to list, and are only counted.",
                Verdict::Allow => "Allowed uses came too fast to list, and are only counted.",
            }
            .to_owned(),
        }
    }

    pub(super) fn usual_fix(&self) -> Option<String> {
        let reason = self.reason.filter(|_| !self.is_beyond_rules())?;
        Some(match self.rule_that_allows() {
            Some(rule) if self.needs_private() => {
                format!("Add {{ to = \"{rule}\", private = true }} to network.allow.")
            }
            Some(rule) => format!("Add \"{rule}\" to network.allow."),
            None if reason == Reason::PrivateAddress => {
                "Set private = true in its rule in network.allow.".to_owned()
            }
            None => self.ping_advice()?,
        })
    }

    /// No rule is offered for a ping, since the only one that allows it opens far more.
    pub fn ping_advice(&self) -> Option<String> {
        let ip = self.ip.filter(|_| self.protocol.as_deref() == Some("icmp"))?;
        Some(format!(
            "A ping takes the rule \"{ip}\", which opens every port and protocol there, unchecked."
        ))
    }

    /// Whether a rule for its name reaches its address only with `private = true`.
    pub fn needs_private(&self) -> bool {
        // A client can claim any name at an address that it was not given for it.
        let is_claim =
            self.verdict == Verdict::Deny && self.reason == Some(Reason::ServerNameNotAllowed);
        self.reason == Some(Reason::PrivateAddress)
            || (self.scope() == Some(Scope::Private)
                && !is_claim
                && matches!(self.rule_host(), Some(Host::Name(name)) if !name.is_local()))
    }

    /// Whether no allow rule for the destination would help, or one would do harm.
    pub fn is_beyond_rules(&self) -> bool {
        use Reason::{DeniedByRule, HttpNotAllowed, Overloaded, PrivateAddress};
        // Browsers try HTTP/3 and fall back; opening UDP would drop the server-name check.
        let is_quic = self.protocol.as_deref() == Some("udp") && self.port == Some(443);
        matches!(self.reason, Some(DeniedByRule | Overloaded | HttpNotAllowed))
            || (is_quic && self.is_denial())
            || (self.reason == Some(PrivateAddress)
                && matches!(self.scope(), Some(Scope::Metadata | Scope::Group)))
    }

    /// The narrowest rule for this destination. It holds only characters that are safe to paste.
    pub fn rule_that_allows(&self) -> Option<String> {
        let protocol = self.protocol.as_deref()?;
        if let Some(rule) = self.unchecked_rule().filter(|rule| self.advises(rule)) {
            return Some(rule);
        }
        let host = self.rule_host().filter(|_| protocol != "icmp")?;
        let scheme = if protocol == "udp" { "udp://" } else { "" };
        Some(match (&host, self.port) {
            (Host::Name(name), None) if self.reason == Some(Reason::PrivateAddress) => {
                rule_for_name(self.rule_text.as_ref()?, name)?
            }
            (Host::Name(_), None) => host.to_string(),
            (Host::Name(_), Some(80 | 443)) if scheme.is_empty() => host.to_string(),
            (Host::Name(_), Some(22)) if scheme.is_empty() => format!("ssh://{host}"),
            // With no port, the rule would open them all.
            (Host::Address(_), None) => return None,
            (Host::Address(address), Some(port))
                if [Address::LOOPBACK_V4, Address::LOOPBACK_V6].contains(address) =>
            {
                format!("{scheme}localhost:{port}")
            }
            (_, Some(port)) => format!("{scheme}{host}:{port}"),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::policy::{Mode, Policy, Refusal};

    fn refused(reason: Reason, protocol: &str) -> Event {
        Event::refused(Mode::Enforce, Refusal { reason, rule: None }).protocol(protocol)
    }

    fn ip(text: &str) -> agent_common::Address {
        text.parse::<IpAddr>().unwrap().into()
    }

    #[test]
    fn the_fix_is_the_narrowest_rule() {
        for (event, rule) in [
            (refused(Reason::NameNotAllowed, "dns").host("a.example"), "a.example"),
            (refused(Reason::PortNotAllowed, "tcp").host("a.example").port(22), "ssh://a.example"),
            (refused(Reason::PortNotAllowed, "tcp").host("a.example").port(81), "a.example:81"),
            (
                refused(Reason::ProtocolNotAllowed, "udp").host("a.example").port(9),
                "udp://a.example:9",
            ),
            (refused(Reason::ProtocolNotAllowed, "tcp").host("a.example").port(80), "a.example"),
            (
                refused(Reason::AddressNotAllowed, "tcp").ip(ip("2001:db8::3")).port(443),
                "[2001:db8::3]:443",
            ),
            (
                refused(Reason::LoopbackNotAllowed, "tcp").ip(ip("127.0.0.1")).port(5432),
                "localhost:5432",
            ),
        ] {
            assert_eq!(event.worded().fix.unwrap(), format!("Add \"{rule}\" to network.allow."));
        }
    }

    #[test]
    fn a_private_address_calls_for_the_ports_of_the_rule_that_fell_short() {
        let fix = |entry: &str, address| {
            let policy = Policy::from_text(&format!("network.allow = [{entry}]")).unwrap();
            let name = Name::parse("db.corp.example").unwrap();
            let refusal = policy.network.pin(&name, ip(address), Default::default()).unwrap_err();
            let event = Event::refused(Mode::Enforce, refusal).protocol("dns");
            event.host(name.as_str()).ip(ip(address)).worded().fix
        };
        for (rule, to) in [
            ("db.corp.example", "db.corp.example"),
            ("db.corp.example:5432", "db.corp.example:5432"),
            ("*.corp.example:8000-8099", "db.corp.example:8000-8099"),
            ("ssh://git@DB.corp.example", "ssh://db.corp.example"),
            ("udp://*:123", "udp://db.corp.example:123"),
        ] {
            assert_eq!(
                fix(&format!("'{rule}'"), "10.0.0.5").unwrap(),
                format!("Add {{ to = \"{to}\", private = true }} to network.allow.")
            );
        }
        for entry in ["'db.corp.example/a'", "{ to = 'db.corp.example', methods = ['GET'] }"] {
            assert!(fix(entry, "10.0.0.5").unwrap().starts_with("Set private"), "{entry}");
        }
        assert_eq!(fix("'db.corp.example'", "169.254.0.1"), None);
    }

    #[test]
    fn only_a_refused_opening_calls_for_a_rule_that_checks_no_name() {
        let event = refused(Reason::ProtocolNotAllowed, "tcp").host("a.example").port(443);
        assert_eq!(event.clone().worded().rule_that_allows().unwrap(), "a.example");
        assert_eq!(event.unchecked().worded().rule_that_allows().unwrap(), "tcp://a.example:443");
    }

    #[test]
    fn a_hostile_name_is_quoted_and_gets_no_fix() {
        let event = refused(Reason::NameNotAllowed, "dns").host("x; rm -rf ~\n").worded();
        assert_eq!(
            event.message,
            r#"The name "x; rm -rf ~\\n" is not in this sandbox's allowlist."#
        );
        assert_eq!(event.fix, None);
    }
}
