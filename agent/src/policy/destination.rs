//! A place that a program might connect to, as a person or a tool call spells it.

use std::fmt;

use agent_common::{Access, Address, Protocol};

use super::error::Problem;
use super::http::{HttpRefusal, HttpRequest};
use super::locator::{Hosts, Locator, Scheme};
use super::name::Name;
use super::network::{Network, Reason, Refusal, RuleRef};
use super::rule::DNS_PORT;
use super::text::quoted;

const WEBSOCKET: &str = "WEBSOCKET";

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Host {
    Name(Name),
    Address(Address),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Destination {
    pub host: Host,
    pub protocol: Protocol,
    pub port: u16,
    scheme: Option<Scheme>,
    /// The path, with any query.
    target: Option<String>,
    method: Option<String>,
}

impl Destination {
    /// Reads a host, `host:port` or URL. A lone host stands for its port 443.
    pub fn parse(text: &str) -> Result<Self, Problem> {
        let locator = Locator::parse(text)?;
        let several = || {
            Problem::new(
                format!("{} is more than one destination", quoted(text)),
                "Name one host or address, and at most one port.",
            )
        };
        let host = match locator.hosts {
            Hosts::Exact(name) => Host::Name(name),
            Hosts::Range(range) if range.length == 128 => Host::Address(range.address()),
            _ => return Err(several()),
        };
        let (port, last) = locator.ports.unwrap_or(443..=443).into_inner();
        if port != last {
            return Err(several());
        }
        Ok(Self {
            host,
            protocol: match locator.scheme {
                Some(Scheme::Udp) => Protocol::Udp,
                _ => Protocol::Tcp,
            },
            port,
            scheme: locator.scheme,
            target: locator.path.map(|path| {
                let target = path.split('#').next().unwrap_or_default();
                format!("/{}", target.trim_prefix('/'))
            }),
            method: locator.websocket.then(|| WEBSOCKET.to_owned()),
        })
    }

    /// Makes it a request with this method, in capitals, or `WEBSOCKET`. A URL alone is a GET.
    pub fn with_method(self, method: &str) -> Self {
        Self { method: Some(method.to_owned()), ..self }
    }

    /// The request that it stands for, if it is more than a host and a port.
    pub fn request(&self) -> Option<HttpRequest<'_>> {
        let Host::Name(name) = &self.host else { return None };
        let tls = match self.scheme {
            Some(Scheme::Https) => true,
            Some(Scheme::Http) => false,
            None if self.target.is_some() || self.method.is_some() => self.port != 80,
            _ => return None,
        };
        let websocket = self.method.as_deref() == Some(WEBSOCKET);
        Some(HttpRequest {
            name,
            port: self.port,
            tls,
            private: false,
            method: self.method.as_deref().filter(|_| !websocket).unwrap_or("GET"),
            target: self.target.as_deref().unwrap_or("/"),
            websocket,
            disguise: None,
        })
    }

    /// Whatever is sent there goes to our resolver instead.
    pub fn is_dns(&self) -> bool {
        self.port == DNS_PORT
    }

    /// The narrowest rule that would allow it.
    pub fn rule(&self) -> String {
        let host = self.host.to_string();
        let is_name = matches!(self.host, Host::Name(_));
        match (self.scheme, self.port) {
            (None | Some(Scheme::Https), 443) | (None | Some(Scheme::Http), 80) if is_name => host,
            (Some(Scheme::Ssh), 22) => format!("ssh://{host}"),
            (Some(Scheme::Ssh), port) => format!("ssh://{host}:{port}"),
            (Some(Scheme::Udp), port) => format!("udp://{host}:{port}"),
            (Some(Scheme::Https), port) if is_name => format!("https://{host}:{port}"),
            (Some(Scheme::Http), port) if is_name => format!("http://{host}:{port}"),
            (Some(Scheme::Tcp), port) if is_name => format!("tcp://{host}:{port}"),
            (_, port) => format!("{host}:{port}"),
        }
    }

    /// The verdict as far as it can be known without resolving the name.
    pub fn decide(&self, network: &Network) -> Result<(Access, RuleRef), Refusal> {
        self.explain(network).map_err(|refused| refused.refusal)
    }

    /// The same verdict, with the words for a refusal by an HTTP rule.
    pub fn explain(&self, network: &Network) -> Result<(Access, RuleRef), HttpRefusal> {
        let (access, rule) = self.decide_port(network)?;
        match self.request() {
            Some(request) => Ok((access, network.decide_request(&request)?)),
            None => Ok((access, rule)),
        }
    }

    fn decide_port(&self, network: &Network) -> Result<(Access, RuleRef), Refusal> {
        let (access, rule) = match &self.host {
            Host::Name(name) => {
                network.lookup(name)?;
                network.decide_name(name, self.protocol, self.port)?
            }
            Host::Address(address) => network.decide_address(*address, self.protocol, self.port)?,
        };
        let spoken = match self.scheme {
            Some(Scheme::Https) => Access::TLS,
            Some(Scheme::Http) => Access::HTTP | Access::OTHER,
            Some(Scheme::Ssh) => Access::OTHER,
            Some(Scheme::Tcp | Scheme::Udp) | None => access,
        };
        if self.is_dns() {
            Err(Reason::PortNotAllowed.into())
        } else if access.has(spoken | Access::UNCHECKED) {
            Ok((access, rule))
        } else {
            Err(Reason::ProtocolNotAllowed.into())
        }
    }
}

impl fmt::Display for Host {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Name(name) => name.fmt(f),
            Self::Address(address) if address.is_v4() => address.fmt(f),
            Self::Address(address) => write!(f, "[{address}]"),
        }
    }
}

impl fmt::Display for Destination {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let scheme = if self.protocol == Protocol::Udp { "udp://" } else { "" };
        write!(f, "{scheme}{}:{}", self.host, self.port)
    }
}
