//! A new TLS connection and a request, by curl.

use lab::Probe;

use crate::compare::{Comparison, Target, median};
use crate::peers::{self, NONO, SQUID, SRT};
use crate::rig::{self, numbers};

fn time(probe: &Probe, options: &str) -> f64 {
    let curl = format!(
        "curl -fsS {options} --no-sessionid -H 'Connection: close' -o /dev/null \
         -w '%{{time_total}}\\n' 'https://ok.example.com/?[1-25]'"
    );
    median(numbers(probe, curl)) * 1e3
}

pub fn row() {
    let lab = rig::lab();
    let (_web, _squid) = (lab.web(), peers::squid(&lab));
    let (sandbox, outside) = (lab.sandbox("--allow ok.example.com"), lab.probe());
    let [nono, srt] = [NONO, SRT].map(|peer| peers::probe(&lab, peer));
    let proxy = format!("--proxy {SQUID}");

    let title = "New TLS connection and a request";
    Comparison::new(title, "ms", "egresswall", || time(&sandbox, ""))
        .beside("no firewall", Target::AtMost(1.05), || time(&outside, ""))
        .beside("Squid", Target::None, || time(&outside, &proxy))
        .beside("nono", Target::None, || time(&nono, ""))
        .beside("srt", Target::None, || time(&srt, ""))
        .headline(title)
        .run(31);
}
