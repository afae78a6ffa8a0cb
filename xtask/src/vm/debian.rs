//! A disk with Debian 12, systemd and Docker.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use super::kernel::{KEYRING, MIRROR};
use crate::setup;
use crate::shell::{Run, as_root};

const PACKAGES: &str = "\
apparmor bind9-dnsutils bpftool busybox-static ca-certificates curl dbus dbus-user-session
dnsmasq-base docker.io iproute2 iptables ipvsadm kmod libatomic1 libnftnl11 libnss-resolve
libpam-systemd netcat-openbsd nftables nginx-light nscd openssl procps sudo systemd
systemd-resolved systemd-sysv udev";

/// Builds the disk under `directory`, unless it is there with the same packages.
pub fn image(directory: &Path) -> Result<PathBuf> {
    let image = directory.join("debian-12.img");
    let stamp = image.with_extension("packages");
    let packages = Vec::from_iter(PACKAGES.split_whitespace()).join(",");
    if image.exists() && fs::read_to_string(&stamp).is_ok_and(|built| built == packages) {
        return Ok(image);
    }
    setup::install(&[setup::IMAGE])?;
    eprintln!("xtask: building a Debian 12 disk");
    // The caller makes the file, and so owns it.
    let draft = tempfile::NamedTempFile::new_in(directory)?;
    let script = r#"
        root=$(mktemp -d) && trap 'rm -rf --one-file-system "$root"' EXIT && chmod 755 "$root" &&
        mmdebstrap --quiet --variant=apt --include="$1" --keyring="$2" bookworm "$root" "$3" &&
        mkfs.ext4 -q -F -d "$root" "$4" 4G"#;
    as_root("sh")
        .args(["-c", script, "sh", &packages, KEYRING, MIRROR])
        .arg(draft.path())
        .run()
        .context("cannot build the guest's disk")?;
    draft.persist(&image)?;
    fs::write(stamp, packages)?;
    Ok(image)
}
