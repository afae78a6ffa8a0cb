//! One piece of work on `https://ok.example.com/org`, by each of four ways there.

use lab::{Lab, Probe};

use crate::compare::{Comparison, Target};
use crate::peers::{self, SQUID};

/// For each titled case, compares the milliseconds that `work` takes. It is given a probe, the
/// variables to start its script with, and the case.
pub fn compare<T>(
    lab: &Lab,
    cases: &[(&str, T)],
    rounds: usize,
    work: impl Fn(&Probe, &str, &T) -> f64,
) {
    let (_squid, proxy) = (peers::squid(lab), format!("PROXY={SQUID} https_proxy=http://{SQUID}"));
    let direct = lab.sandbox("--allow ok.example.com");
    let (relayed, outside) = (lab.sandbox("--allow ok.example.com/org"), lab.probe());
    for (title, case) in cases {
        Comparison::new(title, "ms", "egresswall", || work(&direct, "", case))
            .beside("no firewall", Target::None, || work(&outside, "", case))
            .beside("Squid", Target::None, || work(&outside, &proxy, case))
            .beside("egresswall, HTTP rule", Target::None, || work(&relayed, "", case))
            .run(rounds);
    }
}
