//! The launcher: what a command can read, write and reach, and that ordinary work goes on.

mod doors;
mod files;
mod nested;
mod process;
mod protected;
mod secrets;
mod state;
mod terminal;
mod without_bpf;
mod work;

use lab::{Caller, Cmd, Lab, Output, Probe};

const POLICY: &str = "/srv/policy.toml";

/// What the kernel says when a mount or Landlock is in the way.
const REFUSALS: [&str; 5] = [
    "Read-only file system",
    "Permission denied",
    "Device or resource busy",
    "cross-device link",
    "not permitted",
];

fn for_both_callers(test: impl Fn(&Lab)) {
    for caller in Caller::BOTH {
        eprintln!("as {}", caller.name());
        test(&Lab::with_caller(caller));
    }
}

/// `egresswall run` with this policy, still without its command.
fn run_with(lab: &Lab, policy: &str) -> Cmd {
    lab.write(POLICY, policy);
    lab.egresswall(format!("run --policy {POLICY}"))
}

/// A sandbox that runs one script after another.
struct Inside(Probe);

impl Inside {
    #[track_caller]
    fn start(run: Cmd) -> Self {
        Self(Probe::start(run.words("-- probe")))
    }

    /// With these lines in `[filesystem]`.
    #[track_caller]
    fn with(lab: &Lab, filesystem: &str) -> Self {
        Self::start(run_with(lab, &format!("[filesystem]\n{filesystem}")))
    }

    #[track_caller]
    fn can(&self, script: &str) -> String {
        let (code, output) = self.0.sh(format!("set -e; {script}"));
        assert_eq!(code, 0, "`{script}` failed: {output}");
        output
    }

    /// Each script has to fail because it was refused, and not through a mistake in it.
    #[track_caller]
    fn cannot<const N: usize>(&self, scripts: [&str; N]) {
        for script in scripts {
            let (code, output) = self.0.sh(script);
            let is_refused = REFUSALS.iter().any(|refusal| output.contains(refusal));
            assert!(code != 0 && is_refused, "`{script}` was not refused: exit {code}, {output}");
        }
    }

    #[track_caller]
    fn finish(self) -> Output {
        self.0.finish().succeeded()
    }
}

/// Runs a script outside any sandbox, and gives its output.
#[track_caller]
fn outside(lab: &Lab, script: &str) -> String {
    lab.sh(format!("set -e; {script}")).succeeds().stdout
}

/// Makes the project a repository with one commit.
fn git_init(lab: &Lab) {
    lab.write(
        lab.home().join(".gitconfig"),
        "[user]\nname = Dev\nemail = dev@example.com\n[init]\ndefaultBranch = main\n",
    );
    outside(lab, "git init -q; git commit -q --allow-empty -m first");
}
