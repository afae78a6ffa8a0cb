//! What the command may write and reach, beyond reading the host's files.

use std::env;
use std::ffi::OsString;
use std::fs;
use std::os::unix::fs::FileTypeExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};

use super::glob::{Match, expand};
use super::layout::{Layout, REPLACED};
use super::paths::{End, Resolved, children, resolve};
use super::plan::Places;
use super::view::{Socket, Source};
use super::{git, mounts};
use crate::control::daemon_socket;
use crate::policy::{Filesystem, directory_in, printable_path};

/// Where the kernel takes orders, such as a move to another cgroup.
const KERNEL: [&str; 2] = ["/proc", "/sys"];

/// What programs need and a host may keep under `/run` or `/tmp`.
const SHOWN: [&str; 7] = [
    "/etc/resolv.conf",
    "/etc/hosts",
    "/etc/localtime",
    "/run/current-system",
    "/run/opengl-driver",
    "/run/media",
    "/proc/self/exe",
];
const SHOWN_VARIABLES: [&str; 9] = [
    "PATH",
    "VIRTUAL_ENV",
    "SSL_CERT_FILE",
    "SSL_CERT_DIR",
    "CURL_CA_BUNDLE",
    "GIT_SSL_CAINFO",
    "NODE_EXTRA_CA_CERTS",
    "REQUESTS_CA_BUNDLE",
    "CARGO_HTTP_CAINFO",
];

/// Gives the command temporary directories of its own.
pub fn temporary(layout: &mut Layout, places: &Places) {
    let chosen = ["TMPDIR", "XDG_RUNTIME_DIR"]
        .into_iter()
        .filter_map(directory_in)
        .map(|path| resolve(&path));
    let may_hide = |real: &Path| {
        !real.starts_with(&places.working) && !places.holds_home(real) && !is_system(real)
    };
    let usual = ["/tmp", "/var/tmp"].map(|path| resolve(path.as_ref()));
    for resolved in usual.into_iter().chain(chosen.filter(|resolved| may_hide(&resolved.real))) {
        if resolved.end == End::Found && resolved.real.is_dir() {
            layout.mount(&resolved, Source::Private);
        }
    }
}

fn is_system(path: &Path) -> bool {
    KERNEL.iter().any(|place| path.starts_with(place))
        || REPLACED.iter().any(|place| Path::new(place).starts_with(path))
}

/// Opens the working directory, its repository and `allow_write`. Gives the real paths that the last
/// spells out, which are the person's own choice.
pub fn writable(layout: &mut Layout, policy: &Filesystem, places: &Places) -> Result<Vec<PathBuf>> {
    let working = &places.working;
    if !places.holds_home(working) && !is_system(working) && !mounts::is_device_path(working) {
        open(layout, &resolve(working));
        if let Some(store) = places.repository.as_deref().and_then(git::store_of) {
            open(layout, &resolve(&store));
        }
    }
    let matches = expand(&policy.allow_write)?.into_iter().filter(|found| !found.is_closed);
    let mut matches: Vec<_> = matches.map(|found| (resolve(&found.path), found)).collect();
    matches.sort_by_key(|(resolved, _)| resolved.links.len());
    let exposed: Vec<_> = matches
        .iter()
        .map(|(resolved, _)| resolved.real.clone())
        .chain(places.projects())
        .collect();
    let mut named = Vec::new();
    for (mut resolved, found) in matches {
        let shown = printable_path(&found.path);
        if let Some(link) = planted_link(layout, &exposed, &resolved) {
            ensure!(layout.is_writable(&resolved.real), planted("allow_write", link, &resolved));
            continue;
        }
        if !layout.is_writable(&resolved.real) {
            ensure!(
                !is_system(&resolved.real) || resolved.real == Path::new("/"),
                "{shown} cannot be made writable, since the command could leave the sandbox through it; \
                 remove it from allow_write, or name a directory inside /run or a device inside /dev"
            );
            // A name with an extension is probably a file, and an empty one could mislead its reader.
            if resolved.end == End::Missing
                && found.is_literal
                && resolved.real.extension().is_none()
                && !mounts::is_device_path(&resolved.real)
            {
                let _ = fs::create_dir_all(&resolved.real);
                resolved = resolve(&found.path);
            }
            if resolved.end != End::Found {
                layout.hints.push(format!(
                    "{shown} is in allow_write but did not exist at the start. Create it first."
                ));
                continue;
            }
            open(layout, &resolved);
        }
        named.extend(found.is_literal.then_some(resolved.real));
    }
    if !layout.is_writable(working) {
        layout.hints.push(format!(
            "{} was read-only, because it is not a project's directory. Change to one, or name it in allow_write.",
            printable_path(working)
        ));
    }
    Ok(named)
}

fn open(layout: &mut Layout, resolved: &Resolved) {
    let real = &resolved.real;
    if real == Path::new("/") {
        // A mount on the root would be seen by nobody.
        for path in children(real).filter(|path| !path.is_symlink() && !is_system(path)) {
            layout.mounts.entry(path.clone()).or_insert(Source::Writable(path));
        }
    } else if !layout.is_writable(real) {
        layout.mount(resolved, Source::Writable(real.clone()));
    }
}

