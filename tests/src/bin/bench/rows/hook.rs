//! One hook call in a sandbox, from its start to its exit, with its decision logged.

use serde_json::json;

use crate::compare::{Comparison, Target};
use crate::rig::{self, numbers};

const POLICY: &str = r#"
presets = ["claude-code", "github", "npm"]
network.deny = [{ to = "shop.example.com", hint = "The local copy is at shop.test." }]
filesystem.deny_read = ["~/.aws", "**/.env*"]
commands.allow = ["npm test *", "git status", "tail *"]
commands.deny = ["rm *", "git push *"]
"#;

pub fn row() {
    let lab = rig::lab();
    lab.write("empty.js", "");
    lab.write("other.json", r#"{"hook_event_name": "Notification"}"#);
    let sandbox = lab.sandbox(lab.policy(POLICY));
    // The engine spaces a sandbox's messages out, and no agent calls its hook in a tight loop.
    let time = |command: &str| {
        let timed = format!(
            "start=${{EPOCHREALTIME/.}}; {command} >/dev/null; echo $((${{EPOCHREALTIME/.}} - start))"
        );
        numbers(&sandbox, format!("bash -c 'sleep 0.005; {timed}'"))[0] / 1e3
    };
    for (title, event, tool, input) in [
        (
            "a shell command",
            "PreToolUse",
            "Bash",
            json!({"command": "git status && npm test -- -u 2>&1 | tail -n 20"}),
        ),
        ("a URL", "PreToolUse", "WebFetch", json!({"url": "https://shop.example.com/cart"})),
        ("a file", "PreToolUse", "Read", json!({"file_path": "src/main.rs"})),
        ("after a tool", "PostToolUse", "Bash", json!({})),
    ] {
        let call = json!({"hook_event_name": event, "tool_name": tool, "tool_input": input});
        lab.write("call.json", call.to_string());
        let title = format!("One hook call: {title}");
        Comparison::new(&title, "ms", "egresswall", || {
            time("egresswall hook claude-code <call.json")
        })
        .beside("an empty Node script", Target::AtMost(1.0 / 15.0), || time("node empty.js"))
        .beside("a call with no work", Target::None, || {
            time("egresswall hook claude-code <other.json")
        })
        .beside("/bin/true", Target::None, || time("/bin/true"))
        .run(41);
    }
}
