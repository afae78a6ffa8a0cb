//! Judges a shell script by the policy's `[commands]`.

use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};

use super::files::Hidden;
use super::shell::{self, UNKNOWN};
use crate::events::{Event, untrusted};
use crate::policy::{CommandRule, Commands, Mode, Reason, Refusal};

/// Words of one script's commands, with those that they start.
const MOST_WORDS: usize = 500_000;
/// Each command that starts another is read again, so this bounds the work.
const DEEPEST: usize = 16;
/// An agent goes on with the call if its hook times out.
const LONGEST_SEARCH: Duration = Duration::from_secs(3);
const SHELLS: &[&str] = &["sh", "bash", "dash", "zsh", "ksh", "ash", "fish", "su"];
/// Programs that run their arguments as a command.
const WRAPPERS: &[&str] = &[
    "builtin", "busybox", "chroot", "chrt", "command", "coproc", "doas", "env", "exec", "flock",
    "ionice", "nice", "nohup", "setsid", "stdbuf", "strace", "sudo", "taskset", "time", "timeout",
    "unshare", "watch", "xargs",
];

/// The long options of `chroot`, `sudo`, `unshare` and `xargs` that take the next word.
const LONG_VALUES: &str = "--arg-file --chdir --delimiter --group --groups --max-args --max-chars \
                           --max-procs --prompt --root --setgid --setuid --user --userspec --wd";

/// After `time` or `!`, the grammar takes these for programs.
const KEYWORDS: &[&str] = &["!", "{", "do", "elif", "else", "if", "then", "until", "while"];

pub fn judge(script: &str, rules: &Commands, hidden: &Hidden) -> Result<Option<Event>> {
    if rules.allow.is_empty() && rules.deny.is_empty() {
        return Ok(None);
    }
    let parsed = match shell::parse(script) {
        Ok(parsed) => parsed,
        Err(_) if rules.deny.is_empty() => return Ok(None),
        Err(error) => return Err(error),
    };
    let command = Some(untrusted(script.as_bytes()));
    if !rules.deny.is_empty()
        && let Some(event) = denial(parsed.commands.clone(), rules)?
    {
        return Ok(Some(Event { command, ..event }));
    }

    let allowing = |words: &Vec<String>| CommandRule::matching(&rules.allow, words);
    let allowed: Option<Vec<_>> = parsed.commands.iter().map(allowing).collect();
    let Some(rule) = allowed.as_ref().and_then(|rules| rules.first()).filter(|_| parsed.plain)
    else {
        return Ok(None);
    };
    if hidden.might_cover(&parsed.commands)? {
        return Ok(None);
    }
    let message = format!("The rule \"{}\" allows this command.", rule.cited.text);
    Ok(Some(Event { command, ..Event::allowed(Some(&rule.cited)).message(message) }))
}

fn denial(commands: Vec<Vec<String>>, rules: &Commands) -> Result<Option<Event>> {
    let mut open: Vec<_> = commands.into_iter().rev().map(|words| (words, 0)).collect();
    let (mut seen, mut doubt, start) = (0, None, Instant::now());
    while let Some((words, depth)) = open.pop() {
        seen += words.len();
        ensure!(seen <= MOST_WORDS, "its commands have over {MOST_WORDS} words");
        ensure!(depth <= DEEPEST, "its commands are nested over {DEEPEST} deep");
        ensure!(start.elapsed() < LONGEST_SEARCH, "it has too many commands. Split it up");
        let Some(program) = words.first() else { continue };
        let mut bare = words.clone();
        bare[0] = program.rsplit('/').next().unwrap_or_default().to_owned();
        let forms = &[&words, &bare][..if bare == words { 1 } else { 2 }];
        if let Some(rule) = forms.iter().find_map(|form| CommandRule::matching(&rules.deny, form)) {
            let message = format!("The rule \"{}\" denies this command.", rule.cited.text);
            let refusal = Refusal { reason: Reason::DeniedByRule, rule: Some(rule.cited.clone()) };
            return Ok(Some(Event::refused(Mode::Enforce, refusal).message(message)));
        }
        // A rule that does match says more than a doubt, so the search goes on.
        match certain(&bare, rules).and_then(|()| started_by(&bare)) {
            Ok(inner) => open.extend(inner.into_iter().map(|words| (words, depth + 1))),
            Err(error) => doubt = doubt.or(Some(error)),
        }
    }
    doubt.map_or(Ok(None), Err)
}

