//! Finds the commands in a Bash script. Where the grammar and Bash might disagree, it fails.

use std::iter::once;
use std::mem::replace;
use std::ops::ControlFlow;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use tree_sitter::{Node, ParseOptions, ParseState, Parser};

/// Stands in a word for text that is known only when the script runs.
pub const UNKNOWN: char = '\u{e000}';

/// Linux passes no longer argument to a shell.
const LONGEST_SCRIPT: usize = 128 << 10;
/// On some scripts the grammar takes the square of their length, in time and in memory.
const LONGEST_PARSE: Duration = Duration::from_secs(1);
/// It does so on a long pipeline too, in one step that cannot be cut short.
const MOST_PIPES: usize = 4000;

/// Syntax that does nothing but run commands with fixed arguments.
const PLAIN: &[&str] = &[
    "command",
    "command_name",
    "comment",
    "concatenation",
    "file_descriptor",
    "file_redirect",
    "list",
    "number",
    "pipeline",
    "program",
    "raw_string",
    "redirected_statement",
    "string",
    "string_content",
    "subshell",
    "word",
];

/// Words that mean something to Bash or to the grammar when they open a command.
const RESERVED: &[&str] = &[
    "case", "coproc", "declare", "do", "done", "elif", "else", "esac", "export", "fi", "for",
    "function", "if", "in", "local", "readonly", "select", "then", "time", "typeset", "unset",
    "unsetenv", "until", "while",
];

#[derive(Debug, PartialEq, Eq)]
pub struct Script {
    /// The words of each command, with their quotes taken off.
    pub commands: Vec<Vec<String>>,
    /// It has no expansion, assignment, loop or redirection to a file.
    pub plain: bool,
}

struct Reader<'a> {
    text: &'a str,
    /// Each with the offset of its end.
    commands: Vec<(Vec<String>, usize)>,
    plain: bool,
    /// Where the grammar has lost a word that starts with a dash.
    lost: Vec<usize>,
}

pub fn parse(text: &str) -> Result<Script> {
    ensure!(text.len() <= LONGEST_SCRIPT, "its command is over {} KiB", LONGEST_SCRIPT >> 10);
    // Paging the grammar in costs more than all the rest of a call.
    of_bare_words(text).map_or_else(|| by_grammar(text), Ok)
}

/// Reads a script that is nothing but unquoted words, joined by `&&`, `||` and `|`.
pub fn of_bare_words(text: &str) -> Option<Script> {
    let is_bare = |word: &&str| {
        let signs: &[u8] = if word.starts_with("--") { b"_-./:,+=" } else { b"_-./:,+" };
        word.bytes().all(|byte| byte.is_ascii_alphanumeric() || signs.contains(&byte))
    };
    let words: Vec<_> = text.split(' ').filter(|word| !word.is_empty()).collect();
    let commands = words.split(|word| matches!(*word, "&&" | "||" | "|")).map(|words| {
        let words = words.trim_suffix(&["2>&1"]);
        let program = words.first()?;
        let is_program = !program.starts_with('-') && !RESERVED.contains(program);
        (is_program && words.iter().all(is_bare))
            .then(|| words.iter().map(|word| (*word).to_owned()).collect())
    });
    Some(Script { commands: commands.collect::<Option<_>>()?, plain: true })
}

pub fn by_grammar(text: &str) -> Result<Script> {
    let mut reader = read(text)?;
    let mut escaped = String::new();
    if !reader.lost.is_empty() {
        // A backslash changes nothing for Bash, and makes the grammar see the word.
        reader.lost.sort_unstable();
        let mut from = 0;
        for at in reader.lost {
            escaped.extend([&text[replace(&mut from, at)..at], "\\"]);
        }
        escaped += &text[from..];
        reader = read(&escaped)?;
        ensure!(reader.lost.is_empty(), "an option in its command needs quotes");
    }
    let commands: Vec<_> = reader.commands.into_iter().map(|(words, _)| words).collect();
    let plain = reader.plain && !commands.iter().flatten().any(|word| word.contains(UNKNOWN));
    Ok(Script { commands, plain })
}

