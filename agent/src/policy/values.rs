//! Reads the single values of a policy that are neither rules nor paths.

use super::address::Prefix;
use super::document::Value;
use super::error::{Located, Problem};
use super::locator::{Hosts, Locator};
use super::text::{printable, quoted};

const LONGEST_HINT: usize = 1000;

/// A hint is shown as one line, however it was wrapped.
pub(super) fn hint(value: Value) -> Result<Option<String>, Located> {
    let words: Vec<_> = value.string()?.split_whitespace().collect();
    let hint = words.join(" ");
    if hint.chars().count() > LONGEST_HINT {
        let message = format!("a hint holds at most {LONGEST_HINT} characters");
        return Err(value.blame(Problem::new(message, "Shorten it.")));
    }
    Ok((!hint.is_empty()).then(|| printable(&hint)))
}

pub(super) fn inbound(text: &str) -> Result<Prefix, Problem> {
    match Locator::parse(text)? {
        Locator { hosts: Hosts::Range(range), ports: None, path: None, .. } => Ok(range),
        _ => Err(Problem::new(
            format!("{} is not an address or a range", quoted(text)),
            "Inbound entries take no name or port. Write one such as 192.168.1.0/24.",
        )),
    }
}

/// Takes a socket as `DOCKER_HOST` spells it, too.
pub(super) fn socket(text: &str) -> Result<&str, Problem> {
    let text = text.trim();
    if text.starts_with('@') {
        return Err(Problem::new(
            format!("{} is an abstract socket, which cannot be opened alone", quoted(text)),
            "Have the service listen on a path, and name that.",
        ));
    }
    Ok(text.trim_prefix("unix://"))
}

pub(super) fn check_variable(name: &str, value: &str) -> Result<(), Problem> {
    let is_word = |byte: u8| byte.is_ascii_alphanumeric() || byte == b'_';
    let help = if name.is_empty() || !name.bytes().all(is_word) || value.contains('\0') {
        "A name is letters, digits and \"_\", and a value holds no zero byte."
    } else if name.starts_with("EGRESSWALL_") || matches!(name, "HOME" | "PATH") {
        "HOME and PATH stay the caller's, and egresswall sets its own variables. Remove it."
    } else {
        return Ok(());
    };
    Err(Problem::new(format!("cannot set {}", quoted(name)), help))
}
