//! Finds what a policy's path patterns match, listing only the directories that could hold a match.

#[cfg(any(test, feature = "fuzz"))]
pub(crate) mod fuzz;

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use globset::{Glob, GlobMatcher};
use parking_lot::Mutex;
use rustix::fs::FileType;

use super::walk::{Entry, Harvest, walk};

const MOST_ALTERNATIVES: usize = 1024;

/// A link into these leads to nothing that a pattern is about, and may lead to every file there is.
const NEVER_FOLLOWED: [&str; 3] = ["/proc", "/sys", "/dev"];

enum Part {
    /// `**`
    AnyDepth,
    Name(String),
    /// One `*` with text around it. That is most patterns, and needs no regular expression.
    Around(String, String),
    Other(GlobMatcher),
}

struct Pattern {
    /// Its place in the list that was given.
    index: usize,
    /// The leading parts that hold no glob.
    base: PathBuf,
    rest: Vec<Part>,
}

pub struct Match {
    pub path: PathBuf,
    /// The place of the pattern in the list.
    pub index: usize,
    /// It was written out in full, so it need not exist.
    pub is_literal: bool,
    /// A directory that could not be listed, and may hold a match.
    pub is_closed: bool,
    /// It would still match after a move to anywhere beneath this directory.
    pub anywhere_in: Option<PathBuf>,
}

/// Which pattern, and how many of its parts are behind.
type Position = (usize, usize);
type Positions = Arc<[Position]>;

/// The patterns are absolute.
pub fn expand<'a>(texts: impl IntoIterator<Item = &'a String>) -> Result<Vec<Match>> {
    let mut patterns = Vec::new();
    for (index, text) in texts.into_iter().enumerate() {
        let parse = || {
            alternatives(text)?
                .iter()
                .map(|text| Pattern::parse(index, text))
                .collect::<Result<Vec<_>>>()
        };
        patterns.extend(parse().with_context(|| format!("cannot use the pattern {text:?}"))?);
    }
    let mut matches = Vec::new();
    let mut roots = BTreeMap::<_, Vec<Position>>::new();
    for (number, pattern) in patterns.iter().enumerate() {
        match pattern.rest.is_empty() {
            true => {
                matches.push(Match { is_literal: true, ..pattern.matched(pattern.base.clone()) })
            }
            false => roots.entry(pattern.base.clone()).or_default().push((number, 0)),
        }
    }
    let search = Search { patterns: &patterns, followed: Mutex::default() };
    let roots: Vec<_> =
        roots.into_iter().map(|(base, positions)| (base, search.settle(positions))).collect();
    for (base, positions) in &roots {
        let real = base.canonicalize().unwrap_or_else(|_| base.clone());
        search.followed.lock().insert((real, positions.clone()));
    }
    let harvest = walk(roots, |entry, positions, harvest| search.visit(entry, positions, harvest));
    matches.extend(harvest.found);
    for (path, positions) in harvest.closed {
        let closed = |&(number, _): &Position| Match {
            is_closed: true,
            ..patterns[number].matched(path.clone())
        };
        matches.extend(positions.iter().map(closed));
    }
    Ok(matches)
}

struct Search<'a> {
    patterns: &'a [Pattern],
    /// The real paths of the roots, and of the directories that were entered through a symlink.
    followed: Mutex<BTreeSet<(PathBuf, Positions)>>,
}

