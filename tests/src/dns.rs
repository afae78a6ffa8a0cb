//! The lab's resolver: dnsmasq, with a query log.

use std::net::TcpStream;
use std::sync::MutexGuard;

use crate::{Family, Host, Lab, OK, OTHER, Process, RESOLVER};

const CONFIG: &str = "/srv/dns/dnsmasq.conf";
const LOG: &str = "/srv/dns/queries.log";

pub(crate) struct Dnsmasq {
    config: String,
    process: Option<Process>,
}

/// A question that reached the resolver.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Query {
    /// `A`, `AAAA`, `TXT` and so on.
    pub kind: String,
    pub name: String,
}

impl Default for Dnsmasq {
    fn default() -> Self {
        let config = format!(
            "no-resolv\nno-hosts\nlocal=/#/\nlocal-ttl=60\n\
             bind-interfaces\nlisten-address={},{}\n\
             user=root\ngroup=root\npid-file=\nlog-queries\nlog-facility={LOG}\n{}{}{}",
            RESOLVER.v4(),
            RESOLVER.v6(),
            record("ok.example.com", OK),
            record("shared.example.com", OK),
            record("other.example.com", OTHER),
        );
        Self { config, process: None }
    }
}

fn record(name: &str, host: Host) -> String {
    format!("host-record={name},{},{}\n", host.v4(), host.v6())
}

impl Lab {
    /// Gives `name` both addresses of `host`.
    pub fn name(&self, name: &str, host: Host) {
        self.names(&[name], host);
    }

    pub fn names(&self, names: &[&str], host: Host) {
        self.dns(&names.iter().map(|name| record(name, host)).collect::<String>());
    }

    /// Adds lines to dnsmasq's configuration, and restarts it. Unknown names are NXDOMAIN.
    ///
    /// For example `cname=a.example.com,ok.example.com`, `host-record=NAME,ADDRESS,TTL`,
    /// `address=/wild.example.com/ADDRESS` or `txt-record=NAME,TEXT`.
    pub fn dns(&self, lines: &str) {
        self.edit_dns(|config| format!("{config}{lines}\n"));
    }

    /// Rewrites dnsmasq's configuration, and restarts it.
    pub fn edit_dns(&self, edit: impl FnOnce(&str) -> String) {
        self.stop_dns();
        let mut dnsmasq = self.dnsmasq();
        dnsmasq.config = edit(&dnsmasq.config);
        self.write(CONFIG, &dnsmasq.config);
        let command = self.internet.command("dnsmasq").words("--keep-in-foreground -C");
        let is_up = || TcpStream::connect(RESOLVER.at(Family::V6, 53)).is_ok();
        let process = command.arg(CONFIG).spawn();
        dnsmasq.process = Some(process.until(|| self.internet.enter(is_up)));
    }

    /// Has dnsmasq read the files of its `addn-hosts` lines again, and miss no question meanwhile.
    pub fn reread_dns(&self) {
        self.dnsmasq().process.as_ref().expect("dnsmasq runs").signal(crate::Signal::HUP);
    }

    /// Stops dnsmasq, which leaves its address to a mock or to nobody.
    pub fn stop_dns(&self) {
        if let Some(process) = self.dnsmasq().process.take() {
            // On this signal it also ends the children that serve TCP.
            process.signal(crate::Signal::TERM);
            process.wait();
        }
    }

    /// Every question that dnsmasq has been asked, in order.
    pub fn queries(&self) -> Vec<Query> {
        let parse = |line: &str| {
            let (kind, rest) = line.split_once(" query[")?.1.split_once("] ")?;
            Some(Query { kind: kind.to_owned(), name: rest.rsplit_once(" from ")?.0.to_owned() })
        };
        if !self.exists(LOG) {
            return Vec::new();
        }
        self.read(LOG).lines().filter_map(parse).collect()
    }

    /// Whether any question so far held `text` in its name, in any letter case.
    pub fn was_asked(&self, text: &str) -> bool {
        let text = text.to_lowercase();
        self.queries().iter().any(|query| query.name.to_lowercase().contains(&text))
    }

    fn dnsmasq(&self) -> MutexGuard<'_, Dnsmasq> {
        self.dnsmasq.lock().expect("dnsmasq started")
    }
}
