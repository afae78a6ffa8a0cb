//! `egresswall doctor`

use std::process::ExitCode;

use anyhow::{Result, ensure};

use super::self_test;
use crate::control::{Client, daemon_socket};
use crate::{engine, sandbox};

const OLDEST_KERNEL: [u32; 2] = [6, 1];

#[derive(clap::Args)]
pub struct Doctor {
    /// The self-test's half inside the sandbox: an allowed port, and a closed TCP and UDP one
    #[arg(long, hide = true, num_args = 3)]
    probe: Option<Vec<u16>>,
}

impl Doctor {
    pub fn run(self) -> Result<ExitCode> {
        if let Some(&[allowed, closed, udp]) = self.probe.as_deref() {
            return self_test::probe(allowed, closed, udp);
        }
        if engine::has_nftables_only() {
            let back_end = format!(
                "no CAP_BPF, so no `run`. With `attach --this-namespace` it is {}",
                engine::NFTABLES_ALONE
            );
            return show([
                ("kernel", kernel()),
                ("back end", Ok(back_end)),
                ("self-test", self_test::in_this_namespace()),
            ]);
        }
        let doors = sandbox::doors(engine::has_bpf_lsm()).into_iter();
        let findings = [("kernel", kernel()), ("cgroup v2", cgroups()), ("engine", which_engine())]
            .into_iter()
            .chain(doors.map(|door| (door.name, door.state.map_err(anyhow::Error::msg))))
            .chain(std::iter::once_with(|| ("self-test", self_test::in_a_sandbox())));
        show(findings)
    }
}

fn show<'a>(findings: impl IntoIterator<Item = (&'a str, Result<String>)>) -> Result<ExitCode> {
    let mut status = ExitCode::SUCCESS;
    for (name, finding) in findings {
        let (mark, text) = finding.map(|text| ("ok", text)).unwrap_or_else(|error| {
            status = ExitCode::FAILURE;
            ("FAIL", format!("{error:#}"))
        });
        super::print_lines([format!("{mark:4}  {name:21}  {text}")])?;
    }
    Ok(status)
}

fn kernel() -> Result<String> {
    let release = nix::sys::utsname::uname()?.release().to_string_lossy().into_owned();
    let version: Vec<u32> = release.split(['.', '-']).map_while(|part| part.parse().ok()).collect();
    ensure!(version[..] >= OLDEST_KERNEL[..], "Linux {release} is too old. Use 6.1 or later");
    Ok(format!("Linux {release}"))
}

fn cgroups() -> Result<String> {
    Ok(format!("at {}", engine::cgroups()?.root.display()))
}

fn which_engine() -> Result<String> {
    Ok(match Client::of_daemon()? {
        Some(_) => format!("the daemon, on {}", daemon_socket().display()),
        None if rustix::process::geteuid().is_root() => {
            "no daemon; each `run` starts its own".into()
        }
        None => "no daemon; each `run` starts its own, through sudo".into(),
    })
}
