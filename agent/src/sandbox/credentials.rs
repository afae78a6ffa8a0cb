//! Well-known stores of credentials and of conversations with agents, which are hidden unless the policy opens them.

use std::env;
use std::path::{Path, PathBuf};

use rustix::fs::FileType;

use super::deny::Covered;
use super::layout::Layout;
use super::logins::{self, FILTERED, Filter, without_logins};
use super::paths::{End, Resolved, children, read_small, resolve};
use super::plan::{Places, in_homes};
use super::view::Cover;
use super::walk::walk;
use crate::policy::{State, directory_in};

const IN_HOME: &[&str] = &[
    ".aws",
    ".azure",
    ".boto",
    ".cache/huggingface/stored_tokens",
    ".cache/huggingface/token",
    ".cargo/credentials",
    ".cargo/credentials.toml",
    ".claude.json",
    ".claude.json.backup",
    ".claude/.claude.json",
    ".claude/.config.json",
    ".claude/.credentials.json",
    ".claude/backups",
    ".codex/.credentials.json",
    ".codex/auth.json",
    ".config/BraveSoftware",
    ".config/chromium",
    ".config/doctl",
    ".config/gcloud",
    ".config/git/credentials",
    ".config/github-copilot",
    ".config/glab-cli",
    ".config/google-chrome",
    ".config/microsoft-edge",
    ".config/op",
    ".config/rclone",
    ".config/sops/age",
    ".copilot/config.json",
    ".gem/credentials",
    ".gemini/.env",
    ".gemini/mcp-oauth-tokens.json",
    ".gemini/oauth_creds.json",
    ".git-credentials",
    ".gnupg/private-keys-v1.d",
    ".gnupg/secring.gpg",
    ".kube",
    ".local/share/gem/credentials",
    ".local/share/keyrings",
    ".local/share/kwalletd",
    ".mozilla",
    ".oci",
    ".password-store",
    ".pypirc",
    ".s3cfg",
    // Keys are searched for. These two are named in case they are yet to be made.
    ".ssh/id_ed25519",
    ".ssh/id_rsa",
    ".var/app",
    ".vault-token",
    "snap/chromium",
    "snap/firefox",
];

/// Where each agent keeps what was said, pasted and read. Any of its SQLite files counts too.
const CONVERSATIONS: [(&str, &[&str]); 4] = [
    (
        ".claude",
        &[
            "debug",
            "file-history",
            "history.jsonl",
            "image-cache",
            "paste-cache",
            "plans",
            "projects",
            "session-env",
            "shell-snapshots",
            "tasks",
            "todos",
        ],
    ),
    (
        ".codex",
        &[
            "archived_sessions",
            "history.jsonl",
            "log",
            "memories",
            "session_index.jsonl",
            "sessions",
            "shell_snapshots",
        ],
    ),
    (".copilot", &["command-history-state", "logs", "session-state", "session-store.db"]),
    (".gemini", &["history", "tmp"]),
];

/// Their readers give up on a file that they cannot open, so these look empty instead.
const EMPTIED: [(&str, &str); 7] = [
    (".config/containers/auth.json", "{}"),
    (".config/gh/hosts.yml", ""),
    (".config/pypoetry/auth.toml", ""),
    (".docker/config.json", "{}"),
    (".netrc", ""),
    (".pgpass", ""),
    (".terraform.d/credentials.tfrc.json", "{}"),
];

/// Variables that move one of the stores.
const MOVED_BY: &[&str] = &[
    "AWS_SHARED_CREDENTIALS_FILE",
    "AZURE_CONFIG_DIR",
    "CLOUDSDK_CONFIG",
    "GOOGLE_APPLICATION_CREDENTIALS",
    "KUBECONFIG",
    "PASSWORD_STORE_DIR",
];

/// Root reads these as their owner, with no capability.
const OF_ROOT: [&str; 5] =
    ["/etc/shadow", "/etc/shadow-", "/etc/gshadow", "/etc/gshadow-", "/etc/ssl/private"];

/// Whether a file of this name in an agent's directory is its login.
pub fn is_login(name: &str) -> bool {
    IN_HOME.iter().any(|store| Path::new(store).ends_with(name))
}

/// Where this process's user may have credentials.
pub fn own_credentials() -> impl Iterator<Item = PathBuf> {
    let homes = Vec::from_iter(directory_in("HOME"));
    stores(&homes, rustix::process::geteuid().is_root()).into_iter().map(|(path, _)| path)
}

