//! Fuzzes the target in `FUZZ_TARGET`, after writing its seeds to `corpus`. With none, lists them.

#![no_main]
#![cfg_attr(not(feature = "link"), expect(dead_code, reason = "libFuzzer is the caller"))]

use std::sync::LazyLock;
use std::{env, fs, process};

use egresswall::fuzz::{Target, targets};

static TARGET: LazyLock<Target> = LazyLock::new(|| {
    let wanted = env::var("FUZZ_TARGET").unwrap_or_default();
    targets().into_iter().find(|target| target.name == wanted).unwrap_or_else(|| {
        targets().iter().for_each(|target| println!("{}", target.name));
        process::exit(0)
    })
});

fn write_seeds() {
    for (number, seed) in (TARGET.seeds)().iter().enumerate() {
        fs::write(format!("corpus/seed-{number}"), seed).expect("corpus is a directory");
    }
}

#[cfg(feature = "link")]
libfuzzer_sys::fuzz_target!(init: write_seeds(), |bytes: &[u8]| (TARGET.check)(bytes));
