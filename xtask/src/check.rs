//! The tests and the lints.

use std::path::{Path, PathBuf};
use std::time::Instant;

use anyhow::Result;

use crate::shell::{Run, as_root, cargo, executable};
use crate::{setup, vm};

/// The lab tests whose result depends on the kernel, and that are quick enough under emulation.
const ON_OLD_KERNEL: &[&str] = &[
    "controls::",
    "datapath::",
    "daemon::attach::a_workload_cannot",
    "daemon::attach::earlier",
    "daemon::reload::a_removed",
    "daemon::restart::a_restart",
    "dns::clients::a_reply_comes_from",
    "dns::clients::one_unconnected_socket",
    "dns::closed::a_denied_name_does_not_ride",
    "dns::pins::a_record_off_the_chain",
    "nftables::a_dead",
    "plain_http::a_pipelined",
    "sandbox::doors::a_caching_resolver",
    "sandbox::doors::named_sockets",
    "sandbox::doors::no_outside_process",
    "sandbox::nested::an_inner_sandbox_only",
    "sandbox::protected::policy_events",
];

/// The tests that need a boot of their own: with Ubuntu's list of security modules, and with the
/// kernel's memory closed to eBPF.
const WITHOUT_BPF: &str = "without_bpf";
const ITS_OPTIONS: &str = "lsm=landlock,lockdown,yama,integrity,apparmor lockdown=confidentiality";

pub fn all() -> Result<()> {
    setup::lab(setup::VM)?;
    // One build for every stage. It makes `egresswall` too, for that package's own tests.
    let test = "test --features egresswall/kubernetes";
    let tests = timed("build", || executable(&format!("{test} --no-run"), "lab"))?;
    let unit = "--no-fail-fast --workspace --exclude lab --exclude agent-ebpf --exclude manuals \
                --exclude fuzz";
    timed("unit tests", || cargo(&format!("{test} {unit}")).run())?;
    timed("lab tests", || as_root(&tests).run())?;
    timed("lab tests on Linux 6.1", || on_old_kernel(&tests, &[]))?;
    timed("the same with no BPF security module", || on_old_kernel(&tests, &[WITHOUT_BPF.into()]))
}

pub fn lab(arguments: &[String]) -> Result<()> {
    as_root(build_lab_tests()?).args(arguments).run()
}

pub fn old_kernel(arguments: &[String]) -> Result<()> {
    on_old_kernel(&build_lab_tests()?, arguments)
}

fn on_old_kernel(tests: &Path, arguments: &[String]) -> Result<()> {
    let mut command = vec![tests.display().to_string(), "--include-ignored".to_owned()];
    if arguments.is_empty() {
        command.extend(ON_OLD_KERNEL.iter().map(ToString::to_string));
    }
    command.extend_from_slice(arguments);
    if arguments.iter().any(|filter| filter.contains(WITHOUT_BPF)) {
        return vm::exec_with(ITS_OPTIONS, &command);
    }
    command.extend(["--skip", WITHOUT_BPF].map(String::from));
    vm::exec(&command)
}

pub fn soak(minutes: i64) -> Result<()> {
    setup::install(&[setup::BUILD, setup::EXAMPLE, setup::SOAK])?;
    let soak = executable("build --release --bin egresswall --bin probe --bin soak", "soak")?;
    as_root(soak).arg(minutes.to_string()).run()
}

pub fn lint() -> Result<()> {
    setup::install(&[setup::BUILD])?;
    setup::component("rustfmt", "bin/cargo-fmt")?;
    setup::component("clippy", "bin/cargo-clippy")?;
    cargo("fmt --all --check").run()?;
    // The scenarios' tests are no part of "all targets", since `cargo test` must not run them.
    for targets in ["--all-targets", "--test e2e"] {
        let all = "--workspace --exclude agent-ebpf --features egresswall/kubernetes";
        cargo(&format!("clippy {all} {targets} -- -D warnings")).run()?;
    }
    crate::ebpf::clippy()
}

fn build_lab_tests() -> Result<PathBuf> {
    setup::lab(&[])?;
    cargo("build --bin egresswall").run()?;
    executable("test --no-run --test lab", "lab")
}

fn timed<T>(stage: &str, work: impl FnOnce() -> Result<T>) -> Result<T> {
    eprintln!("xtask: {stage}");
    let start = Instant::now();
    let result = work();
    eprintln!("xtask: {stage} took {} s", start.elapsed().as_secs());
    result
}
