//! Says in words why something was refused, and what would allow it.

use std::net::IpAddr;

use super::Event;
use crate::policy::{Name, Reason};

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
            Reason::Overloaded => {
                "Denials came too fast to list. They were enforced, and are only counted."
                    .to_owned()
            }
        }
    }

    fn usual_fix(&self) -> Option<String> {
        match self.reason? {
            _ if self.is_beyond_rules() => None,
            Reason::PrivateAddress => Some(format!(
                "Add {{ to = \"{}\", private = true }} to network.allow.",
                self.valid_host()?
            )),
            _ => Some(format!("Add \"{}\" to network.allow.", self.rule_that_allows()?)),
        }
    }

    /// Whether no allow rule for the destination would help, or one would do harm.
    pub fn is_beyond_rules(&self) -> bool {
        use Reason::{DeniedByRule, HttpNotAllowed, Overloaded};
        // Browsers try HTTP/3 and fall back; opening UDP would drop the server-name check.
        let is_quic = self.protocol.as_deref() == Some("udp") && self.port == Some(443);
        matches!(self.reason, Some(DeniedByRule | Overloaded | HttpNotAllowed))
            || (is_quic && self.is_denial())
    }

    /// The narrowest rule for this destination. It holds only characters that are safe to paste.
    pub fn rule_that_allows(&self) -> Option<String> {
        let protocol = self.protocol.as_deref()?;
        if let Some(rule) = self.unchecked_rule().filter(|rule| self.advises(rule)) {
            return Some(rule);
        }
        if self.host.is_some() {
            let name = self.valid_host()?;
            return match (protocol, self.port) {
                ("icmp", _) => self.ip.map(|ip| ip.to_string()),
                ("udp", Some(port)) => Some(format!("udp://{name}:{port}")),
                (_, Some(22)) => Some(format!("ssh://{name}")),
                (_, None | Some(80 | 443)) => Some(name.to_string()),
                (_, Some(port)) => Some(format!("{name}:{port}")),
            };
        }
        let ip = self.ip?;
        let target = match self.port {
            Some(port)
                if ip == std::net::Ipv4Addr::LOCALHOST || ip == std::net::Ipv6Addr::LOCALHOST =>
            {
                format!("localhost:{port}")
            }
            _ => self.target(),
        };
        Some(if protocol == "udp" { format!("udp://{target}") } else { target })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::policy::{Mode, Refusal};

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
