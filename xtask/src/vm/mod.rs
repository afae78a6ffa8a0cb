//! Linux 6.1 in QEMU, with no network device.

mod debian;
mod kernel;

use std::env;
use std::fs::{self, File};
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, bail, ensure};

use crate::setup;
use crate::shell::{Run, find, target};
pub use kernel::KEYRING;
use kernel::Kernel;

/// What the guest needs before it has its root.
const BOOT_MODULES: &[&str] = &["virtio_pci", "9pnet_virtio", "9p"];
/// Only to end a guest that hangs.
const TIME_LIMIT: &str = "60m";

/// Runs a command as root in the working directory. The guest sees this machine's files, and
/// cannot change them.
pub fn exec(command: &[String]) -> Result<()> {
    exec_with("", command)
}

/// The same, with these boot options added.
pub fn exec_with(options: &str, command: &[String]) -> Result<()> {
    let here = env::current_dir()?.display().to_string();
    let command = quoted(command)?;
    let job = format!("cd {} && exec {command}\n", shlex::try_quote(&here)?);
    boot(include_str!("borrowed.sh"), &["overlay"], None, options, &job)
}

/// Runs a shell script as root under Debian 12's systemd. This machine's files are at `/host`.
pub fn exec_in_debian(job: &str) -> Result<()> {
    let image = debian::image(&directory()?)?;
    let modules = ["virtio_blk", "crc32c_generic", "ext4"];
    boot(include_str!("debian.sh"), &modules, Some(&image), "", job)
}

/// The words as a line for a shell.
pub fn quoted(words: &[String]) -> Result<String> {
    Ok(shlex::try_join(words.iter().map(String::as_str))?)
}

/// Where what is downloaded is kept.
fn directory() -> Result<PathBuf> {
    ensure!(
        env::consts::ARCH == "x86_64",
        "the guest runs this machine's programs, so it needs x86-64"
    );
    setup::install(&[setup::VM])?;
    let directory = target()?.join("vm");
    fs::create_dir_all(&directory)?;
    Ok(directory.canonicalize()?)
}

/// Boots a guest whose first process runs `init.sh` and then `rest`, which sees to the job.
fn boot(rest: &str, modules: &[&str], disk: Option<&Path>, options: &str, job: &str) -> Result<()> {
    let directory = directory()?;
    let kernel = Kernel::fetch(&directory)?;
    let work = tempfile::tempdir_in(&directory)?;
    let init = [include_str!("init.sh"), rest].concat();
    let modules = [BOOT_MODULES, modules].concat();
    write_initramfs(work.path(), &kernel, &modules, &init, job)?;

    let host = "local,path=/,mount_tag=host,security_model=none,readonly=on,multidevs=remap";
    let mut qemu = qemu(&kernel, options);
    qemu.current_dir(work.path());
    qemu.args(["-initrd", "initramfs", "-virtfs", host]);
    for port in ["file:console", "stdio", "file:status"] {
        qemu.args(["-serial", port]);
    }
    if let Some(disk) = disk {
        symlink(disk, work.path().join("disk"))?;
        qemu.args(["-drive", "file=disk,format=raw,if=virtio,snapshot=on"]);
    }
    let ran = qemu.run();

    let read = |name| fs::read_to_string(work.path().join(name)).unwrap_or_default();
    match read("status").trim() {
        "0" => ran,
        "" => {
            bail!("the guest stopped before the command ended. Its console:\n{}", read("console"))
        }
        status => bail!("the command exited with {status} on Linux 6.1"),
    }
}

/// A machine that boots `kernel` with its console on the first serial port, and has no devices yet.
fn qemu(kernel: &Kernel, options: &str) -> Command {
    let mut qemu = Command::new("timeout");
    qemu.args(["--foreground", TIME_LIMIT, "qemu-system-x86_64"]);
    if has_kvm() {
        qemu.args(["-accel", "kvm", "-cpu", "host"]);
    } else {
        // Five-level paging only makes each emulated page walk longer.
        qemu.args(["-accel", "tcg,thread=multi", "-cpu", "max,la57=off"]);
    }
    let cores = std::thread::available_parallelism().map_or(2, |cores| cores.get().clamp(2, 8));
    qemu.args(["-smp", &cores.to_string(), "-m", "3G"]);
    qemu.args(["-nodefaults", "-nic", "none", "-display", "none", "-no-reboot"]);
    qemu.arg("-kernel").arg(kernel.image()).arg("-append");
    qemu.arg(format!("console=ttyS0 quiet panic=-1 mitigations=off nokaslr {options}"));
    qemu.stdin(Stdio::null());
    qemu
}

/// Some virtual machines have the device but no processor support, and a stock guest hangs there.
fn has_kvm() -> bool {
    let processor = fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
    processor.split_whitespace().any(|flag| matches!(flag, "vmx" | "svm"))
        && File::options().read(true).write(true).open("/dev/kvm").is_ok()
}

fn write_initramfs(
    work: &Path,
    kernel: &Kernel,
    modules: &[&str],
    init: &str,
    job: &str,
) -> Result<()> {
    let tree = work.join("tree");
    fs::create_dir_all(tree.join("modules"))?;
    fs::copy(find("busybox").context("busybox is missing")?, tree.join("busybox"))?;
    for (index, module) in kernel.module_files(modules)?.iter().enumerate() {
        fs::copy(module, tree.join(format!("modules/{index:02}.ko")))?;
    }
    fs::write(tree.join("init"), init)?;
    fs::write(tree.join("job"), job)?;
    let modules = kernel.modules().canonicalize()?;
    fs::write(tree.join("modules-path"), modules.as_os_str().as_encoded_bytes())?;
    let pack = "chmod +x init && find . | cpio --quiet -o -H newc -R 0:0 > ../initramfs";
    Command::new("sh").args(["-c", pack]).current_dir(tree).run()
}