fn read(text: &str) -> Result<Reader<'_>> {
    // The grammar takes the last three for spaces, and Bash does not.
    let has_control = text.contains(['\0', '\r', '\x0b', '\x0c']);
    ensure!(!has_control, "its command holds a carriage return or another control character");
    ensure!(!text.contains("$\\\n"), "its command breaks a line after a $");
    ensure!(text.matches('|').count() <= MOST_PIPES, "its command has over {MOST_PIPES} of \"|\"");
    let mut parser = Parser::new();
    parser.set_language(&tree_sitter_bash::LANGUAGE.into()).map_err(anyhow::Error::msg)?;
    let start = Instant::now();
    let mut in_time = |_: &ParseState| match start.elapsed() < LONGEST_PARSE {
        true => ControlFlow::Continue(()),
        false => ControlFlow::Break(()),
    };
    let options = ParseOptions::new().progress_callback(&mut in_time);
    let mut from = |at: usize, _| text.as_bytes().get(at..).unwrap_or_default();
    let tree = parser.parse_with_options(&mut from, None, Some(options));
    let tree = tree.filter(|tree| !tree.root_node().has_error());
    let tree = tree.context("its command cannot be parsed as Bash. Write it more simply")?;

    let is_odd = |c: char| (c.is_control() || c.is_whitespace()) && !" \t\n".contains(c);
    let plain = !text.contains(is_odd);
    let mut reader = Reader { text, commands: Vec::new(), plain, lost: Vec::new() };
    let mut open = vec![tree.root_node()];
    while let Some(node) = open.pop() {
        let mut children = children(node);
        reader.visit(node, &mut children)?;
        open.extend(children.into_iter().filter(Node::is_named).rev());
    }
    Ok(reader)
}

fn children(node: Node) -> Vec<Node> {
    node.children(&mut node.walk()).collect()
}

fn field<'a>(node: Node<'a>, name: &str) -> Vec<Node<'a>> {
    node.children_by_field_name(name, &mut node.walk()).collect()
}