/// A grant must not follow a symlink that an earlier run, or a cloned repository, put in its way.
fn planted_link<'a>(
    layout: &Layout,
    exposed: &[PathBuf],
    resolved: &'a Resolved,
) -> Option<&'a Path> {
    let is_exposed = |link: &&Path| {
        layout.is_writable(link) || exposed.iter().any(|root| link.starts_with(root))
    };
    resolved.links.iter().map(|(link, _)| link.as_path()).find(is_exposed)
}

fn planted(key: &str, link: &Path, resolved: &Resolved) -> String {
    format!(
        "{key} leads through the symlink {}, which a sandboxed command could have made. \
         If you mean to open {}, name it by that path",
        printable_path(link),
        printable_path(&resolved.real)
    )
}

/// `run` appends the command's words to these, and must not do so to a file of the command's choice.
pub fn check_outputs(layout: &Layout, places: &Places, outputs: &[PathBuf]) -> Result<()> {
    for resolved in outputs.iter().map(|path| resolve(path)) {
        if let Some(link) = planted_link(layout, &Vec::from_iter(places.projects()), &resolved) {
            bail!(planted("--events", link, &resolved));
        }
    }
    Ok(())
}

/// Brings back, read-only, what the private directories hide and the command was meant to find.
/// Gives the real paths of `allow_read`.
pub fn readable(
    layout: &mut Layout,
    policy: &Filesystem,
    places: &Places,
    command: &[OsString],
) -> Result<Vec<PathBuf>> {
    let mut named = Vec::new();
    let projects: Vec<_> = places.projects().collect();
    let mut paths: Vec<PathBuf> = SHOWN.map(PathBuf::from).into();
    for Match { path, .. } in
        expand(&policy.allow_read)?.into_iter().filter(|found| !found.is_closed)
    {
        let resolved = resolve(&path);
        if let Some(link) = planted_link(layout, &projects, &resolved) {
            ensure!(layout.is_writable(&resolved.real), planted("allow_read", link, &resolved));
            continue;
        }
        if layout.mounts.get(&resolved.real) == Some(&Source::Private) {
            // The directory itself has to stay writable.
            paths.extend(children(&resolved.real));
        }
        paths.push(path);
        named.extend((resolved.end != End::Blocked).then_some(resolved.real));
    }
    paths.extend(places.homes.iter().cloned());
    paths.push(places.working.clone());
    paths.extend(places.projects());
    let mut offered: Vec<_> = SHOWN_VARIABLES
        .iter()
        .filter_map(env::var_os)
        .flat_map(|list| env::split_paths(&list).collect::<Vec<_>>())
        .collect();
    offered.extend(
        command.iter().map(PathBuf::from).filter(|path| path.is_absolute() && path.is_file()),
    );
    offered.retain(|path| {
        path.is_absolute() && planted_link(layout, &projects, &resolve(path)).is_none()
    });
    paths.extend(offered);
    paths.sort();
    paths.iter().for_each(|path| layout.show(path));
    Ok(named)
}

/// Puts a listener in the place of each outside socket that the policy opens.
pub fn sockets(layout: &mut Layout, policy: &Filesystem, places: &Places) -> Result<()> {
    let mut paths = Vec::new();
    for found in expand(&policy.sockets)?.into_iter().filter(|found| !found.is_closed) {
        if found.path.is_dir() {
            paths.extend(children(&found.path));
        } else if is_socket(&found.path) {
            paths.push(found.path);
        } else if found.is_literal {
            let shown = printable_path(&found.path);
            layout.hints.push(format!(
                "{shown} is in `sockets` but was no socket at the start. Start its service first."
            ));
        }
    }
    paths.extend(directory_in("SSH_AUTH_SOCK").filter(|_| policy.ssh_agent));
    for path in paths.iter().filter(|path| is_socket(path)) {
        let resolved = resolve(path);
        if let Some(link) = planted_link(layout, &Vec::from_iter(places.projects()), &resolved) {
            bail!(planted("a socket's path", link, &resolved));
        }
        // `run` makes the connection, so the engine would take the command for the person.
        let engines = [places.working.join(daemon_socket()), crate::engine::RUNTIME.into()];
        ensure!(
            !engines.into_iter().any(|engine| resolved.real.starts_with(resolve(&engine).real)),
            "through {} the command could grant itself any host; remove it from `sockets`. `denials` and `request` work without it",
            printable_path(path)
        );
        if let Some(Source::Socket(_)) = layout.mounts.get(&resolved.real) {
            continue;
        }
        let target = mounts::locate(&resolved.real)
            .with_context(|| format!("cannot open the socket {}", printable_path(path)))?;
        layout.mount(&resolved, Source::Socket(layout.sockets.len()));
        layout.sockets.push(Socket { target });
    }
    Ok(())
}

fn is_socket(path: &Path) -> bool {
    path.metadata().is_ok_and(|metadata| metadata.file_type().is_socket())
}
