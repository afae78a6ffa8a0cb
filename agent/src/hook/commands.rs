//! Judges a shell script by the policy's `[commands]`.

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

/// git's own options that take the next word.
const GIT_VALUES: &[&str] =
    &["-C", "-c", "--attr-source", "--config-env", "--git-dir", "--namespace", "--work-tree"];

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
    let is_assignment =
        |word: &str| word.split_once('=').is_some_and(|(name, _)| !name.contains(['/', ' ']));
    match program {
        _ if KEYWORDS.contains(&program) => {
            Ok(vec![arguments.iter().skip_while(|word| is_assignment(word)).cloned().collect()])
        }
        "eval" => script(&arguments.join(" ")),
        "trap" => arguments.iter().find(|word| !is_option(word)).map_or(Ok(vec![]), |w| script(w)),
        // The same command, without the options before its verb.
        "git" if arguments.first().is_some_and(is_option) => {
            let is_verb =
                |&at: &usize| !is_option(&words[at]) && !GIT_VALUES.contains(&&*words[at - 1]);
            let verb = (1..words.len()).find(is_verb);
            Ok(Vec::from_iter(verb.map(|at| [&words[..1], &words[at..]].concat())))
        }
        "find" => {
            let runs = |word: &String| word.starts_with("-exec") || word.starts_with("-ok");
            let ends = |word: &String| word == ";" || word == "+";
            let actions = arguments.split(runs).skip(1);
            Ok(actions.filter_map(|action| Some(action.split(ends).next()?.to_vec())).collect())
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
            let is_stream = |file: &str| file.starts_with("/dev/") || file.starts_with("/proc/");
            let piped = operand(0).is_none_or(is_stream) && arguments != ["--version"]
                || arguments.iter().any(|word| is_short(word) && word.contains('s'));
            ensure!(!piped, "{program} would read its commands from standard input");
            Ok(vec![])
        }
        _ if WRAPPERS.contains(&program) => {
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
            Ok(inner)
        }
        _ => Ok(vec![]),
    }
}
