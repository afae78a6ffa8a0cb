//! What a host says of names and of its own addresses, and changes in that.

use std::collections::HashSet;
use std::io::Read;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::Weak;
use std::sync::atomic::Ordering;
use std::time::Duration;
use std::{fs, io};

use agent_common::Address;
use anyhow::{Context, Result};
use rustix::fs::{Mode, OFlags, ResolveFlags, openat2};
use rustix::io::Errno;
use tokio::task::block_in_place;

use super::{Engine, Origin, Sandbox};

const TICK: Duration = Duration::from_secs(1);
pub const NAME_FILES: [&str; 2] = ["/etc/resolv.conf", "/etc/hosts"];
/// Above the largest block lists that people keep in a hosts file.
const LONGEST_NAME_FILE: u64 = 64 << 20;

/// Opens a path under a root directory, out of which no link can lead.
pub(super) fn open_under(
    root: &fs::File,
    path: &str,
    flags: OFlags,
) -> rustix::io::Result<fs::File> {
    let open =
        || openat2(root, path, flags | OFlags::CLOEXEC, Mode::empty(), ResolveFlags::IN_ROOT);
    // The kernel gives up on `..` when anything is renamed or mounted meanwhile.
    let mut tries = std::iter::repeat_with(open).take(100);
    tries
        .find(|opened| !matches!(opened, Err(Errno::AGAIN)))
        .unwrap_or(Err(Errno::AGAIN))
        .map(Into::into)
}

/// The `resolv.conf` and `hosts` under a root directory.
pub fn name_files(root: &Path) -> Result<[String; 2]> {
    let root = fs::File::open(root)?;
    let read = |path: &str| -> io::Result<String> {
        let mut bytes = Vec::new();
        match open_under(&root, path, OFlags::RDONLY | OFlags::NONBLOCK | OFlags::NOCTTY) {
            Ok(file) if file.metadata()?.is_file() => {
                file.take(LONGEST_NAME_FILE).read_to_end(&mut bytes)?;
            }
            Ok(_) | Err(Errno::NOENT) => {}
            Err(error) => return Err(error.into()),
        }
        Ok(String::from_utf8_lossy_owned(bytes))
    };
    let [resolv_conf, hosts] =
        NAME_FILES.map(|path| read(path).with_context(|| format!("cannot read {path}")));
    Ok([resolv_conf?, hosts?])
}

/// Those of the calling thread's network namespace.
pub fn own_addresses() -> Result<Vec<Address>> {
    let interfaces = nix::ifaddrs::getifaddrs().context("cannot list this host's addresses")?;
    let addresses = interfaces.filter_map(|interface| {
        let address = interface.address?;
        let v4 = address.as_sockaddr_in().map(|address| std::net::IpAddr::from(address.ip()));
        v4.or_else(|| Some(address.as_sockaddr_in6()?.ip().into())).map(Address::from)
    });
    Ok(addresses.collect())
}

/// Notices a change of this host's resolver, hosts file or addresses, as when a laptop moves.
/// It also tries again what a change of policy left undone.
pub(super) async fn watch(engine: Weak<Engine>) {
    let look = || {
        let stamp = |path| {
            fs::metadata(path).map(|file| (file.ino(), file.ctime(), file.ctime_nsec())).ok()
        };
        (NAME_FILES.map(stamp), own_addresses().ok())
    };
    // The first look may come after a change that a sandbox has missed.
    let mut seen = None;
    let mut failing = HashSet::new();
    loop {
        tokio::time::sleep(TICK).await;
        let Some(engine) = engine.upgrade() else { return };
        let now = Some(look());
        let has_changed = std::mem::replace(&mut seen, now) != seen;
        let failed_before = std::mem::take(&mut failing);
        for sandbox in engine.sandboxes() {
            if let Err(error) = catch_up(&engine, &sandbox, has_changed) {
                if !failed_before.contains(&sandbox.id()) {
                    tracing::error!(sandbox = sandbox.name, "{error:#}");
                }
                failing.insert(sandbox.id());
            }
        }
    }
}

/// What fails is due again at the next look.
fn catch_up(engine: &Engine, sandbox: &Sandbox, has_changed: bool) -> Result<()> {
    let mut outcome = Ok(());
    if sandbox.is_unsettled.load(Ordering::Relaxed) {
        outcome = block_in_place(|| engine.settle_again(sandbox));
    }
    // Each new pod changes its node's addresses, and nothing that the others depend on.
    let is_pod = matches!(&sandbox.origin, Origin::Attached(at) if at.network_file.is_some());
    if sandbox.is_stale.swap(false, Ordering::Relaxed) || (has_changed && !is_pod) {
        let refreshed = block_in_place(|| engine.refresh(sandbox));
        sandbox.is_stale.fetch_or(refreshed.is_err(), Ordering::Relaxed);
        outcome = outcome.and(refreshed.context("cannot take in a change on the host"));
    }
    outcome
}
