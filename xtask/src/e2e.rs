//! `cargo xtask e2e`: the slow scenarios, which CI leaves out.

use std::path::PathBuf;

use anyhow::{Context, Result};
use clap::builder::PossibleValuesParser;

use crate::shell::{Run, as_root, cargo, executable, find, target};
use crate::{package, setup, vm};

/// Each scenario's name, and what runs it.
const SCENARIOS: &[(&str, Scenario)] = &[
    ("agent", agent),
    ("systemd", |e2e| in_debian(e2e, "")),
    ("docker", docker),
    ("kubernetes-load", |e2e| crate::kubernetes::load(e2e.debug)),
    ("kubernetes", |e2e| crate::kubernetes::scenario(e2e.debug, &e2e.tests)),
];

const CLAUDE_CODE: &str = "@anthropic-ai/claude-code@2.1.361";
const DEVCONTAINER: &str = "@devcontainers/cli@0.93.0";

type Scenario = fn(&E2e) -> Result<()>;

#[derive(clap::Args)]
pub struct E2e {
    /// The package to install in a guest [default: a new one]
    #[arg(long, value_name = "FILE")]
    package: Option<PathBuf>,

    /// For kubernetes, test a debug build
    #[arg(long)]
    debug: bool,

    #[arg(value_parser = PossibleValuesParser::new(SCENARIOS.iter().map(|(name, _)| name)))]
    scenario: String,

    /// Run only the tests whose names start with one of these
    tests: Vec<String>,
}

impl E2e {
    pub fn run(&self) -> Result<()> {
        let found = SCENARIOS.iter().find(|(name, _)| *name == self.scenario);
        found.expect("clap has checked the name").1(self)
    }

    /// Filters for a test program in which the scenario is a module.
    fn filters(&self) -> Vec<String> {
        let filter = |test: &str| format!("{}::{test}", self.scenario);
        match &self.tests[..] {
            [] => vec![filter("")],
            tests => tests.iter().map(|test| filter(test)).collect(),
        }
    }
}

/// Runs `tests/tests/agent`, which starts the real Claude Code in a lab.
fn agent(e2e: &E2e) -> Result<()> {
    setup::lab(&[])?;
    setup::npm(CLAUDE_CODE, &target()?.join("tmp/agent"))?;
    cargo("build --bin egresswall --bin probe").run()?;
    as_root(executable("test --no-run --test agent", "agent")?).args(&e2e.tests).run()
}

/// The guest gets the `devcontainer` command, and this machine's Node to run it.
fn docker(e2e: &E2e) -> Result<()> {
    setup::node()?;
    let prefix = target()?.join("tmp/devcontainer");
    setup::npm(DEVCONTAINER, &prefix)?;
    let cli = prefix.canonicalize()?.join("node_modules/.bin/devcontainer");
    let node = find("node").context("node is missing")?.canonicalize()?;
    let programs = vm::quoted(&[cli, node].map(|path| format!("/host{}", path.display())))?;
    in_debian(e2e, &format!("ln -s {programs} /usr/local/bin\n"))
}

/// Runs the scenario's module of `tests/tests/e2e` in Debian 12, with the package at hand.
fn in_debian(e2e: &E2e, preparation: &str) -> Result<()> {
    let package = match &e2e.package {
        Some(package) => package.canonicalize()?,
        None => package::build(None)?,
    };
    let tests = executable("test --no-run --test e2e", "e2e")?;
    let probe = executable("build --bin probe", "probe")?;
    let mut job = format!("set -e\n{preparation}");
    for (from, to) in [(package, "egresswall.deb"), (tests, "e2e"), (probe, "bin/probe")] {
        let from = format!("/host{}", from.canonicalize()?.display());
        job += &format!("install -D {} /srv/{to}\n", shlex::try_quote(&from)?);
    }
    let filters = vm::quoted(&e2e.filters())?;
    vm::exec_in_debian(&format!("{job}/srv/e2e --test-threads 1 --nocapture {filters}\n"))
}