impl Search<'_> {
    fn visit(
        &self,
        entry: &Entry<'_>,
        positions: &Positions,
        harvest: &mut Harvest<Positions, Match>,
    ) {
        let may_enter = matches!(entry.kind, FileType::Directory | FileType::Symlink);
        let mut inside = Vec::new();
        for &(number, at) in positions.iter() {
            let pattern = &self.patterns[number];
            match &pattern.rest[at] {
                Part::AnyDepth if may_enter => inside.push((number, at)),
                part if !part.matches(entry.name) => {}
                _ if at + 1 == pattern.rest.len() => {
                    harvest.found.push(pattern.matched(entry.path()))
                }
                _ if may_enter => inside.push((number, at + 1)),
                _ => {}
            }
        }
        if !inside.is_empty() {
            let (path, inside) = (entry.path(), self.settle(inside));
            if entry.kind == FileType::Directory || self.should_follow(&path, &inside) {
                harvest.enter.push((path, inside));
            }
        }
    }

    /// Adds the positions that follow from `**` matching nothing.
    fn settle(&self, mut positions: Vec<Position>) -> Positions {
        for index in 0..positions.len() {
            let (number, at) = positions[index];
            if matches!(self.patterns[number].rest[at], Part::AnyDepth) {
                positions.push((number, at + 1));
            }
        }
        positions.sort_unstable();
        positions.dedup();
        positions.into()
    }

    fn should_follow(&self, link: &Path, positions: &Positions) -> bool {
        let Some(real) = link.is_dir().then(|| link.canonicalize().ok()).flatten() else {
            return false;
        };
        let is_unbounded =
            |&(number, at): &Position| matches!(self.patterns[number].rest[at], Part::AnyDepth);
        if !positions.iter().any(is_unbounded) {
            return true;
        }
        let leads_up = link
            .parent()
            .and_then(|parent| parent.canonicalize().ok())
            .is_some_and(|parent| parent.starts_with(&real));
        if leads_up || NEVER_FOLLOWED.iter().any(|place| real.starts_with(place)) {
            return false;
        }
        let mut followed = self.followed.lock();
        let repeats = positions.iter().all(|&(number, at)| at <= 1 && is_unbounded(&(number, 0)));
        let is_searched = repeats
            && real
                .ancestors()
                .any(|above| followed.contains(&(above.to_owned(), positions.clone())));
        !is_searched && followed.insert((real, positions.clone()))
    }
}

impl Pattern {
    fn parse(index: usize, text: &str) -> Result<Self> {
        let (mut base, mut rest) = (PathBuf::from("/"), Vec::new());
        for part in text.split('/').filter(|part| !matches!(*part, "" | ".")) {
            match (Part::parse(part)?, rest.last()) {
                (Part::Name(name), None) => base.push(name),
                (Part::AnyDepth, Some(Part::AnyDepth)) => {}
                (part, _) => rest.push(part),
            }
        }
        // What holds for a directory holds for all that is in it.
        rest.pop_if(|part| matches!(part, Part::AnyDepth));
        Ok(Self { index, base, rest })
    }

    fn matched(&self, path: PathBuf) -> Match {
        let anywhere_in = matches!(self.rest[..], [Part::AnyDepth, _]).then(|| self.base.clone());
        Match { path, index: self.index, is_literal: false, is_closed: false, anywhere_in }
    }
}

impl Part {
    fn parse(text: &str) -> Result<Self> {
        if text == "**" {
            return Ok(Self::AnyDepth);
        }
        let around = text
            .split_once('*')
            .and_then(|(before, after)| Some(Self::Around(literal(before)?, literal(after)?)));
        match literal(text).map(Self::Name).or(around) {
            Some(part) => Ok(part),
            None => Ok(Self::Other(Glob::new(text)?.compile_matcher())),
        }
    }

    fn matches(&self, name: &OsStr) -> bool {
        match self {
            Self::AnyDepth => false,
            Self::Name(own) => name == own.as_str(),
            Self::Around(before, after) => name
                .as_bytes()
                .strip_prefix(before.as_bytes())
                .is_some_and(|rest| rest.ends_with(after.as_bytes())),
            Self::Other(glob) => glob.is_match(name),
        }
    }
}

/// The one name that `text` matches, if there is only one.
fn literal(text: &str) -> Option<String> {
    let mut characters = text.chars();
    let mut name = String::new();
    while let Some(character) = characters.next() {
        name.push(match character {
            '*' | '?' => return None,
            '\\' => characters.next()?,
            '[' => match (characters.next()?, characters.next()?) {
                (only, ']') if !matches!(only, '!' | '^') => only,
                _ => return None,
            },
            other => other,
        });
    }
    Some(name)
}