/// Fails if an expansion decides whether a deny rule's opening words are there.
fn certain(words: &[String], rules: &Commands) -> Result<()> {
    let mut known = Vec::new();
    for (index, word) in words.iter().enumerate() {
        let open = |c| c == UNKNOWN || (index == 0 && word != "[" && "*?[".contains(c));
        let Some(at) = word.find(open) else {
            known.push(word.clone());
            continue;
        };
        known.push(word[..at].to_owned());
        if let Some(rule) = CommandRule::continuing(&rules.deny, &known) {
            bail!(
                "an expansion could make it match the deny rule \"{}\". Spell the command out",
                rule.cited.text
            );
        }
        break;
    }
    Ok(())
}

/// The commands that this one may run.
fn started_by(words: &[String]) -> Result<Vec<Vec<String>>> {
    let (program, arguments) = (words[0].as_str(), &words[1..]);
    let script = |text: &str| Ok(shell::parse(text)?.commands);
    let is_option = |word: &String| word.starts_with(['-', '+']);
    let is_stream =
        |file: &str| ["/dev", "/proc"].iter().any(|top| Path::new(file).starts_with(top));
    let unseen = || format!("{program} would read its commands from standard input or a pipe");
    match program {
        _ if KEYWORDS.contains(&program) => {
            Ok(vec![arguments.iter().skip_while(|word| is_assignment(word)).cloned().collect()])
        }
        "eval" => script(&arguments.join(" ")),
        "trap" => arguments.iter().find(|word| !is_option(word)).map_or(Ok(vec![]), |w| script(w)),
        "git" => Ok(Vec::from_iter(Commands::without_git_options(words))),
        "source" | "." => {
            let file = arguments.iter().find(|word| !is_option(word));
            ensure!(!file.is_some_and(|file| is_stream(file)), unseen());
            Ok(vec![])
        }
        "find" => {
            let runs = |word: &String| word.starts_with("-exec") || word.starts_with("-ok");
            let ends = |word: &String| word == ";" || word == "+";
            let actions = arguments.split(runs).skip(1);
            Ok(actions
                .filter_map(|action| Some(filled(action.split(ends).next()?, "{}")))
                .collect())
        }
        "command" if arguments.first().is_some_and(|word| word.eq_ignore_ascii_case("-v")) => {
            Ok(vec![])
        }
        _ if SHELLS.contains(&program) => {
            let is_short = |word: &String| is_option(word) && !word.starts_with("--");
            let takes_value = |word: &String| {
                (is_short(word) && word.contains(['o', 'O']))
                    || word.ends_with("file") && is_option(word)
            };
            let operand = |from: usize| {
                let is_operand =
                    |&at: &usize| !is_option(&words[at]) && !takes_value(&words[at - 1]);
                (from + 1..words.len()).find(is_operand).map(|at| words[at].as_str())
            };
            if let Some(at) = words.iter().position(|word| is_short(word) && word.contains('c')) {
                return operand(at).map_or(Ok(vec![]), script);
            }
            // The operand of `su` is a user.
            let file = operand(0).filter(|_| program != "su");
            let piped = file.is_none_or(is_stream) && arguments != ["--version"]
                || arguments.iter().any(|word| is_short(word) && word.contains('s'));
            ensure!(!piped, unseen());
            Ok(vec![])
        }
        _ if WRAPPERS.contains(&program) => {
            ensure!(!opens_shell(program, arguments), unseen());
            // Which options take a value is not known, so the word after one is tried both ways.
            let mut operands = usize::from(matches!(program, "chroot" | "flock"));
            let (mut inner, mut after_option) = (Vec::new(), false);
            for (index, word) in arguments.iter().enumerate() {
                let is_setting =
                    word.starts_with(|c: char| c.is_ascii_digit()) || is_assignment(word);
                if !is_option(word) && !is_setting {
                    ensure!(inner.len() < DEEPEST, "{program} has too many options");
                    inner.push(arguments[index..].to_vec());
                    if word.contains(' ') && matches!(program, "env" | "flock" | "watch") {
                        inner.extend(script(word)?);
                    }
                    if !after_option {
                        let Some(left) = operands.checked_sub(1) else { break };
                        operands = left;
                    }
                }
                after_option = is_option(word) && word != "--";
            }
            inner.extend((program == "xargs").then(|| with_input(arguments)).flatten());
            Ok(inner)
        }
        _ => Ok(vec![]),
    }
}

