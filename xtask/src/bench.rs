//! `cargo xtask bench`. The measuring itself is in the lab's `bench` program.

use anyhow::Result;

use crate::setup;
use crate::shell::{Run, as_root, cargo, executable, target};

const SRT: &str = "@anthropic-ai/sandbox-runtime@0.0.84";
const NONO: &str = "nono-cli@0.81.0";

pub fn run(arguments: &[String]) -> Result<()> {
    setup::node()?;
    setup::install(&[setup::BUILD, setup::EXAMPLE, setup::BENCH])?;
    let peers = target()?.join("peers");
    setup::npm(SRT, &peers)?;
    let built = cargo("install --list --root").arg(&peers).read()?;
    if !built.starts_with(&NONO.replace('@', " v")) {
        eprintln!("xtask: building {NONO}, which takes about ten minutes");
        cargo("install --quiet").arg(NONO).arg("--root").arg(&peers).run()?;
    }
    let bench = executable("build --release --bin egresswall --bin probe --bin bench", "bench")?;
    as_root(bench).args(arguments).run()
}