/// Writes out each choice of `{a,b}`, since a choice may span directories.
fn alternatives(text: &str) -> Result<Vec<String>> {
    let (mut done, mut waiting) = (Vec::new(), vec![text.to_owned()]);
    while let Some(text) = waiting.pop() {
        ensure!(
            done.len() + waiting.len() < MOST_ALTERNATIVES,
            "it has over {MOST_ALTERNATIVES} alternatives; split it up"
        );
        match innermost_braces(&text) {
            Some(marks) => {
                let (before, after) = (&text[..marks[0]], &text[marks[marks.len() - 1] + 1..]);
                waiting.extend(
                    marks
                        .windows(2)
                        .map(|pair| format!("{before}{}{after}", &text[pair[0] + 1..pair[1]])),
                );
            }
            None => done.push(text),
        }
    }
    Ok(done)
}

/// Where the first `{…}` to close has its braces and commas.
fn innermost_braces(text: &str) -> Option<Vec<usize>> {
    let mut marks = Vec::new();
    let mut bytes = text.bytes().enumerate().peekable();
    while let Some((at, byte)) = bytes.next() {
        match byte {
            b'\\' => drop(bytes.next()),
            b'[' => {
                // The first member of a class may be `]` itself.
                bytes.next_if(|(_, byte)| matches!(byte, b'!' | b'^'));
                bytes.next();
                bytes.find(|&(_, byte)| byte == b']');
            }
            b'{' => marks = vec![at],
            b',' if !marks.is_empty() => marks.push(at),
            b'}' if !marks.is_empty() => return Some([marks, vec![at]].concat()),
            _ => {}
        }
    }
    None
}

#[cfg(test)]
mod tests {
    use std::fs;

    use globset::GlobBuilder;
    use proptest::prelude::*;
    use proptest::test_runner::{Config, RngSeed};

    use super::*;

    fn seeded() -> Config {
        Config {
            cases: 300,
            rng_seed: RngSeed::Fixed(1),
            failure_persistence: None,
            ..Config::default()
        }
    }

    /// Three levels of directories, with the same names in each.
    fn tree(root: &Path, levels: usize) -> Vec<PathBuf> {
        let mut all = Vec::new();
        for path in ["a", "ab", ".b", "{,*"].map(|name| root.join(name)) {
            fs::create_dir(&path).unwrap();
            all.extend(if levels > 1 { tree(&path, levels - 1) } else { Vec::new() });
            all.push(path);
        }
        all
    }

    #[test]
    fn a_search_finds_what_globset_matches() {
        let root = tempfile::tempdir().unwrap();
        let all = tree(root.path(), 3);
        let parts = [
            "a",
            "ab",
            "**",
            "*",
            "a*",
            "*b",
            "a*b",
            "?",
            "[.a]b",
            "[!a]*",
            "{a,.b/a}",
            "{a{b,c},?b}",
            "[{],[*]",
            r"\{*",
        ];
        let patterns = prop::collection::vec(prop::sample::select(parts.to_vec()), 1..4);
        proptest!(seeded(), |(patterns in prop::collection::vec(patterns, 1..3))| {
            prop_assume!(patterns.iter().all(|parts| parts.last() != Some(&"**")));
            let texts: Vec<_> = patterns.iter().map(|parts| format!("{}/{}", root.path().display(), parts.join("/"))).collect();
            let found = expand(&texts).unwrap();
            for (index, text) in texts.iter().enumerate() {
                let glob = GlobBuilder::new(text).literal_separator(true).build().unwrap().compile_matcher();
                let expected: BTreeSet<_> = all.iter().filter(|path| glob.is_match(path)).collect();
                let own = found.iter().filter(|found| found.index == index && found.path.exists());
                prop_assert_eq!(own.map(|found| &found.path).collect::<BTreeSet<_>>(), expected, "{}", text);
            }
        });
    }

    #[test]
    fn any_text_parses_or_is_an_error() {
        proptest!(seeded(), |(text in r"[a/*?{},!é\[\]\\-]{0,16}")| {
            for choice in alternatives(&text).unwrap() {
                let parsed = Pattern::parse(0, &choice);
                prop_assert!(parsed.is_err() || parsed.is_ok_and(|pattern| pattern.base.is_absolute()));
            }
        });
        assert!(alternatives(&"{a,b}".repeat(40)).is_err());
    }
}