/// Each with what a sandbox shows in its place.
fn stores(homes: &[PathBuf], is_root: bool) -> Vec<(PathBuf, Cover)> {
    let mut stores: Vec<_> = IN_HOME.iter().flat_map(|name| in_homes(homes, name)).collect();
    for list in MOVED_BY.iter().filter_map(env::var_os) {
        stores.extend(env::split_paths(&list).filter(|path| path.is_absolute()));
    }
    let mut key_directories = in_homes(homes, ".ssh");
    if is_root {
        stores.extend(OF_ROOT.map(PathBuf::from));
        key_directories.push("/etc/ssh".into());
    }
    stores.extend(private_keys(key_directories));
    let mut stores: Vec<_> = stores.into_iter().map(|path| (path, Cover::Hidden)).collect();
    for (name, text) in EMPTIED {
        stores
            .extend(in_homes(homes, name).into_iter().map(|path| (path, Cover::Text(text.into()))));
    }
    stores.extend(directory_in("NETRC").map(|path| (path, Cover::Text(Vec::new()))));
    let usual = FILTERED.iter().flat_map(|&(name, filter)| {
        in_homes(homes, name).into_iter().map(move |path| (path, filter))
    });
    let moved =
        ["NPM_CONFIG_USERCONFIG", "npm_config_userconfig"].into_iter().filter_map(directory_in);
    for (path, filter) in usual.chain(moved.map(|path| (path, logins::npm as Filter))) {
        let text = read_small(&path).unwrap_or_default();
        let kept = without_logins(&String::from_utf8_lossy(&text), filter);
        stores.extend(kept.map(|kept| (path, Cover::Text(kept.into()))));
    }
    stores
}

/// Those of the agents whose preset is not in use.
fn conversations(places: &Places, states: &[State]) -> Vec<PathBuf> {
    let is_database = |path: &PathBuf| {
        let extension = path.extension().unwrap_or_default().to_string_lossy();
        matches!(extension.split('-').next(), Some("sqlite" | "db"))
    };
    let mut paths = Vec::new();
    for (agent, names) in CONVERSATIONS {
        for directory in places.in_homes(&format!("{agent}/")) {
            if states.iter().all(|state| state.path != directory) {
                paths.extend(names.iter().map(|name| directory.join(name)));
                paths.extend(children(&directory).filter(is_database));
            }
        }
    }
    paths
}

/// `readable` and `writable` are the real paths that the policy opens.
pub fn hide(
    layout: &mut Layout,
    places: &Places,
    states: &[State],
    readable: &[PathBuf],
    writable: &[PathBuf],
) -> Vec<Covered> {
    let logins = stores(&places.homes, places.is_root).into_iter();
    let mut stores = Vec::from_iter(logins.map(|(path, cover)| (path, cover, 1)));
    // These hold thousands of files, which are not searched for hard links at each start.
    stores.extend(conversations(places, states).into_iter().map(|path| (path, Cover::Hidden, 0)));
    let mut covered = Vec::new();
    while let Some((path, cover, depth)) = stores.pop() {
        let Resolved { real, end, .. } = resolve(&path);
        // One that the command makes is its own.
        if end == End::Missing && layout.is_writable(&real) {
            continue;
        }

        if readable.iter().any(|open| real.starts_with(open)) || writable.contains(&real) {
            continue;
        }
        // A preset shows a tool's settings in its private copy, and an agent its login.
        let copies = layout.aliases.iter().filter(|(_, source)| *source == real);
        let copies = Vec::from_iter(copies.map(|(at, _)| at.clone()));
        if cover != Cover::Hidden {
            copies.into_iter().for_each(|at| layout.lay(at, cover.clone()));
        }
        if !layout.shows(&real) || layout.aliases.iter().any(|(at, _)| *at == real) {
            continue;
        }
        if readable.iter().chain(writable).any(|open| open.starts_with(&real)) {
            stores.extend(children(&real).map(|child| (child, Cover::Hidden, depth)));
        } else {
            let cover = if real.is_dir() { Cover::Hidden } else { cover };
            covered.extend(layout.cover(&path, cover.clone(), None).map(|path| Covered {
                path,
                cover,
                depth,
            }));
        }
    }
    covered
}

/// Keys go by any name, and ssh needs the other files.
fn private_keys(directories: Vec<PathBuf>) -> Vec<PathBuf> {
    const DEEPEST: usize = 4;
    let roots = directories.into_iter().map(|directory| (directory, 1));
    let harvest = walk(roots, |entry, &depth, harvest| {
        let path = entry.path();
        if entry.kind == FileType::Directory || (entry.kind == FileType::Symlink && path.is_dir()) {
            harvest.enter.extend((depth < DEEPEST).then(|| (path, depth + 1)));
        } else if is_private_key(&path) {
            harvest.found.push(path);
        }
    });
    harvest.found.into_iter().chain(harvest.closed.into_iter().map(|(path, _)| path)).collect()
}

pub fn is_private_key(path: &Path) -> bool {
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    if name.ends_with(".pub") || name.starts_with("known_hosts") || name == "moduli" {
        return false;
    }
    let is_key = |text: &str| text.contains("PRIVATE KEY") || text.contains("PuTTY-User-Key-File");
    name.starts_with("id_")
        || read_small(path).map_or(path.is_file(), |bytes| is_key(&String::from_utf8_lossy(&bytes)))
}
