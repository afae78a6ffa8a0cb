//! Reads a run's events, or a project's files, and writes what a person would want of them: a
//! summary or a policy.

mod claude;
mod digest;
mod draft;
#[cfg(any(test, feature = "fuzz"))]
pub(crate) mod fuzz;
mod html;
mod input;
mod learn;
mod locks;
mod need;
mod text;

pub use claude::import_claude_settings;
pub use digest::{Digest, subject};
pub use draft::Draft;
pub use input::read_events;
pub use learn::Learner;
pub use locks::add_lock_files;
pub use need::Need;

/// "1 rule", "2 rules".
pub fn counted(count: impl TryInto<u64>, noun: &str) -> String {
    let count = count.try_into().unwrap_or(u64::MAX);
    format!("{} {noun}{}", grouped(count), if count == 1 { "" } else { "s" })
}

/// 1234567 as "1,234,567".
fn grouped(count: u64) -> String {
    match count {
        ..1000 => count.to_string(),
        _ => format!("{},{:03}", grouped(count / 1000), count % 1000),
    }
}
