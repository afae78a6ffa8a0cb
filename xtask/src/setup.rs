//! Installs what a task needs and the machine lacks.

use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};

use crate::shell::{Run, as_root, cargo, find, root};

/// Debian packages, each with a program or file that shows that it is there, however it came.
pub type Packages = &'static [(&'static str, &'static str)];

pub const BUILD: Packages = &[
    ("gcc", "cc"),
    ("libmnl-dev", "/usr/include/libmnl"),
    ("libnftnl-dev", "/usr/include/libnftnl"),
    ("pkg-config", "pkg-config"),
];

pub const EXAMPLE: Packages = &[
    ("ca-certificates", "update-ca-certificates"),
    ("curl", "curl"),
    ("dnsmasq-base", "dnsmasq"),
    ("iproute2", "ip"),
    ("netcat-openbsd", "nc.openbsd"),
    ("nginx-light", "nginx"),
    ("openssl", "openssl"),
];

const LAB: Packages = &[
    ("bind9-dnsutils", "dig"),
    ("bpftool", "bpftool"),
    ("chromium", "chromium"),
    ("default-jdk-headless", "javac"),
    ("fcgiwrap", "fcgiwrap"),
    ("git", "git"),
    ("golang-go", "go"),
    ("iputils-ping", "ping"),
    ("musl-tools", "musl-gcc"),
    ("nftables", "nft"),
    ("openssh-client", "ssh"),
    ("openssh-server", "sshd"),
    ("python3", "python3"),
    ("python3-pip", "/usr/lib/python3/dist-packages/pip"),
    ("python3-requests", "/usr/lib/python3/dist-packages/requests"),
    ("squid-openssl", "/usr/lib/squid/security_file_certgen"),
    ("sudo", "sudo"),
    ("tmux", "tmux"),
    ("vim", "vim"),
    ("bsdutils", "script"),
];

pub const VM: Packages = &[
    ("busybox-static", "/usr/share/doc/busybox-static"),
    ("cpio", "cpio"),
    ("debian-archive-keyring", crate::vm::KEYRING),
    ("kmod", "depmod"),
    ("qemu-system-x86", "qemu-system-x86_64"),
];

pub const IMAGE: Packages = &[("e2fsprogs", "mkfs.ext4"), ("mmdebstrap", "mmdebstrap")];

pub const PACKAGE: Packages = &[("dpkg-dev", "dpkg-shlibdeps")];

pub const BENCH: Packages = &[
    ("bubblewrap", "bwrap"),
    ("dnsperf", "dnsperf"),
    ("fcgiwrap", "fcgiwrap"),
    ("git", "git"),
    ("mitmproxy", "mitmdump"),
    ("nftables", "nft"),
    ("ripgrep", "rg"),
    ("socat", "socat"),
    ("squid-openssl", "/usr/lib/squid/security_file_certgen"),
];

pub const SOAK: Packages = &[("bpftool", "bpftool")];

/// The units that Debian starts with a package. The lab runs its own copies.
const SERVICES: [(&str, &str); 4] = [
    ("fcgiwrap", "fcgiwrap.socket"),
    ("nginx-light", "nginx"),
    ("openssh-server", "ssh"),
    ("squid-openssl", "squid"),
];

pub fn install(groups: &[Packages]) -> Result<()> {
    let wanted = groups.iter().copied().flatten();
    let missing = wanted.filter(|(_, sign)| find(sign).is_none());
    let missing: Vec<_> = missing.map(|&(package, _)| package).collect();
    if missing.is_empty() {
        return Ok(());
    }
    let list = missing.join(" ");
    ensure!(
        find("apt-get").is_some(),
        "this machine has no apt-get; install its equivalents of these Debian packages: {list}"
    );
    eprintln!("xtask: installing {list}");
    // One unreachable source fails the update, and need not fail the install.
    if let Err(error) = apt_get("update").run() {
        eprintln!("xtask: {error:#}");
    }
    let installed = apt_get("install").arg("--no-install-recommends").args(&missing).run();
    installed.with_context(|| format!("cannot install {list}"))?;

    if Path::new("/run/systemd/system").exists() {
        for (_, unit) in SERVICES.iter().filter(|(package, _)| missing.contains(package)) {
            as_root("systemctl").args(["disable", "--now", unit]).run()?;
        }
    }
    Ok(())
}

