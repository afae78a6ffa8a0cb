//! Builds the eBPF object that the binary embeds.

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result};

use crate::shell::{self, Run, root};

const OBJECT: &str = "agent/ebpf/egresswall.o";
const TARGET: &str = "bpfel-unknown-none";

/// Rebuilds `agent/ebpf/egresswall.o`, and records which sources it came from.
pub fn build() -> Result<()> {
    let object = root().join(OBJECT);
    fs::copy(compile(&[])?, &object)
        .with_context(|| format!("cannot write {}", object.display()))?;
    let sums = Command::new("sha256sum").args(sources()?).current_dir(root()).read()?;
    Ok(fs::write(object.with_file_name("sources.sha256"), sums)?)
}

/// Builds an object that logs each verdict, and says how to use it.
pub fn build_debug() -> Result<()> {
    let object = root().join("target/ebpf/debug.o");
    fs::copy(compile(&["--features", "debug"])?, &object)?;
    println!(
        "Run a debug build as root with EGRESSWALL_LOG=debug EGRESSWALL_DEBUG_EBPF={}",
        object.display()
    );
    Ok(())
}

pub fn clippy() -> Result<()> {
    cargo("clippy", &["--all-features", "--", "-D", "warnings"])
}

fn compile(arguments: &[&str]) -> Result<PathBuf> {
    cargo("build", arguments)?;
    Ok(root().join(format!("target/ebpf/{TARGET}/ebpf/libagent_ebpf.so")))
}

/// The object, and the files that it is made from and by, relative to the root.
fn sources() -> Result<Vec<PathBuf>> {
    let mut files = vec![OBJECT.into(), "xtask/src/ebpf.rs".into()];
    let mut folders = vec![PathBuf::from("agent-common/src"), PathBuf::from("agent-ebpf/src")];
    while let Some(folder) = folders.pop() {
        for entry in fs::read_dir(root().join(&folder))? {
            let entry = entry?;
            let list = if entry.file_type()?.is_dir() { &mut folders } else { &mut files };
            list.push(folder.join(entry.file_name()));
        }
    }
    files.sort();
    Ok(files)
}

fn cargo(subcommand: &str, arguments: &[&str]) -> Result<()> {
    let linker = crate::setup::ebpf_toolchain()?;
    let home = std::env::var("HOME").unwrap_or_default();
    let flags = [
        &format!("-Clinker={}", linker.display()),
        "-Cdebuginfo=2",
        "-Clink-arg=--btf",
        // Otherwise each small copy or fill becomes a call to a loop over bytes.
        "-Clink-arg=--disable-expand-memcpy-in-order",
        "-Ctarget-cpu=v3",
        // The programs use nothing that differs between 64-bit little-endian machines.
        "--cfg=bpf_target_arch=\"x86_64\"",
        // The object's line table must not depend on who built it.
        &format!("--remap-path-prefix={home}=~"),
        &format!("--remap-path-prefix={}=.", root().display()),
    ];
    shell::cargo(subcommand)
        .args(["--package", "agent-ebpf", "--profile", "ebpf", "--target", TARGET])
        .args(["-Zbuild-std=core", "--target-dir", "target/ebpf"])
        .args(arguments)
        .env("RUSTC_BOOTSTRAP", "1")
        .env("CARGO_ENCODED_RUSTFLAGS", flags.join("\x1f"))
        .run()
}