fn is_assignment(word: &str) -> bool {
    word.split_once('=').is_some_and(|(name, _)| !name.contains(['/', ' ']))
}

/// A wrapper's options, and what follows them. `valued` are the letters that take a value.
fn split_options<'a>(arguments: &'a [String], valued: &str) -> (&'a [String], &'a [String]) {
    let mut at = 0;
    while let Some(word) = arguments.get(at).filter(|w| w.starts_with('-') || is_assignment(w)) {
        let takes_next = match word.starts_with("--") {
            true => LONG_VALUES.split(' ').any(|option| option == word),
            false => {
                word.starts_with('-') && word.find(|c| valued.contains(c)) == Some(word.len() - 1)
            }
        };
        at += 1 + usize::from(takes_next);
    }
    arguments.split_at(at.min(arguments.len()))
}

/// Whether a wrapper is given no command, and starts a shell in its place.
fn opens_shell(program: &str, arguments: &[String]) -> bool {
    let asks_for_one = |word: &String| match word.strip_prefix("--") {
        Some(long) => matches!(long, "shell" | "login"),
        None => word.starts_with('-') && word.contains(['s', 'i']),
    };
    let operands = |valued| split_options(arguments, valued).1.len();
    match program {
        "sudo" | "doas" => operands("CDRTUacghprtu") == 0 && arguments.iter().any(asks_for_one),
        "chroot" => operands("") == 1,
        "unshare" => operands("GRSw") == 0 && arguments != ["--help"] && arguments != ["--version"],
        _ => false,
    }
}

/// The command of `xargs`, with the words that it reads.
fn with_input(arguments: &[String]) -> Option<Vec<String>> {
    let (options, command) = split_options(arguments, "EILPadns");
    let mark = options.iter().enumerate().rev().find_map(|(at, option)| {
        if let Some(rest) = option.strip_prefix("--replace") {
            return Some(rest.strip_prefix('=').unwrap_or("{}"));
        }
        let letters = option.strip_prefix('-')?.trim_start_matches(['0', 'o', 'p', 'r', 't', 'x']);
        match letters.split_at_checked(1)? {
            ("I", "") => options.get(at + 1).map(String::as_str),
            ("i", "") => Some("{}"),
            ("I" | "i", mark) => Some(mark),
            _ => None,
        }
    });
    (!command.is_empty()).then(|| match mark {
        // Unquoted, the braces of `-I{}` are read as an expansion.
        Some(mark) if mark.contains(UNKNOWN) => filled(command, "{}"),
        Some(mark) => filled(command, mark),
        None => [command, &[UNKNOWN.into()]].concat(),
    })
}

/// The words, with unknown text for each `mark` in them.
fn filled(words: &[String], mark: &str) -> Vec<String> {
    words.iter().map(|word| word.replace(mark, &UNKNOWN.to_string())).collect()
}
