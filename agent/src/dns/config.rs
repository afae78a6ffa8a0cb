//! The host's `resolv.conf` and hosts file.

use std::net::{IpAddr, SocketAddr, SocketAddrV6};
use std::time::Duration;

use agent_common::Address;
use resolv_conf::ScopedIp;

use crate::policy::Name;

const PORT: u16 = 53;
/// glibc and musl ask no others, so no name of the sandbox's should reach those.
const SERVERS: usize = 3;

/// What a `resolv.conf` says.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Config {
    pub servers: Vec<SocketAddr>,
    pub search: Vec<Name>,
    pub ndots: usize,
    /// How long a lookup may take in all.
    pub patience: Duration,
    pub tcp_only: bool,
}

impl Config {
    /// Reads the file as the C library does: a line that makes no sense is passed over, and with
    /// no `nameserver` the server is this host. `index_of` finds an interface by its name.
    pub fn parse(text: &str, index_of: impl Fn(&str) -> Option<u32>) -> Self {
        let (file, _) = resolv_conf::Config::parse_with_errors(without_mark(text).as_bytes());
        Self {
            servers: file
                .get_nameservers_or_local()
                .into_iter()
                .take(SERVERS)
                .map(|ip| server(ip, &index_of))
                .collect(),
            search: file
                .get_last_search_or_domain()
                .filter_map(|domain| Name::parse(domain).ok())
                .collect(),
            ndots: file.ndots as usize,
            // Just short of the client's own, so that it hears SERVFAIL and not silence.
            patience: Duration::from_secs(file.timeout.clamp(5, 30).into())
                - Duration::from_millis(500),
            tcp_only: file.use_vc,
        }
    }
}

fn server(ip: ScopedIp, index_of: impl Fn(&str) -> Option<u32>) -> SocketAddr {
    match ip {
        ScopedIp::V6(ip, Some(zone)) => {
            let index = zone.parse().ok().or_else(|| index_of(&zone));
            SocketAddrV6::new(ip, PORT, 0, index.unwrap_or(0)).into()
        }
        ip => SocketAddr::new(ip.into(), PORT),
    }
}

/// Every name in a hosts file with its address, but for those that are blocked with `0.0.0.0` or `::`.
pub fn hosts_entries(text: &str) -> impl Iterator<Item = (Name, Address)> {
    without_mark(text)
        .lines()
        .filter_map(|line| {
            let mut words = line.split('#').next()?.split_ascii_whitespace();
            let address = Address::from(words.next()?.parse::<IpAddr>().ok()?);
            (!address.is_unspecified()).then_some((words, address))
        })
        .flat_map(|(words, address)| {
            words.filter_map(move |word| Some((Name::from_ascii(word.as_bytes())?, address)))
        })
}

fn without_mark(text: &str) -> &str {
    text.trim_start_matches('\u{feff}')
}
