//! `[commands]`, as the hook applies it.

use crate::hook::{decision, desk, expect};

#[test]
fn a_denied_command_is_found_wherever_it_stands() {
    expect(
        &desk(),
        "Bash",
        "command",
        "denies this command",
        &[
            "rm -rf x",
            "bash -c -o pipefail 'rm x'",
            "time ! rm x",
            "! if rm x; then ls; fi",
            "ls && rm x",
            "ls; git rm x",
            "ls | xargs -0 -n 1 rm",
            "ls\nrm x",
            "echo $(rm x)",
            "echo \"`rm x`\"",
            "cat <(rm x)",
            "(cd a; rm x)",
            "if true; then rm x; fi",
            "f() { rm x; }",
            "for f in *; do rm \"$f\"; done",
            "A=1 rm x",
            "A=$(rm x) ls",
            "/bin/rm x",
            "\\rm x",
            "'r'\"m\" x",
            "r\\\nm x",
            "git \\\n  rm x",
            "sudo -u root env A=1 timeout 5 rm x",
            "bash -lc 'ls; rm x'",
            "eval 'rm x'",
            "find . -name x -exec rm {} \\;",
            "git >/dev/null rm x",
            "time rm x",
            "! rm x",
            "cat <<EOF\n$(rm x)\nEOF",
            "cat <<EOF && rm x\nhi\nEOF",
            "trap 'rm x' EXIT",
            "rm --version",
            "echo ${x:-$(rm x)}",
            "$HOME/bin/rm x",
            "flock /tmp/l rm x",
            "export A=$(rm x)",
        ],
    );
}

#[test]
fn a_command_that_might_be_a_denied_one_is_blocked() {
    expect(
        &desk(),
        "Bash",
        "command",
        "deny: ",
        &[
            "$X x",
            "bash -euo pipefail <<'EOF'\nrm x\nEOF",
            "ls | sh /dev/stdin",
            "ls \"${x:-'$(rm x)'}\"",
            "cat <<E; rm x\nE;\n",
            "cat <<E\n$\\\n(rm x)\nE",
            "r$X x",
            "git $X x",
            "/bin/r? x",
            "{rm,x}",
            "git {rm,x}",
            "$'\\x72m' x",
            "echo 'rm x' | sh",
            "cat <<EOF\n`rm x`\nEOF",
            "cat <<EOF\n  $(rm x)\nEOF",
            "echo `echo \\`rm x\\``",
            "ls\n\\rm x",
            "ls\r#;rm x",
            "ls \\ #;rm x",
            "echo ${x:-`rm x`}",
            "echo 'unclosed",
            "sh -c \"$X\"",
            "ls\0",
            "r` `m x",
            "echo `ls` `rm x`",
            "A='a'\\ ls rm x",
            "'ls'\\ /../rm x",
            &"(".repeat(50_000),
            &"sudo ".repeat(5000),
            &"a ".repeat(100_000),
        ],
    );
}

#[test]
fn a_command_is_allowed_only_if_all_that_it_does_is() {
    let desk = desk();
    expect(
        &desk,
        "Bash",
        "command",
        "allow: ",
        &[
            "npm install",
            "npm  'install'",
            "ls my\\ file",
            "cd sub && git status 2>&1 | cat",
            "node --version",
            "ls",
            "ls -l a.rs | cat 2>&1 >/dev/null && git status",
            "git commit -m 'rm x; $(y)' # rm",
        ],
    );
    expect(
        &desk,
        "Bash",
        "command",
        "nothing",
        &[
            "npm install x",
            "lsof",
            "ls && make",
            "ls > ~/.bashrc",
            "LD_PRELOAD=x ls",
            "ls $(make)",
            "ls $X",
            "cat .env",
            "cat .en?",
            "cd ~ && cat .aws/credentials",
            "cd; cat .aws/credentials",
            "git commit -F.env",
            "git show HEAD:.env",
            "bash -euo pipefail build.sh",
            "cat < x",
            "ls ] [",
            "echo rm x",
            "rmdir x",
            "sudo docker rm x",
            "command -v rm",
            "timeout 5 make $T",
            "",
            "git commit -m \"$(cat <<'EOF'\nDon't `rm` it (yet)\nEOF\n)\"",
            "cat > a.py <<EOF\nprint(\"$HOME\")\nEOF\npython3 a.py",
            "for f in $(ls); do [ -f \"$f\" ] && echo \"${f%.rs}: $((1 + 2))\"; done",
            "find . -name '*.rs' -exec grep -l x {} + | xargs -I{} wc -l {}",
            "[[ $a =~ ^x ]] || { echo no >&2; exit 1; }",
            "grep -E \"^a$\" x; echo \"$\"",
            "bash ./build.sh",
        ],
    );
    let escaping = serde_json::json!({"command": "ls", "dangerouslyDisableSandbox": true});
    assert_eq!(decision(&desk, "Bash", escaping), "nothing");
}
