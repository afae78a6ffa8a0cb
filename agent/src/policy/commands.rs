//! What a policy says about shell commands.

use super::document::{self, Table, Value};
use super::error::{Located, Problem};
use super::network::RuleRef;
use super::text::{printable, quoted};
use super::warnings::Warning;

const MOST_RULES: usize = 10_000;
/// Each may cost the engine a link.
const MOST_UNSANDBOXED: usize = 100;
const LONGEST_TEXT: usize = 1000;
/// Stands between words. No argument can hold it, so a quoted space never passes for one.
const GAP: &str = "\0";
/// git's own options that take the next word.
const GIT_VALUES: &str =
    "-C -c --attr-source --config-env --git-dir --namespace --shallow-file --work-tree";

#[derive(Clone, Debug, Default)]
pub struct Commands {
    pub allow: Vec<CommandRule>,
    pub deny: Vec<CommandRule>,
    /// Each starts with a program's bare name.
    pub unsandboxed: Vec<CommandRule>,
}

/// A glob over a command's words, in which `*` stands for any text.
#[derive(Clone, Debug)]
pub struct CommandRule {
    pub cited: RuleRef,
    glob: String,
    /// How much of the glob stands before its first `*`, without a gap there.
    head: usize,
}

impl CommandRule {
    pub fn parse(text: &str, origin: String) -> Result<Self, Problem> {
        // A no-break space from a web page would make the rule match nothing.
        let text = &text.trim().replace(char::is_whitespace, " ");
        let invalid = |what, help: &str| Problem::new(format!("{} {what}", quoted(text)), help);
        if text.len() > LONGEST_TEXT || text.contains(GAP) {
            return Err(invalid("is no command", "Use up to 1000 bytes, with no zero byte."));
        }
        let words = shlex::split(text).filter(|words| !words.is_empty());
        let words = words.ok_or_else(|| {
            invalid("is no command", "Write one such as \"npm test *\", and close each quote.")
        })?;
        // Each of these would match nothing, and a deny would quietly not hold.
        if words.iter().any(|word| matches!(&**word, "|" | "||" | "&&" | "&" | ">" | ">>" | "<"))
            || (text.contains("; ") && !text.contains(['"', '\'', '\\']))
        {
            let help = "A rule matches one command of a pipeline or list. Write one for each.";
            return Err(invalid("holds a shell operator", help));
        }
        if text.starts_with("Bash(") || text.ends_with(":*") && words.len() == 1 {
            let help = "Write the command alone, with \" *\" for any arguments, as in \"rm *\".";
            return Err(invalid("is in Claude Code's form", help));
        }
        let cited = RuleRef { text: printable(text), origin, hint: None, quiet: false };
        let glob = words.join(GAP);
        let head = glob.split('*').next().unwrap_or_default().trim_end_matches(GAP).len();
        Ok(Self { cited, glob, head })
    }

    pub fn program(&self) -> &str {
        self.glob.split(GAP).next().unwrap_or_default()
    }

    /// The first rule that covers a command. `ls *` covers `ls` and `ls -l`, but not `lsof`.
    pub fn matching<'a>(rules: &'a [Self], words: &[String]) -> Option<&'a Self> {
        let line = words.join(GAP);
        let covers = |glob: &str| glob_matches(glob, &line);
        (rules.iter().filter(|rule| line.starts_with(rule.head())))
            .find(|rule| covers(&rule.glob) || rule.glob.strip_suffix("\0*").is_some_and(covers))
    }

    /// The first rule whose text before its first `*` goes on from where `words` break off.
    pub fn continuing<'a>(rules: &'a [Self], words: &[String]) -> Option<&'a Self> {
        let line = words.join(GAP);
        rules.iter().find(|rule| rule.head != 0 && rule.head().starts_with(&line))
    }

    fn head(&self) -> &str {
        &self.glob[..self.head]
    }

    /// How the rule differs from what its author will have meant.
    fn misreading(&self) -> Option<String> {
        let text = &self.cited.text;
        if let Some(operator) = unquoted(text).find(|c| "|&;<>".contains(*c)) {
            return Some(format!(
                "matches \"{operator}\" only inside an argument, and never as a shell operator. \
                 Write a rule for each command, or quote it."
            ));
        }
        Some(format!(
            "matches only a word with that \":\" in it. For any arguments, write {}.",
            quoted(&format!("{} *", text.strip_suffix(":*")?.trim_end()))
        ))
    }
}

/// The characters that a shell would not take as they stand.
fn unquoted(text: &str) -> impl Iterator<Item = char> {
    let (mut quote, mut is_escaped) = (None, false);
    text.chars().filter(move |&c| {
        match (quote, c) {
            _ if is_escaped => is_escaped = false,
            (None | Some('"'), '\\') => is_escaped = true,
            (None, '"' | '\'') => quote = Some(c),
            (None, _) => return true,
            (Some(open), _) => quote = quote.filter(|_| c != open),
        }
        false
    })
}

pub(super) fn glob_matches(glob: &str, text: &str) -> bool {
    let Some((first, rest)) = glob.split_once('*') else {
        return glob == text;
    };
    let (middle, last) = rest.rsplit_once('*').unwrap_or(("", rest));
    let between = text.strip_circumfix(first, last);
    let after = |text, piece| Some(str::split_once(text, piece)?.1);
    between.and_then(|text| middle.split('*').try_fold(text, after)).is_some()
}

