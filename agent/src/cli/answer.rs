//! What the policy commands print.

use std::io::{self, Write};
use std::process::ExitCode;

use crate::policy::{Error, Policy};
use crate::report::counted;

/// The status of a command that could give no answer.
pub const FAILED: u8 = 2;
const MOST_WARNINGS: usize = 50;

/// Prints a command's text and gives its status, or reports its error.
pub fn give(answer: Result<(String, ExitCode), Error>) -> ExitCode {
    let failure = match answer {
        Ok((text, status)) => match io::stdout().write_all(text.as_bytes()) {
            Err(error) if error.kind() != io::ErrorKind::BrokenPipe => {
                format!("cannot write the answer: {error}")
            }
            _ => return status,
        },
        Err(error) => error.to_string(),
    };
    let _ = writeln!(io::stderr(), "egresswall: {failure}");
    ExitCode::from(FAILED)
}

/// Prints a policy's warnings, and returns its size in words.
pub fn review(policy: &Policy) -> String {
    let mut stderr = io::stderr().lock();
    for warning in policy.warnings.iter().take(MOST_WARNINGS) {
        let _ = writeln!(stderr, "warning: {warning}");
    }
    if let Some(more @ 1..) = policy.warnings.len().checked_sub(MOST_WARNINGS) {
        let _ = writeln!(stderr, "warning: and {more} more");
    }
    let rules = counted(policy.network.rule_count(), "network rule");
    format!("{rules}, {}", counted(policy.warnings.len(), "warning"))
}
