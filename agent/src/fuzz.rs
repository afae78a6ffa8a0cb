//! What `cargo xtask fuzz` runs. A target panics where a parser gives a wrong answer, and stands
//! in the `fuzz` module beside that parser.

use crate::{control, datapath, dns, hook, policy, relay, report, sandbox};

#[derive(Clone, Copy)]
pub struct Target {
    pub name: &'static str,
    pub check: fn(&[u8]),
    pub seeds: fn() -> Vec<Vec<u8>>,
}

pub(crate) fn seeds(inputs: impl IntoIterator<Item: AsRef<[u8]>>) -> Vec<Vec<u8>> {
    inputs.into_iter().map(|input| input.as_ref().to_vec()).collect()
}

pub fn targets() -> Vec<Target> {
    [
        policy::fuzz::TARGETS,
        hook::fuzz::TARGETS,
        relay::fuzz::TARGETS,
        dns::fuzz::TARGETS,
        datapath::fuzz::TARGETS,
        control::fuzz::TARGETS,
        report::fuzz::TARGETS,
        sandbox::glob_fuzz::TARGETS,
        sandbox::logins_fuzz::TARGETS,
    ]
    .concat()
}

#[test]
fn every_seed_passes_whole_and_cut_short() {
    for target in targets() {
        for seed in (target.seeds)() {
            (target.check)(&seed);
            (target.check)(&seed[..seed.len() / 2]);
        }
    }
}
