//! `hook install` and `hook uninstall`.

use std::fs;

use serde_json::Value;

use crate::{Answer, Desk};

#[test]
fn install_loses_nothing_and_can_be_repeated_and_undone() {
    let desk = Desk::new();
    let theirs = "\u{feff}{\r\n\t// mine\r\n\t\"z\": 1.10,\r\n\t\"hooks\": {\r\n\t\t\"PreToolUse\": [\r\n\t\t\t{ \"matcher\": \"Bash\", \"hooks\": [{ \"command\": \"lint\" }] }\r\n\t\t]\r\n\t},\r\n\t\"version\": 1\r\n}\r\n";
    for (agent, file, event) in [
        ("claude-code", ".claude/settings.json", "PostToolUseFailure"),
        ("codex", ".codex/hooks.json", "PostToolUse"),
        ("gemini", ".gemini/settings.json", "BeforeTool"),
        ("cursor", ".cursor/hooks.json", "beforeReadFile"),
    ] {
        let read = |place: &str| fs::read_to_string(desk.path(place).join(file)).unwrap();
        desk.run(&format!("hook install {agent} --user")).is(0, "Installed");
        let fresh: Value = serde_json::from_str(&read("home")).unwrap();
        assert!(fresh["hooks"][event][0].to_string().contains(&format!("egresswall hook {agent}")));

        desk.write(&format!("project/{file}"), theirs);
        desk.run(&format!("hook install {agent}")).is(0, "Installed");
        let installed = read("project");
        assert!(installed.contains(" || exit 2") && installed.contains("\"lint\""), "{installed}");
        desk.run(&format!("hook install {agent}")).is(0, "already");
        assert_eq!(read("project"), installed);
        desk.run(&format!("hook uninstall {agent}")).is(0, "Removed");
        assert_eq!(read("project"), theirs);
        desk.run(&format!("hook uninstall {agent}")).is(0, "is not in");
    }
    let cursor = fs::read_to_string(desk.path("home/.cursor/hooks.json")).unwrap();
    assert_eq!(cursor.matches("\"failClosed\": true").count(), 2, "{cursor}");
    let mut moved = desk.command("hook install gemini --user");
    Answer::of(moved.env("GEMINI_CLI_HOME", desk.path("moved")))
        .is(0, "moved/.gemini/settings.json");
    for broken in ["{\"a\": ", "[]", "{\"hooks\": 1}", "{\"hooks\": {\"PreToolUse\": {}}}"] {
        desk.write("project/.claude/settings.json", broken);
        desk.run("hook install claude-code").is(2, "left as it was");
        assert_eq!(fs::read_to_string(desk.path("project/.claude/settings.json")).unwrap(), broken);
    }
}
