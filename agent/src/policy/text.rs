//! Showing text that someone else wrote.

use std::path::Path;

/// Escapes whatever a terminal would act on or hide: controls, direction marks and their kin.
pub fn printable(text: &str) -> String {
    if text.bytes().all(|byte| matches!(byte, b' '..=b'~')) {
        return text.to_owned();
    }
    let mut out = String::with_capacity(text.len());
    for c in text.chars() {
        match c {
            '\\' | '\'' | '"' => out.push(c),
            _ => out.extend(c.escape_debug()),
        }
    }
    out
}

/// A path, fit for a terminal.
pub fn printable_path(path: &Path) -> String {
    printable(&path.to_string_lossy())
}

/// Quotes a value in a message, cut short so that the message stays readable.
pub(super) fn quoted(text: &str) -> String {
    match text.char_indices().nth(100) {
        Some((end, _)) => format!("\"{}…\"", printable(&text[..end])),
        None => format!("\"{}\"", printable(text)),
    }
}

/// Advice for a word that is none of `valid`: the nearest of them, or else the list.
pub(super) fn nearest(word: &str, valid: &[&str]) -> String {
    let word: String = word.to_lowercase().chars().take(64).collect();
    // Jaro-Winkler misses a swap in a word of three letters.
    let likeness = |candidate: &str| match strsim::osa_distance(&word, candidate) {
        1 if word.len() > 2 => strsim::jaro_winkler(&word, candidate).max(0.8),
        _ => strsim::jaro_winkler(&word, candidate),
    };
    let best = valid
        .iter()
        .map(|candidate| (likeness(candidate), candidate))
        .max_by(|a, b| a.0.total_cmp(&b.0));
    match best {
        Some((score, candidate)) if score > 0.75 => format!("Did you mean \"{candidate}\"?"),
        _ => format!("Use one of: {}.", valid.join(", ")),
    }
}

#[cfg(test)]
mod tests {
    use super::printable;

    #[test]
    fn controls_and_invisible_characters_are_spelled_out() {
        assert_eq!(
            printable("a\x1b[2J\n\u{202e}\u{e0041}\u{9b}"),
            r"a\u{1b}[2J\n\u{202e}\u{e0041}\u{9b}"
        );
        assert_eq!(printable("bücher's \"x\""), "bücher's \"x\"");
    }

    #[test]
    fn escaping_twice_changes_nothing() {
        let once = printable("\x07\\");
        assert_eq!(printable(&once), once);
    }
}
