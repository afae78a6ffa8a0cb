//! Where a repository keeps its data, and which parts of that make git run programs.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsStr;
use std::fs;
use std::io::Write;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use super::paths::{children, read_small};
use super::protected::Kind;
use crate::policy::directory_in;

/// Submodules within submodules, whose names may hold slashes.
const DEEPEST_MODULE: usize = 12;

/// Each key with its values. `None` is a key with no `=`.
pub type Config = BTreeMap<String, Vec<Option<String>>>;

/// At least whatever git takes for one. It asks only that `objects` and `refs` can be entered or run.
pub fn is_store(path: &Path) -> bool {
    let has = |name| path.join(name).exists();
    has_head(path) && (has("objects") && has("refs") || has("commondir"))
}

/// It may be a symlink to a branch that has no file.
fn has_head(path: &Path) -> bool {
    path.join("HEAD").symlink_metadata().is_ok()
}

/// The directory that a commit in the checkout `top` writes to.
pub fn store_of(top: &Path) -> Option<PathBuf> {
    let marker = top.join(".git");
    if marker.symlink_metadata().ok()?.is_dir() {
        return Some(marker).filter(|marker| is_store(marker));
    }
    // An earlier sandbox could have written the marker, so the repository has to point back.
    let own = pointer(&marker, "gitdir: ").filter(|own| !own.starts_with(top))?;
    if pointer(&own.join("gitdir"), "") == Some(marker) {
        let common = own.parent().filter(|parent| parent.ends_with("worktrees"))?.parent()?;
        return Some(common.to_owned()).filter(|common| is_store(common));
    }
    let config = parse(&read_small(&own.join("config"))?)?;
    let tree = own.join(config.get("core.worktree")?.last()?.as_ref()?).canonicalize().ok()?;
    (tree == top && is_store(&own)).then_some(own)
}

/// Where a file that holds one path leads.
fn pointer(file: &Path, prefix: &str) -> Option<PathBuf> {
    let text = read_small(file)?;
    // As git reads it: spaces count, and a zero byte ends it.
    let end = text.iter().rposition(|byte| !b"\r\n".contains(byte))?;
    let path = text[..=end].strip_prefix(prefix.as_bytes())?.split(|&byte| byte == 0).next()?;
    file.parent()?.join(OsStr::from_bytes(path)).canonicalize().ok()
}

/// Adds what must not change in the repository whose files are in `top`.
pub fn protected(top: &Path, found: &mut Vec<(PathBuf, Kind)>) {
    let marker = top.join(".git");
    let own = if marker.is_dir() {
        marker
    } else {
        found.push((marker.clone(), Kind::GitPointer));
        let Some(own) = pointer(&marker, "gitdir: ") else { return };
        own
    };
    let (settings, common) = (own.join("config.worktree"), own.join("commondir"));
    // One in `.git` itself is planted, and is set aside at the end.
    let store = pointer(&common, "").filter(|_| own != top.join(".git")).unwrap_or(own);
    protected_in_store(&store, found);
    referenced(top, store.join("config"), found);
    referenced(top, settings.clone(), found);
    found.extend([(settings, Kind::GitConfig), (common, Kind::GitPointer)]);
}

pub fn protected_in_store(store: &Path, found: &mut Vec<(PathBuf, Kind)>) {
    let mut stores = vec![(store.to_owned(), 0)];
    while let Some((store, depth)) = stores.pop() {
        let mut inner = store.clone();
        if depth == 0 || has_head(&store) {
            found.extend(
                ["config", "config.worktree"].map(|name| (store.join(name), Kind::GitConfig)),
            );
            found.extend([
                (store.join("hooks"), Kind::Settings),
                (store.join("commondir"), Kind::GitPointer),
            ]);
            for worktree in children(&store.join("worktrees")) {
                found.extend(
                    ["commondir", "gitdir"].map(|name| (worktree.join(name), Kind::GitPointer)),
                );
                found.push((worktree.join("config.worktree"), Kind::GitConfig));
            }
            inner.push("modules");
        }
        let modules = children(&inner).filter(|path| depth < DEEPEST_MODULE && !path.is_symlink());
        stores.extend(modules.map(|path| (path, depth + 1)));
    }
}

/// Adds the hooks and further settings that `file` names.
pub fn referenced(top: &Path, file: PathBuf, found: &mut Vec<(PathBuf, Kind)>) {
    let (mut waiting, mut done) = (vec![file], BTreeSet::new());
    while let Some(file) = waiting.pop() {
        let Some(text) = read_small(&file) else { continue };
        let (lower, directory) =
            (String::from_utf8_lossy(&text).to_lowercase(), file.with_file_name(""));
        if !(lower.contains("hookspath") || lower.contains("[include"))
            || !done.insert((directory.canonicalize().ok(), file.file_name().map(OsStr::to_owned)))
        {
            continue;
        }
        for (key, values) in parse(&text).unwrap_or_default() {
            for value in values.into_iter().flatten() {
                let in_home = value
                    .strip_prefix("~/")
                    .and_then(|rest| Some(directory_in("HOME")?.join(rest)));
                let value = in_home.unwrap_or_else(|| value.into());
                if key == "core.hookspath" && !value.ends_with(".husky/_") {
                    let hooks = Some(top.join(value)).filter(|hooks| hooks != top);
                    found.extend(hooks.zip(Some(Kind::Settings)));
                } else if key.starts_with("include") && key.ends_with(".path") {
                    found.push((directory.join(&value), Kind::Settings));
                    waiting.push(directory.join(value));
                }
            }
        }
    }
}