impl Commands {
    /// The rule that lets a command leave the sandbox. A deny rule keeps it in.
    pub fn leaves(&self, words: &[String]) -> Option<&CommandRule> {
        let denies = |words: &[String]| CommandRule::matching(&self.deny, words).is_some();
        let is_denied =
            denies(words) || Self::without_git_options(words).is_some_and(|w| denies(&w));
        let is_words = !words.iter().any(|word| word.contains(GAP));
        CommandRule::matching(&self.unsandboxed, words).filter(|_| is_words && !is_denied)
    }

    /// The same git command without the options before its verb, if it has both.
    pub fn without_git_options(words: &[String]) -> Option<Vec<String>> {
        words.first().filter(|program| *program == "git")?;
        let mut verb = 1;
        while words.get(verb)?.starts_with('-') {
            verb += 1 + usize::from(GIT_VALUES.split(' ').any(|option| option == words[verb]));
        }
        (verb > 1).then(|| [&words[..1], &words[verb..]].concat())
    }

    pub(super) fn warnings(&self) -> impl Iterator<Item = Warning> {
        let outside = self.unsandboxed.iter().map(|rule| {
            let risk = "runs outside the sandbox, unfiltered. Whatever its arguments or the \
                        project's files can make it do, the sandbox can do.";
            (rule, risk.to_owned())
        });
        // A script's name often has a colon, and an allow rule that misses only costs a prompt.
        let allow = self.allow.iter().filter(|rule| !rule.glob.contains("\0run\0"));
        let rules = allow.chain(&self.deny).chain(&self.unsandboxed);
        let misread = rules.filter_map(|rule| Some((rule, rule.misreading()?)));
        outside.chain(misread).map(|(rule, what)| Warning {
            origin: rule.cited.origin.clone(),
            message: format!("{} {what}", quoted(&rule.cited.text)),
            at_run: false,
        })
    }

    /// `origin` gives the file and line of a value.
    pub(super) fn add(
        &mut self,
        table: Table,
        origin: impl Fn(Value) -> String,
    ) -> Result<(), Located> {
        let Self { allow, deny, unsandboxed } = self;
        for (key, rules) in [("allow", allow), ("deny", deny), ("unsandboxed", unsandboxed)] {
            for value in table.list(key)? {
                let most = if key == "unsandboxed" { MOST_UNSANDBOXED } else { MOST_RULES };
                if rules.len() == most {
                    let message = format!("commands.{key} holds at most {most} rules");
                    return Err(value.blame(Problem::new(message, "Use \"*\" to join some.")));
                }
                let (command, hint) = match key {
                    "deny" if value.is_table() => with_hint(value)?,
                    _ => (value, None),
                };
                let rule = CommandRule::parse(command.string()?, origin(command));
                let mut rule = rule.map_err(|problem| command.blame(problem))?;
                let is_plain = |c: char| c.is_ascii_alphanumeric() || "._+-".contains(c);
                let program = rule.program();
                let is_name =
                    program.chars().all(is_plain) && program.contains(char::is_alphabetic);
                if key == "unsandboxed" && (!is_name || program == "egresswall") {
                    return Err(command.blame(Problem::new(
                        format!("{} cannot be run outside the sandbox", quoted(program)),
                        "Start the rule with the bare name of a program in PATH, as in \"docker *\".",
                    )));
                }
                rule.cited.hint = hint;
                rules.push(rule);
            }
        }
        Ok(())
    }
}

fn with_hint(value: Value) -> Result<(Value, Option<String>), Located> {
    let table = value.table(document::COMMAND_RULE)?;
    let command = table.get("command").ok_or_else(|| {
        let help = "Add it, as in { command = \"rm *\", hint = \"Use trash.\" }.";
        value.blame(Problem::new("this rule has no \"command\"", help))
    })?;
    Ok((command, table.get("hint").map(super::values::hint).transpose()?.flatten()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_star_stands_for_any_text_and_a_space_for_the_end_of_a_word() {
        for (glob, command, expected) in [
            ("ls *", "ls -la", true),
            ("ls *", "ls", true),
            ("ls *", "lsof", false),
            ("ls*", "lsof", true),
            ("ls *", "'ls /../x'", false),
            ("npm\u{a0} install", "npm install", true),
            ("npm install", "npm install x", false),
            ("* --version", "node --version", true),
            ("git * main", "git push origin main", true),
            ("git * main", "git main", false),
            ("a*a", "a", false),
            ("git * --force *", "git push --force", true),
            ("echo 'a b'", "echo \"a b\"", true),
            ("echo 'a b'", "echo a b", false),
            ("npm run test:*", "npm run test:unit", true),
        ] {
            let rule = CommandRule::parse(glob, String::new()).unwrap();
            assert_eq!(
                CommandRule::matching(&[rule], &shlex::split(command).unwrap()).is_some(),
                expected,
                "{glob}: {command}"
            );
        }
    }

    #[test]
    fn a_rule_that_could_match_nothing_is_refused() {
        for glob in ["", "# x", "echo 'a", "curl * | sh", "a; b", "Bash(rm *)", "rm:*"] {
            assert!(CommandRule::parse(glob, String::new()).is_err(), "{glob}");
        }
    }
}
