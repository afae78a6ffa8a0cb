//! Fuzz targets for tool calls and shell scripts. No input is ever run.

use std::sync::LazyLock;

use serde_json::Value;
use url::Url;

use super::call::Call;
use super::files::Hidden;
use super::{Agent, commands, judge, shell, urls};
use crate::fuzz::{Target, seeds};
use crate::policy::Policy;
use crate::policy::fuzz::assert_harmless;

pub const TARGETS: &[Target] = &[
    Target { name: "call", check: call, seeds: || seeds(CALLS) },
    Target { name: "shell", check: script, seeds: || seeds(SCRIPTS) },
    Target { name: "url", check: url, seeds: || seeds(URLS) },
];

const CALLS: [&str; 5] = [
    r#"{"hook_event_name":"PreToolUse","tool_name":"Bash","tool_input":{"command":["ok","\u001b"]}}"#,
    r#"{"tool_name":"Grep","cwd":"/a","tool_input":{"path":"~/../%2Eenv","glob":"*.{a,b} !c"}}"#,
    r#"{"tool_name":"web_fetch","tool_input":{"prompt":"See (https://no.example/a)."}}"#,
    r#"{"tool_name":"mcp__a__fetch","tool_input":{"method":"post","a":[{"url":"ok.example/a"}]}}"#,
    r#"{"hook_event_name":"beforeReadFile","workspace_roots":["/a"],"file_path":"@.env"}"#,
];
const SCRIPTS: [&str; 6] = [
    "ok -a --b=c 2>&1 | ok && ./ok 1 || ok",
    "ok 'a b' \"c\\\"d\"e\\ f >/dev/null g # h",
    "sudo -u a env B=1 bash -lc 'eval zap' ; find . -exec zap {} \\;",
    "for a in $(ok) `ok`; do [[ $a =~ b ]] && ok ${a:-'b'} $((1+2)); done",
    "ok <<-E <(ok)\n\t$a\n\tE\ncase a in b) (ok);; esac",
    "cd ~ && ok \\\n a",
];
const URLS: [&str; 4] = [
    "https://a:b@OK.example.:443/a/../b?c#d",
    "view-source:http://no%2Eexample\\@ok.example",
    "//ok.example/a",
    "wss://[::1]:80",
];

static POLICY: LazyLock<Policy> = LazyLock::new(|| {
    let text = "network = { allow = ['ok.example'], deny = ['no.example'] }\n\
                commands = { allow = ['ok *', 'cd *'], deny = ['zap *'] }\n\
                filesystem.deny_read = ['/**/.env*']";
    Policy::from_text(text).unwrap()
});

/// Every agent can read the answer, and no text of the call's acts on a terminal.
fn call(bytes: &[u8]) {
    let Ok(call) = Call::read(bytes) else { return };
    let judged = judge::judge(&call, &POLICY, true);
    let event = judged.unwrap_or_else(|error| Some(judge::not_understood(&error)));
    let is_refused = event.as_ref().is_some_and(|event| event.is_denial());
    let generic = Agent::Generic.decision(&call, event.as_ref());
    assert_eq!(generic.status != 0, is_refused);
    assert_harmless(&generic.stderr);
    let cursor: Value = Agent::Cursor.decision(&call, event.as_ref()).stdout.parse().unwrap();
    assert_eq!(cursor["permission"] == "deny", is_refused);
}

fn script(bytes: &[u8]) {
    let Ok(text) = str::from_utf8(bytes) else { return };
    let parsed = shell::by_grammar(text).ok();
    if let (Some(bare), Some(parsed)) = (shell::of_bare_words(text), &parsed) {
        assert_eq!(bare.commands, parsed.commands);
    }
    // shlex knows quotes and comments, and no operator.
    if let Some(shell::Script { commands, plain: true }) = &parsed
        && !text.contains([';', '&', '|', '(', '<', '>', '\n'])
        && let Some(words) = shlex::split(text)
    {
        assert_eq!(commands.concat(), words);
        // A redirection takes no word away.
        for redirection in [" 2>&1", " <<E\nE", "<<E\nE"] {
            if !text.contains(['#', '\\'])
                && !text.ends_with(|last: char| last.is_ascii_digit())
                && let Ok(redirected) = shell::by_grammar(&format!("{text}{redirection}"))
            {
                let found = redirected.commands.concat();
                assert!(found == words || found.concat().contains(shell::UNKNOWN), "{found:?}");
            }
        }
    }
    let hidden = Hidden::new(&[], "/".as_ref());
    let judged = commands::judge(&format!("zap x\n{text}"), &POLICY.commands, &hidden);
    assert!(judged.is_err() || judged.unwrap().is_some_and(|event| event.is_denial()));
    commands::judge(text, &POLICY.commands, &hidden).ok();
}

/// What is allowed leads to the allowed host, for a browser and for an HTTP library.
fn url(bytes: &[u8]) {
    let Ok(text) = str::from_utf8(bytes) else { return };
    let judged = urls::judge(text, "GET", &POLICY, &Hidden::new(&[], "/".as_ref()));
    if !judged.is_ok_and(|event| event.is_some_and(|event| !event.is_denial())) {
        return;
    }
    let by_browser = Url::parse(text).ok().and_then(|url| Some(url.host_str()?.to_owned()));
    let by_library = text.parse::<hyper::Uri>().ok().filter(|uri| uri.scheme().is_some());
    for host in
        by_browser.as_deref().into_iter().chain(by_library.as_ref().and_then(|uri| uri.host()))
    {
        assert_eq!(host.to_ascii_lowercase().trim_end_matches('.'), "ok.example");
    }
}
