//! The syntax that rules and destinations share: `[scheme://][user@]host[:ports][/path]`.

use std::net::Ipv6Addr;
use std::ops::RangeInclusive;

use super::address::{Prefix, decimal};
use super::error::Problem;
use super::name::Name;
use super::text::quoted;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Scheme {
    Https,
    Http,
    Ssh,
    Tcp,
    Udp,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) enum Hosts {
    Exact(Name),
    /// `*.name`
    Below(Name),
    /// `*`
    Public,
    Range(Prefix),
}

#[derive(Debug)]
pub(super) struct Locator<'a> {
    pub scheme: Option<Scheme>,
    pub user: Option<&'a str>,
    pub hosts: Hosts,
    /// As given, or else the scheme's own.
    pub ports: Option<RangeInclusive<u16>>,
    /// With any query or fragment. A lone `/` is no path.
    pub path: Option<&'a str>,
    /// The scheme was `ws` or `wss`.
    pub websocket: bool,
    /// The text without its user and path, in two parts.
    pub bare: [&'a str; 2],
}

impl<'a> Locator<'a> {
    pub fn parse(text: &'a str) -> Result<Self, Problem> {
        let text = text.trim();
        let invalid = |what, help: &str| Problem::new(format!("{} {what}", quoted(text)), help);
        let (scheme, rest) = match text.split_once("://") {
            Some((scheme, rest)) if !scheme.contains(['/', '?', '#']) => {
                (Some(Scheme::parse(scheme)?), rest)
            }
            _ => (None, text),
        };
        let (authority, path) = rest.split_at(authority_length(rest, scheme));
        if authority.contains(|c: char| c.is_whitespace() || matches!(c, ',' | ';' | '\\')) {
            return Err(invalid(
                "holds a space or a separator",
                "Give each host as an entry of its own, with no spaces inside it.",
            ));
        }
        let (user, authority) = match authority.rsplit_once('@') {
            Some((user, authority)) => (Some(user), authority),
            None => (None, authority),
        };
        let (hosts, ports) = split_ports(authority)?;
        if user.is_some() && scheme.is_none() {
            let help = format!("For SSH, write {}.", quoted(&format!("ssh://{hosts}")));
            return Err(invalid("names a user but no scheme", &help));
        }
        if hosts.is_empty() {
            return Err(invalid("names no host", "Write one, such as example.com."));
        }
        let hosts = Hosts::parse(hosts)?;
        let ports = match (ports, scheme) {
            (Some(ports), _) => Some(parse_ports(ports)?),
            (None, Some(Scheme::Https)) => Some(443..=443),
            (None, Some(Scheme::Http)) => Some(80..=80),
            (None, Some(Scheme::Ssh)) => Some(22..=22),
            (None, Some(Scheme::Tcp | Scheme::Udp)) => {
                return Err(invalid("names no port", "Add one, such as \":5432\"."));
            }
            (None, None) => None,
        };
        Ok(Self {
            scheme,
            user,
            hosts,
            ports,
            path: Some(path).filter(|path| !matches!(*path, "" | "/")),
            websocket: scheme.is_some() && text.starts_with(['w', 'W']),
            bare: [&text[..text.len() - rest.len()], authority],
        })
    }

    /// The text without its user and path.
    pub fn bare(&self) -> String {
        self.bare.concat()
    }
}

/// Where the path starts. The `/` of a CIDR is not that.
fn authority_length(text: &str, scheme: Option<Scheme>) -> usize {
    let end =
        |from: usize| text[from..].find(['/', '?', '#']).map_or(text.len(), |length| from + length);
    if text.starts_with('[') {
        return end(text.find(']').unwrap_or(0));
    }
    let first = end(0);
    let is_cidr = !matches!(scheme, Some(Scheme::Http | Scheme::Https))
        && text[first..]
            .strip_prefix('/')
            .is_some_and(|length| length.starts_with(|c: char| c.is_ascii_digit()))
        && Prefix::parse(&text[..first]).is_some();
    if is_cidr { end(first + 1) } else { first }
}

fn split_ports(authority: &str) -> Result<(&str, Option<&str>), Problem> {
    let not_ipv6 = || {
        Problem::new(
            format!("{} is no host or address with a port", quoted(authority)),
            "Write name:443, 10.0.0.0/8:443, 2001:db8::1 or [2001:db8::/32]:443.",
        )
    };
    if let Some(rest) = authority.strip_prefix('[') {
        return match rest.split_once(']') {
            Some((range, _)) if Prefix::parse(range).is_none() => Err(not_ipv6()),
            Some((range, "")) => Ok((range, None)),
            Some((range, rest)) => Ok((range, Some(rest.strip_prefix(':').ok_or_else(not_ipv6)?))),
            None => Err(not_ipv6()),
        };
    }
    match authority.rsplit_once(':') {
        None => Ok((authority, None)),
        Some((host, ports)) if !host.contains(':') => Ok((host, Some(ports))),
        Some((host, _)) if host.contains('/') => Err(not_ipv6()),
        Some(_) => {
            let address = authority.split('/').next().unwrap_or_default();
            address.parse::<Ipv6Addr>().map_err(|_| not_ipv6())?;
            Ok((authority, None))
        }
    }
}

fn parse_ports(text: &str) -> Result<RangeInclusive<u16>, Problem> {
    if text == "*" {
        return Ok(1..=u16::MAX);
    }
    let (first, last) = text.split_once('-').unwrap_or((text, text));
    match (decimal(first), decimal(last)) {
        (Some(first @ 1..), Some(last)) if first <= last => Ok(first..=last),
        _ => Err(Problem::new(
            format!("{} is not a port", quoted(text)),
            "Write a number from 1 to 65535, a rising range such as 8000-8099, or \"*\".",
        )),
    }
}

impl Scheme {
    fn parse(text: &str) -> Result<Self, Problem> {
        match text.to_ascii_lowercase().as_str() {
            "https" | "wss" => Ok(Self::Https),
            "http" | "ws" => Ok(Self::Http),
            "ssh" => Ok(Self::Ssh),
            "tcp" => Ok(Self::Tcp),
            "udp" => Ok(Self::Udp),
            _ => Err(Problem::new(
                format!("{} is not a known scheme", quoted(text)),
                "Use https, http, ssh, tcp or udp. For any other protocol, write host:port.",
            )),
        }
    }
}

impl Hosts {
    pub fn is_localhost(&self) -> bool {
        matches!(self, Self::Exact(name) if name.as_str() == "localhost")
    }

    fn parse(text: &str) -> Result<Self, Problem> {
        if text == "*" {
            return Ok(Self::Public);
        }
        if let Some(range) = Prefix::parse(text) {
            return range.map(Self::Range);
        }
        let below = text.strip_prefix("*.");
        let name = below.unwrap_or(text);
        if name.contains('*') {
            return Err(Problem::new(
                format!("{} has a \"*\" in the wrong place", quoted(text)),
                "It stands only as the whole first part of a name, as in *.example.com. For \
                 addresses, write a range such as 10.0.0.0/8.",
            ));
        }
        if text.starts_with('.') && text.len() > 1 {
            return Err(Problem::new(
                format!("{} starts with a dot", quoted(text)),
                "Write *.example.com for the subdomains, and example.com for the name itself.",
            ));
        }
        let name = Name::parse(name)?;
        Ok(match below {
            Some(_) => Self::Below(name),
            None => Self::Exact(name),
        })
    }
}