fn apt_get(action: &str) -> Command {
    let mut command = as_root("env");
    command.args(["DEBIAN_FRONTEND=noninteractive", "apt-get", "-qq", action]);
    // A task's own output may be a path, for another command.
    command.stdout(std::io::stderr());
    command
}

/// Debian's Node.js is too old, so this one is checked and not installed.
pub fn node() -> Result<()> {
    let wanted: u32 = include_str!("../../.node-version").trim().parse()?;
    let remedy = || format!("install Node.js {wanted} or later, with npm, under /usr/local");
    let mut node = Command::new(find("node").with_context(remedy)?);
    let found: u32 =
        node.args(["-p", "process.versions.node.split('.')[0]"]).read()?.trim().parse()?;
    ensure!(found >= wanted && find("npm").is_some(), "{}; this is Node.js {found}", remedy());
    Ok(())
}

/// Installs what the lab's tests need, and these.
pub fn lab(more: Packages) -> Result<()> {
    node()?;
    install(&[BUILD, EXAMPLE, LAB, more])
}

/// Installs a package from npm under `prefix`, and runs none of its scripts.
pub fn npm(package: &str, prefix: &Path) -> Result<()> {
    eprintln!("xtask: installing {package}");
    let arguments = ["install", "--silent", "--ignore-scripts", package, "--prefix"];
    Command::new("npm").args(arguments).arg(prefix).run()
}

fn sysroot() -> Result<PathBuf> {
    Ok(Command::new("rustc").args(["--print", "sysroot"]).read()?.trim().into())
}

/// Adds a component of the Rust toolchain, unless `sign` is already in the sysroot.
pub fn component(name: &str, sign: &str) -> Result<()> {
    if sysroot()?.join(sign).exists() {
        return Ok(());
    }
    let added = Command::new("rustup").args(["component", "add", name]).run();
    added.with_context(|| format!("the Rust toolchain lacks {name}; install it"))
}

/// Installs what compiling the eBPF crate needs, and returns the linker.
///
/// bpf-linker reads the compiler's bitcode, so it is built on the compiler's own LLVM.
pub fn ebpf_toolchain() -> Result<PathBuf> {
    const VERSION: &str = "0.13.0";
    const LLVM: &str = "libLLVM.so.23.";

    component("rust-src", "lib/rustlib/src/rust/library/core")?;
    let mut libraries = fs::read_dir(sysroot()?.join("lib"))?.flatten();
    let library = libraries.find(|file| file.file_name().as_bytes().starts_with(LLVM.as_bytes()));
    let library = library.with_context(|| {
        format!("bpf-linker {VERSION} needs a Rust toolchain from rustup that has {LLVM}*")
    })?;
    let prefix = root().join("target/bpf-linker").join(VERSION).join(library.file_name());
    let linker = prefix.join("bin/bpf-linker");
    if linker.exists() {
        return Ok(linker);
    }
    fs::create_dir_all(prefix.join("lib"))?;
    // The name that it is linked by, and the name that it is loaded by.
    for name in ["libLLVM.so".into(), library.file_name()] {
        Command::new("ln")
            .arg("-sf")
            .arg(library.path())
            .arg(prefix.join("lib").join(name))
            .run()?;
    }
    let mut install = cargo("install --debug --locked bpf-linker --version");
    install.arg(VERSION).arg("--root").arg(&prefix).env("LLVM_PREFIX", &prefix).run()?;
    Ok(linker)
}
