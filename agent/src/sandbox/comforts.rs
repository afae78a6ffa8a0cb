//! What everyday tools need in order to work in a user namespace, with a read-only home.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use super::identity::Identity;
use super::layout::Layout;
use super::paths::{children, read_small, resolve};
use super::plan::Places;
use super::view::{Cover, Source};
use crate::policy::directory_in;

/// Tools that stop if they cannot write a directory: the variable that moves it, and its usual place.
const CACHES: [(&str, &str); 4] = [
    ("npm_config_cache", ".npm"),
    ("GOCACHE", ".cache/go-build"),
    ("UV_CACHE_DIR", ".cache/uv"),
    ("CHROME_CONFIG_HOME", ".config"),
];

/// Points each of those that no preset and no rule has made writable into the private `/tmp`.
pub fn caches(layout: &Layout, places: &Places) -> Vec<(String, String)> {
    let is_writable = |path: &PathBuf| {
        let real = resolve(path).real;
        let mount = real.ancestors().find_map(|above| layout.mounts.get(above));
        matches!(mount, Some(Source::Writable(_) | Source::Private))
    };
    let stuck = CACHES.into_iter().filter(|(variable, usual)| {
        let chosen = directory_in(variable).or_else(|| directory_in(&variable.to_uppercase()));
        !chosen.map_or_else(|| places.in_homes(usual), |path| vec![path]).iter().any(is_writable)
    });
    stuck.map(|(variable, usual)| (variable.to_owned(), format!("/tmp/{usual}"))).collect()
}

/// Shows changed copies of a few files, unless something else covers them.
pub fn copies(layout: &mut Layout, places: &Places, identity: &Identity) {
    let mut show = |path: &Path, text: Vec<u8>| {
        let real = resolve(path).real;
        if layout.shows(&real) && !layout.is_writable(&real) {
            layout.covers.entry(real).or_insert(Cover::Text(text));
        }
    };
    // Root's files seem to be nobody's in here, and ssh refuses to include those.
    let included = children("/etc/ssh/ssh_config.d".as_ref())
        .chain(["/etc/crypto-policies/back-ends/openssh.config".into()]);
    for path in
        included.filter(|path| path.metadata().is_ok_and(|metadata| metadata.uid() != identity.uid))
    {
        read_small(&path).into_iter().for_each(|text| show(&path, text));
    }
    // ssh gives up if it cannot make its control socket, and must not use one from outside.
    for path in places.in_homes(".ssh/config") {
        let Some(text) = read_small(&path) else { continue };
        let shares = String::from_utf8_lossy(&text).to_lowercase().contains("controlpath");
        if shares || path.metadata().is_ok_and(|metadata| metadata.uid() != identity.uid) {
            show(&path, [b"ControlPath none\n", &text[..]].concat());
        }
    }
    // An account from a directory service is looked up through a socket, which is closed.
    let passwd = Path::new("/etc/passwd");
    if let (Some(user), Some(text)) = (&identity.account, read_small(passwd)) {
        let start = format!("{}:", user.name);
        if !text.split(|&byte| byte == b'\n').any(|line| line.starts_with(start.as_bytes())) {
            let line = format!(
                "{start}x:{}:{}::{}:{}\n",
                user.uid,
                user.gid,
                user.dir.display(),
                user.shell.display()
            );
            show(passwd, [line.as_bytes(), &text].concat());
        }
    }
}
