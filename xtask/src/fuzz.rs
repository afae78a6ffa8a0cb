//! `cargo xtask fuzz`. The targets are listed in agent/src/fuzz.rs.

use std::fs::{self, File};
use std::process::Command;

use anyhow::{Result, ensure};

use crate::setup;
use crate::shell::{Run, cargo, root, target};

pub fn run(wanted: &[String], seconds: u32) -> Result<()> {
    setup::install(&[setup::BUILD, &[("g++", "c++")]])?;
    // With these packages, most libraries have the features of the ordinary build.
    cargo("build -p fuzz -p lab -p xtask --bin fuzz --features fuzz/link")
        .env("RUSTC_WORKSPACE_WRAPPER", root().join("tests/fuzz/rustc"))
        .run()?;
    let (program, kept) = (target()?.join("debug/fuzz"), target()?.join("fuzz"));
    let listed = Command::new(&program).env_remove("FUZZ_TARGET").output()?.stdout;
    let all: Vec<_> = str::from_utf8(&listed)?.lines().map(String::from).collect();
    for name in wanted {
        ensure!(all.contains(name), "there is no target {name}. Use one of: {}", all.join(", "));
    }

    let mut failed = Vec::new();
    for name in if wanted.is_empty() { &all } else { wanted } {
        let place = kept.join(name);
        fs::create_dir_all(place.join("corpus"))?;
        let status = Command::new(&program)
            .args(["corpus", "-max_len=2048", "-timeout=10", "-print_final_stats=1"])
            .arg(format!("-max_total_time={seconds}"))
            .env("FUZZ_TARGET", name)
            .current_dir(&place)
            .stderr(File::create(place.join("log"))?)
            .status()?;
        let log = fs::read(place.join("log"))?;
        let log = String::from_utf8_lossy(&log);
        let count =
            log.lines().find_map(|line| line.strip_prefix("stat::number_of_executed_units:"));
        let outcome = if status.success() { "passed" } else { "FAILED" };
        println!("{name:<10}{:>12} inputs  {outcome}", count.unwrap_or("?").trim());
        if !status.success() {
            failed.push(place.display().to_string());
        }
    }
    ensure!(failed.is_empty(), "the log and the failing input are in {}", failed.join(" and "));
    Ok(())
}
