//! Lookups by dnsperf, beside a dnsmasq on the client that adds each address to an nftables set.

use std::cell::Cell;
use std::net::TcpStream;

use lab::{Lab, Probe, Process, RESOLVER};

use crate::compare::{Comparison, Target};
use crate::rig;

pub const DOMAIN: &str = "bench.example.com";
const DNSMASQ: &str = "127.0.0.1";
pub const FRESH_NAMES: u32 = 10_000;
const CACHED_NAMES: u32 = 1000;
const CACHED_PASSES: u32 = 50;

/// A lab whose upstream knows every name under [`DOMAIN`].
pub fn lab() -> Lab {
    let lab = rig::lab();
    // Upstream makes the address from the name, so each new name brings a new one.
    let config = format!("synth-domain={DOMAIN},2001:db8:2::/64\nlocal-ttl=3600");
    lab.edit_dns(|old| old.replace("log-queries", "").replace("local-ttl=60", &config));
    lab
}

pub fn upstream() -> String {
    RESOLVER.v4().to_string()
}

/// The list of names that a lab's clients ask for.
pub struct Names<'a> {
    lab: &'a Lab,
    batch: Cell<u32>,
}

impl<'a> Names<'a> {
    pub fn new(lab: &'a Lab) -> Self {
        Self { lab, batch: Cell::new(0) }
    }

    /// Replaces them with names that nobody has asked for.
    pub fn renew(&self, count: u32) {
        let batch = self.batch.replace(self.batch.get() + 1);
        let lines = (0..count).map(|n| format!("2001-db8-2--{batch:x}-{n:x}.{DOMAIN} AAAA\n"));
        self.lab.write("/srv/names", lines.collect::<String>());
    }
}

pub fn row() {
    let lab = lab();
    let _dnsmasq = dnsmasq(&lab);
    let (sandbox, outside) = (lab.sandbox(format!("--allow *.{DOMAIN}")), lab.probe());
    let (names, upstream) = (Names::new(&lab), upstream());

    let fresh = |probe| {
        names.renew(FRESH_NAMES);
        rate(probe, &upstream, 1)
    };
    let title = "Uncached lookups, each pinned";
    Comparison::new(title, "a second", "egresswall", || fresh(&sandbox))
        .beside("no firewall", Target::None, || fresh(&outside))
        .beside("dnsmasq with nftset", Target::AtLeast(3.0), || by_dnsmasq(&names, &outside))
        .headline("Uncached lookups")
        .run(7);

    names.renew(CACHED_NAMES);
    for (title, rate) in [
        ("Cached lookups", rate as fn(&Probe, &str, u32) -> f64),
        ("Cached lookups, from a client that batches", batched),
    ] {
        Comparison::new(title, "a second", "egresswall", || {
            rate(&sandbox, &upstream, CACHED_PASSES)
        })
        .beside("dnsmasq", Target::AtLeast(1.2), || rate(&outside, DNSMASQ, CACHED_PASSES))
        .run(61);
    }
}

/// The rate of [`dnsmasq`] on new names.
pub fn by_dnsmasq(names: &Names<'_>, probe: &Probe) -> f64 {
    names.renew(FRESH_NAMES);
    names.lab.client.nft("flush set inet bench pins");
    let rate = rate(probe, DNSMASQ, 1);
    let set = names.lab.client.sh("nft list set inet bench pins").succeeds().stdout;
    assert_eq!(set.matches("2001:db8:").count(), FRESH_NAMES as usize);
    rate
}

pub fn dnsmasq(lab: &Lab) -> Process {
    lab.client.nft("table inet bench { set pins { type ipv6_addr; }; }");
    let dnsmasq = lab.client.command("dnsmasq").words(format!(
        "--keep-in-foreground -C /dev/null --no-resolv --no-hosts --pid-file= --user=root \
         --group=root --bind-interfaces --listen-address={DNSMASQ} --server={} \
         --cache-size=10000 --nftset=/{DOMAIN}/6#inet#bench#pins",
        RESOLVER.v4()
    ));
    let is_up = || TcpStream::connect((DNSMASQ, 53)).is_ok();
    dnsmasq.spawn().until(|| lab.client.enter(is_up))
}

/// Asks for each name `passes` times, with up to 100 queries under way. All must be answered.
pub fn rate(probe: &Probe, server: &str, passes: u32) -> f64 {
    let (status, output) =
        probe.sh(format!("dnsperf -d /srv/names -s {server} -n {passes} -q 100"));
    let field = |name| -> Vec<_> {
        let line = output.lines().find_map(|line| line.trim().strip_prefix(name));
        line.unwrap_or_else(|| panic!("{output}")).split_whitespace().collect()
    };
    let is_whole = field("Response codes:").starts_with(&["NOERROR", field("Queries sent:")[0]]);
    assert!(status == 0 && is_whole, "{output}");
    field("Queries per second:")[0].parse().expect("a rate")
}

/// The same, by a client that costs less than dnsperf.
pub fn batched(probe: &Probe, server: &str, passes: u32) -> f64 {
    rig::client(probe, format!("lookups /srv/names {server} {passes}"))
}
