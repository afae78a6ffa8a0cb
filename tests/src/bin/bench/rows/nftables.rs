//! The back end for dev containers. It guards a whole lab, so its peers have a second one.

use super::dns::{self, DOMAIN, FRESH_NAMES, Names};
use crate::compare::{Comparison, Target};
use crate::peers::{self, SQUID, SRT};
use crate::rig::{Large, PLAIN};

const SIZE: u64 = 512 << 20;

pub fn row() {
    let (guarded, open) = (dns::lab(), dns::lab());
    let [(_web, plain), _same] = [&guarded, &open].map(|it| (it.web(), Large::plain(it, SIZE)));
    let secure = Large::new(&open, "https://ok.example.com", SIZE);
    let daemon = guarded.daemon_without_bpf();
    daemon.attach_namespace(&[&format!("*.{DOMAIN}"), PLAIN, "ok.example.com"]);
    let (inside, outside) = (guarded.probe(), open.probe());

    let (_squid, proxy) = (peers::squid(&open), format!("--proxy {SQUID}"));
    let srt = peers::probe(&open, SRT);
    for (kind, large) in [("HTTPS", &secure), ("plain HTTP", &plain)] {
        let title = format!("512 MiB by {kind}, on nftables alone");
        Comparison::new(&title, "GB/s", "egresswall", || large.speed(&inside, ""))
            .beside("no firewall", Target::None, || large.speed(&outside, ""))
            .beside("Squid", Target::AtLeast(1.0), || large.speed(&outside, &proxy))
            .beside("srt", Target::AtLeast(3.0), || large.speed(&srt, ""))
            .run(15);
    }

    let (_dnsmasq, names) = (dns::dnsmasq(&open), [&guarded, &open].map(Names::new));
    Comparison::new("Uncached lookups, on nftables alone", "a second", "egresswall", || {
        names[0].renew(FRESH_NAMES);
        dns::rate(&inside, &dns::upstream(), 1)
    })
    .beside("dnsmasq with nftset", Target::AtLeast(2.0), || dns::by_dnsmasq(&names[1], &outside))
    .run(7);
}