/// Whether the marker or pointer at `path` is one that `git worktree` or `git submodule` writes.
pub fn is_usual_pointer(path: &Path) -> bool {
    let in_worktrees =
        path.parent().and_then(Path::parent).filter(|parent| parent.ends_with("worktrees"));
    match path.file_name().and_then(OsStr::to_str) {
        Some("commondir") => in_worktrees
            .and_then(|parent| parent.parent()?.canonicalize().ok())
            .is_some_and(|store| pointer(path, "") == Some(store)),
        // The settings that a marker leads to are judged for themselves.
        _ => true,
    }
}

/// Whether git itself writes this key in a new repository, with no program named in it. A partial
/// clone does not count: there `git status` fetches, from wherever the settings say.
pub fn is_plain(key: &str, values: &[Option<String>]) -> bool {
    const CORE: [&str; 9] = [
        "repositoryformatversion",
        "filemode",
        "bare",
        "logallrefupdates",
        "ignorecase",
        "symlinks",
        "precomposeunicode",
        "sparsecheckout",
        "worktree",
    ];
    let is_scheme = |c: char| c.is_ascii_alphanumeric() || "+-.".contains(c);
    let names_helper =
        values.iter().flatten().any(|value| value.trim_start_matches(is_scheme).starts_with("::"));
    match ends(key) {
        ("core", name) => CORE.contains(&name),
        ("remote" | "submodule", "url" | "fetch" | "active" | "tagopt" | "mirror") => !names_helper,
        ("branch", "remote" | "merge" | "rebase") => !names_helper,
        ("extensions", name) => name != "partialclone",
        ("user", "name" | "email") => true,
        _ => false,
    }
}

/// Whether a change to this key may outlast the sandbox: it names no program and no new place.
pub fn may_keep(key: &str, values: &[Option<String>], before: &Config) -> bool {
    let is_known = |remote: &Option<String>| {
        remote
            .as_ref()
            .is_some_and(|name| name == "." || before.contains_key(&format!("remote.{name}.url")))
    };
    match ends(key) {
        ("branch", "remote") => values.iter().all(is_known),
        ("branch", "merge" | "rebase" | "description") | ("user", "name" | "email") => true,
        _ => false,
    }
}

fn ends(key: &str) -> (&str, &str) {
    (key.split('.').next().unwrap_or(key), key.rsplit('.').next().unwrap_or(key))
}

/// Has git read a configuration, without its includes.
pub fn parse(text: &[u8]) -> Option<Config> {
    let mut input =
        fs::File::from(rustix::fs::memfd_create("config", rustix::fs::MemfdFlags::CLOEXEC).ok()?);
    input.write_all(text).ok()?;
    let output = config("/dev/stdin".as_ref())
        .args(["--no-includes", "--null", "--list"])
        .stdin(input)
        .output()
        .ok()?;
    let mut parsed = Config::new();
    for entry in String::from_utf8_lossy(&output.stdout).split_terminator('\0') {
        let (key, value) = entry
            .split_once('\n')
            .map_or((entry, None), |(key, value)| (key, Some(value.to_owned())));
        parsed.entry(key.to_owned()).or_default().push(value);
    }
    output.status.success().then_some(parsed)
}

/// Gives `key` these values in `file`, and tells whether that worked. The file is written in place:
/// git would replace it, and so uncover it in any other sandbox that is running.
pub fn set(file: &Path, key: &str, values: &[Option<String>]) -> bool {
    // This is git's own lock. The draft is kept where no sandbox can write.
    let lock = file.with_added_extension("lock");
    if fs::File::create_new(&lock).is_err() {
        return false;
    }
    let edit = || {
        let directory = tempfile::tempdir_in("/dev/shm").ok()?;
        let draft = directory.path().join("config");
        fs::write(&draft, read_small(file)?).ok()?;
        let text = set_by_git(&draft, key, values).then(|| read_small(&draft))??;
        let mut real =
            fs::File::options().write(true).custom_flags(libc::O_NOFOLLOW).open(file).ok()?;
        real.write_all(&text).and_then(|()| real.set_len(text.len() as u64)).ok()
    };
    let is_set = edit().is_some();
    let _ = fs::remove_file(lock);
    is_set
}

fn set_by_git(file: &Path, key: &str, values: &[Option<String>]) -> bool {
    const NO_SUCH_KEY: i32 = 5;
    let run = |arguments: &[&str]| {
        config(file).args(arguments).status().ok().and_then(|status| status.code())
    };
    matches!(run(&["--unset-all", "--", key]), Some(0 | NO_SUCH_KEY))
        && values
            .iter()
            .all(|value| run(&["--add", "--", key, value.as_deref().unwrap_or("true")]) == Some(0))
}

/// This runs outside the sandbox, so nothing that the command could have written may steer it: the
/// caller's `PATH` often leads into the project.
fn config(file: &Path) -> Command {
    let mut git = Command::new("git");
    git.env_clear()
        .env("PATH", "/usr/bin:/bin:/usr/local/bin:/run/current-system/sw/bin")
        .current_dir("/");
    git.stdin(Stdio::null()).stderr(Stdio::null()).args(["config", "--file"]).arg(file);
    git
}
