//! Well-known stores of credentials, which are hidden unless the policy opens them.

use std::env;
use std::path::{Path, PathBuf};

use rustix::fs::FileType;

use super::deny::Covered;
use super::layout::Layout;
use super::paths::{End, Resolved, children, read_small, resolve};
use super::plan::Places;
use super::view::Cover;
use super::walk::walk;
use crate::policy::directory_in;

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

/// These also say where the registry is, so only their secret lines go.
const FILTERED: [(&str, IsSecret); 6] = [
    (".npmrc", is_npm_secret),
    (".yarnrc.yml", is_npm_secret),
    (".bunfig.toml", |line| has_any(line, &["token", "password"])),
    (".m2/settings.xml", |line| has_any(line, &["<password>", "<passphrase>", "bearer "])),
    (".gradle/gradle.properties", |line| {
        let name = line.split(['=', ':']).next().unwrap_or_default();
        has_any(name, &["password", "token", "secret", "key"])
    }),
    // A login's name is its host's, and these are the other names that have two parts.
    (".bundle/config", |line| {
        let (name, _) = line.split_once("__").unwrap_or_default();
        let setting = name.strip_prefix("BUNDLE_");
        setting.is_some_and(|setting| !["BUILD", "GEM", "LOCAL", "MIRROR"].contains(&setting))
    }),
];

type IsSecret = fn(&str) -> bool;

fn is_npm_secret(line: &str) -> bool {
    ["_auth", "_password", "npmAuthToken", "npmAuthIdent"].iter().any(|word| line.contains(word))
}

fn has_any(line: &str, words: &[&str]) -> bool {
    let line = line.to_lowercase();
    words.iter().any(|word| line.contains(word))
}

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

/// `readable` and `writable` are the real paths that the policy opens.
pub fn hide(
    layout: &mut Layout,
    places: &Places,
    readable: &[PathBuf],
    writable: &[PathBuf],
) -> Vec<Covered> {
    let mut stores: Vec<_> = IN_HOME.iter().flat_map(|name| places.in_homes(name)).collect();
    for list in MOVED_BY.iter().filter_map(env::var_os) {
        stores.extend(env::split_paths(&list).filter(|path| path.is_absolute()));
    }
    let mut key_directories = places.in_homes(".ssh");
    if places.is_root {
        stores.extend(OF_ROOT.map(PathBuf::from));
        key_directories.push("/etc/ssh".into());
    }
    stores.extend(private_keys(key_directories));
    let mut stores: Vec<_> = stores.into_iter().map(|path| (path, Cover::Hidden)).collect();
    for (name, text) in EMPTIED {
        stores
            .extend(places.in_homes(name).into_iter().map(|path| (path, Cover::Text(text.into()))));
    }
    stores.extend(directory_in("NETRC").map(|path| (path, Cover::Text(Vec::new()))));
    let usual = FILTERED.iter().flat_map(|&(name, is_secret)| {
        places.in_homes(name).into_iter().map(move |path| (path, is_secret))
    });
    let moved =
        ["NPM_CONFIG_USERCONFIG", "npm_config_userconfig"].into_iter().filter_map(directory_in);
    for (path, is_secret) in usual.chain(moved.map(|path| (path, is_npm_secret as IsSecret))) {
        stores.extend(without_secrets(&path, is_secret).map(|text| (path, Cover::Text(text))));
    }

    let mut covered = Vec::new();
    while let Some((path, cover)) = stores.pop() {
        let Resolved { real, end, .. } = resolve(&path);
        // One that the command makes is its own.
        if end == End::Missing && layout.is_writable(&real) {
            continue;
        }

        let is_shown = match layout.aliases.iter().any(|(at, _)| *at == real) {
            // A preset has put it there: an agent's login, or a tool's settings.
            true => cover != Cover::Hidden,
            false => layout.shows(&real),
        };
        if !is_shown
            || readable.iter().any(|open| real.starts_with(open))
            || writable.contains(&real)
        {
            continue;
        }
        if readable.iter().chain(writable).any(|open| open.starts_with(&real)) {
            stores.extend(children(&real).map(|child| (child, Cover::Hidden)));
        } else {
            let cover = if real.is_dir() { Cover::Hidden } else { cover };
            covered.extend(layout.cover(&path, cover.clone(), None).map(|path| Covered {
                path,
                cover,
                depth: 1,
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

/// `None` if the file holds no secret. One that a variable supplies is not in the file.
fn without_secrets(path: &Path, is_secret: IsSecret) -> Option<Vec<u8>> {
    let text = String::from_utf8_lossy(&read_small(path)?).into_owned();
    let is_secret = |line: &str| is_secret(line) && !line.contains("${");
    let kept: String = text.split_inclusive('\n').filter(|line| !is_secret(line)).collect();
    (kept != text).then(|| kept.into_bytes())
}