impl Reader<'_> {
    fn source(&self, node: Node) -> &str {
        self.text.get(node.byte_range()).unwrap_or_default()
    }

    /// Fails where the grammar parts or joins a node's children, and Bash might not.
    fn check_joints(&self, node: Node, children: &[Node]) -> Result<()> {
        // It takes the end of one substitution and the start of the next for an empty one.
        let has_pair = children.iter().any(|child| child.kind() == "``");
        ensure!(!has_pair, "its command has two backticks in a row. Use $(…)");
        let runs_on = |pair: &[Node]| {
            [pair[0].kind(), pair[1].kind()] == ["variable_assignment", "command_name"]
                && pair[0].end_byte() == pair[1].start_byte()
        };
        ensure!(!children.windows(2).any(runs_on), "an assignment in its command needs quotes");
        let kind = node.kind();
        if children.is_empty() || matches!(kind, "string" | "heredoc_body") {
            return Ok(());
        }
        for gap in self.between(node, children.iter()).filter(|gap| gap.contains('\\')) {
            // It skips an escaped space or line end as it does a plain space.
            let rest = gap.replace("\\\n", "");
            let is_apart = match kind {
                "list" | "pipeline" => true,
                "redirected_statement" if rest.contains('\n') => false,
                _ => !rest.is_empty(),
            };
            ensure!(
                is_apart && !rest.contains('\\'),
                "a backslash in its command may or may not join two words. Use quotes or a space"
            );
        }
        Ok(())
    }

    /// Before a redirection, the grammar skips the dash of `a - 2>b`, and takes the option of
    /// `a -9>b` or `a -f<<B` for a part of it.
    fn note_lost_words(&mut self, node: Node, children: &[Node]) {
        if children.is_empty() || matches!(node.kind(), "string" | "heredoc_body" | "expansion") {
            return;
        }
        let signs =
            children.iter().filter(|it| matches!(it.kind(), "file_descriptor" | "<<" | "<<-"));
        let pieces =
            self.between(node, children.iter()).chain(signs.map(|sign| self.source(*sign)));
        let words = pieces.filter_map(|piece| {
            let word = piece.trim_start_matches([' ', '\t', '\n', '\\']);
            word.starts_with('-').then(|| Some(self.text.substr_range(word)?.start))?
        });
        let words = Vec::from_iter(words);
        self.lost.extend(words);
    }

    /// The pieces of `parent` that none of the nodes covers.
    fn between<'n>(
        &self,
        parent: Node,
        nodes: impl Iterator<Item = &'n Node<'n>>,
    ) -> impl Iterator<Item = &str> {
        let is_whole = parent.kind() == "program";
        let around = if is_whole { 0..self.text.len() } else { parent.byte_range() };
        let covered = nodes.map(Node::byte_range).chain(once(around.end..around.end));
        covered.scan(around.start, |from, next| {
            Some(self.text.get(replace(from, next.end)..next.start).unwrap_or_default())
        })
    }

    /// Takes from `children` those that are not to be visited.
    fn visit(&mut self, node: Node, children: &mut Vec<Node>) -> Result<()> {
        let kind = node.kind();
        self.plain &= PLAIN.contains(&kind);
        self.check_joints(node, children)?;
        self.note_lost_words(node, children);
        match kind {
            "command" | "declaration_command" | "unset_command" => {
                let is_word = |child: &&Node| {
                    let kind = child.kind();
                    !kind.ends_with("redirect") && kind != "variable_assignment"
                };
                let words: Vec<_> = children.iter().filter(is_word).copied().collect();
                self.commands.push((self.words(&words)?, node.end_byte()));
            }
            "file_redirect" => {
                let words = self.words(&field(node, "destination"))?;
                let target = words.first().map_or("", String::as_str);
                let copies = children.iter().any(|child| matches!(child.kind(), ">&" | "<&"));
                self.plain &= target == "/dev/null" || (copies && target.parse::<u8>().is_ok());
                self.continue_command(node, words.get(1..).unwrap_or_default());
            }
            "heredoc_redirect" => {
                self.continue_command(node, &self.words(&field(node, "argument"))?);
                let start = children.iter().find(|child| child.kind() == "heredoc_start");
                let start = start.map_or("", |start| self.source(*start));
                let is_word = !start.contains([';', '&', '|', '<', '>', '(', ')', '`', '$', '\n']);
                ensure!(
                    is_word,
                    "its here-document's delimiter is not a word. Put a space after it"
                );
                if start.contains(['\'', '"', '\\']) {
                    children.retain(|child| child.kind() != "heredoc_body");
                }
            }
            "comment" => {
                let before = self.text.get(..node.start_byte()).unwrap_or_default();
                let before = before.trim_end_matches("\\\n");
                let is_apart = before.is_empty()
                    || before.ends_with([' ', '\t', '\n', ';', '&', '|', '(', ')'])
                        && !before[..before.len() - 1].ends_with('\\');
                ensure!(is_apart, "a # in its command may or may not start a comment");
            }
            // To Bash, the next backtick ends it, even in a comment or in quotes.
            "command_substitution" if self.source(node).ends_with('`') => {
                let source = self.source(node);
                let is_simple = !source.contains('\\') && source.matches('`').count() == 2;
                ensure!(
                    is_simple,
                    "its command has a backslash or backtick between backticks. Use $(…)"
                );
            }
            // The grammar lets a space follow the `$`, and so reads `$ $(a)` as `$$` and text.
            "simple_expansion" if self.source(node).contains(char::is_whitespace) => {
                let rest = self.text.get(node.end_byte()..).unwrap_or_default();
                let is_text = !self.source(node).contains('\n') && !rest.starts_with(['(', '{']);
                ensure!(is_text, "a lone $ in its command may or may not be text. Write \\$");
            }
            // In these, whether a single quote is one depends on what stands around them.
            "expansion" | "arithmetic_expansion" | "subscript" => {
                let source = self.source(node);
                if source.contains('\'') {
                    no_substitution(source.get(2..).unwrap_or_default(), "$<>\"")?;
                }
            }
            "heredoc_body" | "heredoc_end" | "word" | "string_content" | "regex"
            | "extglob_pattern" => {
                let parsed = children.iter().filter(|child| child.kind() != "heredoc_content");
                let is_quoted = kind.starts_with("heredoc") || kind == "string_content";
                let openers = if is_quoted { "$" } else { "$<>" };
                let mut unread = self.between(node, parsed);
                unread.try_for_each(|text| no_substitution(text, openers))?;
            }
            _ => {}
        }
        Ok(())
    }

    /// The grammar gives a redirection the arguments that follow it.
    fn continue_command(&mut self, redirect: Node, words: &[String]) {
        if words.is_empty() {
            return;
        }
        let before = self.commands.iter_mut().filter(|(_, end)| *end <= redirect.start_byte());
        match before.max_by_key(|(_, end)| *end) {
            Some((command, _)) => command.extend_from_slice(words),
            None => self.commands.push((words.to_vec(), redirect.end_byte())),
        }
    }

    fn words(&self, nodes: &[Node]) -> Result<Vec<String>> {
        let mut words: Vec<String> = Vec::new();
        let mut end = None;
        for &node in nodes {
            let gap = end.and_then(|end| self.text.get(end..node.start_byte()));
            let gap = gap.map(|gap| gap.replace("\\\n", ""));
            let is_new_line = gap.as_ref().is_some_and(|gap| gap.contains('\n'))
                || self.source(node).starts_with('\n');
            ensure!(!is_new_line, "a line of its command may or may not continue the one before");
            let word = self.word(node);
            match words.last_mut() {
                Some(last) if gap.is_some_and(|gap| gap.is_empty()) => *last += &word,
                _ => words.push(word),
            }
            end = Some(node.end_byte());
        }
        Ok(words)
    }

    fn word(&self, node: Node) -> String {
        let source = self.source(node);
        let inside = || source.get(1..source.len().saturating_sub(1)).unwrap_or_default();
        match node.kind() {
            _ if source == "{}" => source.to_owned(),
            "command_name" | "concatenation" => {
                children(node).into_iter().map(|part| self.word(part)).collect()
            }
            // The grammar takes `] [` for one word.
            "word" if source.contains('{') || has_bare_space(source) => UNKNOWN.into(),
            "word" => unescape(source, |_| true),
            "process_substitution" => format!("/dev/fd/{UNKNOWN}"),
            "raw_string" => inside().to_owned(),
            "string" => {
                let (mut word, mut from) = (String::new(), node.start_byte() + 1);
                let literal = |from, to| {
                    let text = self.text.get(from..to).unwrap_or_default();
                    unescape(text, |c| "$`\"\\".contains(c))
                };
                for part in children(node) {
                    if part.is_named() && part.kind() != "string_content" {
                        word += &literal(from, part.start_byte());
                        word.push(UNKNOWN);
                        from = part.end_byte();
                    }
                }
                word + &literal(from, node.end_byte() - 1)
            }
            "number" | "variable_name" if node.child_count() == 0 => source.to_owned(),
            // A sign stands for itself, unless the grammar has swept a backslash into it.
            kind if !node.is_named() && source == kind && kind != "$" => source.to_owned(),
            _ => UNKNOWN.into(),
        }
    }
}

/// Takes off each backslash that stands before a line's end or a `special` character.
fn unescape(text: &str, special: impl Fn(char) -> bool) -> String {
    let (mut plain, mut characters) = (String::new(), text.chars());
    while let Some(character) = characters.next() {
        match (character == '\\').then(|| characters.next()).flatten() {
            Some('\n') => {}
            Some(next) if special(next) => plain.push(next),
            next => plain.extend([character].into_iter().chain(next)),
        }
    }
    plain
}

fn has_bare_space(word: &str) -> bool {
    word.match_indices([' ', '\t', '\n']).any(|(at, _)| !word[..at].ends_with('\\'))
}

/// `openers` are the characters that start one when a `(` follows.
fn no_substitution(text: &str, openers: &str) -> Result<()> {
    let mut characters = text.chars();
    while let Some(character) = characters.next() {
        if character == '\\' {
            characters.next();
        } else if character == '`'
            || (openers.contains(character) && characters.as_str().starts_with('('))
        {
            bail!(
                "its command has a substitution in a here-document or pattern. Quote the text, as in <<'EOF'"
            );
        }
    }
    Ok(())
}
