//! Which files a search reads: by a tool's globs, or by a command's words.

use std::path::Path;

use anyhow::Result;

use super::files::set;

/// Programs that read all beneath the directories that they are given.
const COPIERS: &[&str] = &["cp", "diff", "rsync", "scp", "tar", "zip"];
/// These do too, and with no path they read the working directory.
const SEARCHERS: &[&str] = &["ack", "ag", "rg", "rgrep"];

/// The globs that narrow a search.
#[derive(Default)]
pub struct Narrowing {
    pub wanted: Vec<String>,
    left_out: Vec<String>,
}

impl Narrowing {
    /// As ripgrep reads it: `!` leaves files out, and a later glob can bring them back.
    pub fn add(&mut self, glob: &str) {
        match glob.strip_prefix('!') {
            Some(glob) => self.left_out.push(glob.to_owned()),
            None => {
                self.left_out.clear();
                // It takes one with a `#` for a comment, which narrows nothing.
                let glob = if glob.starts_with('#') { "" } else { glob.trim_end() };
                self.wanted.push(if glob.is_empty() { "**" } else { glob }.to_owned());
            }
        }
    }

    pub fn count(&self) -> usize {
        self.wanted.len() + self.left_out.len()
    }

    /// Whether a file may be read, given its path from the search's root. `way` leads to that root
    /// from the working directory. In doubt, a wanted glob matches and a left-out one does not.
    pub fn filter<'a>(&self, way: &'a Path) -> Result<impl Fn(&Path) -> bool + use<'a>> {
        let wanted = self.wanted.iter().map(|glob| glob.trim_start_matches('/'));
        let wanted = wanted.map(|glob| glob.trim_start_matches("./"));
        // Gemini CLI ignores letter case.
        let only =
            set(wanted.flat_map(|glob| [format!("**/{glob}"), format!("**/{glob}/**")]), true)?;

        let left_out = self.left_out.iter().filter_map(|whole| {
            let glob = whole.trim_suffix('/');
            // ripgrep anchors a glob with a slash where it runs, which need not be the root.
            let pattern = match glob.contains('/') && !glob.starts_with("**/") {
                true if way != Path::new("") => return None,
                true => glob.trim_prefix('/').to_owned(),
                false => format!("**/{glob}"),
            };
            (!glob.is_empty()).then_some((pattern, glob == whole))
        });
        let files = left_out.clone().filter_map(|(pattern, any_kind)| any_kind.then_some(pattern));
        let (files, directories) = (set(files, false)?, set(left_out.map(|(it, _)| it), false)?);

        Ok(move |path: &Path| {
            let mut above = path.ancestors().skip(1).filter(|above| *above != Path::new(""));
            (only.is_empty() || only.is_match(path) || only.is_match(way.join(path)))
                && !files.is_match(path)
                && !above.any(|directory| directories.is_match(directory))
        })
    }
}

/// The words that a command may take for directories to read whole. Most commands read none.
pub fn trees(words: &[String], exists: impl Fn(&str) -> bool) -> Vec<&str> {
    let Some((program, arguments)) = words.split_first() else { return Vec::new() };
    let program = program.rsplit('/').next().unwrap_or_default();
    let is_option = |word: &str| word.starts_with('-');
    let recurses = |word: &String| match word.starts_with("--") {
        true => word.contains("recurs"),
        false => word == "recurse" || is_option(word) && word.contains(['r', 'R']),
    };
    let searches = SEARCHERS.contains(&program)
        || matches!(program, "grep" | "egrep" | "fgrep") && arguments.iter().any(recurses);
    if !searches && !COPIERS.contains(&program) {
        return Vec::new();
    }
    // A path follows the pattern. What follows an option, or its number, may be no path.
    let is_path = |pair: &[String]| {
        !is_option(&pair[0]) && pair[0].parse::<u32>().is_err() && exists(&pair[1])
    };
    let here = (searches && !arguments.windows(2).any(is_path)).then_some(".");
    arguments.iter().map(String::as_str).filter(|word| !is_option(word)).chain(here).collect()
}
