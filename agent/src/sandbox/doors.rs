//! What this kernel offers to close each way out of the sandbox.

use nix::sys::wait::{WaitStatus, waitpid};
use rustix::mount::{MountFlags, mount};

use super::landlock::{CLOSES_UNIX_SOCKETS, OLDEST_USABLE, SCOPES_SIGNALS};
use super::sys;

pub(super) const NAMESPACE_REMEDY: &str = "allow user namespaces: the sysctls \
    user.max_user_namespaces and kernel.unprivileged_userns_clone must not be 0, on Ubuntu egresswall \
    needs the AppArmor profile that its Debian package installs, and a container must not mask /proc";
pub(super) const LANDLOCK_REMEDY: &str = "this kernel has no usable Landlock; use Linux 6.1 or later with `landlock` in the `lsm=` boot option";
pub(super) const UNIX_CAUSE: &str = "this kernel cannot tell a sandbox's Unix sockets from others";
pub(super) const UNIX_REMEDY: &str =
    "use Linux 7.1 or later, or add `bpf` to the `lsm=` boot option";

pub struct Door {
    pub name: &'static str,
    /// What closes it here, or the remedy if `run` cannot start.
    pub state: Result<String, String>,
}

/// True where Landlock cannot close outside Unix sockets, so that the engine should.
pub fn needs_unix_guard() -> bool {
    sys::landlock_version() < CLOSES_UNIX_SOCKETS
}

/// Probes this host. Call it while the process has one thread.
pub fn doors(has_bpf_lsm: bool) -> Vec<Door> {
    let version = sys::landlock_version();
    let namespaces = namespaces_work().ok_or(NAMESPACE_REMEDY);
    let landlock = (version >= OLDEST_USABLE).ok_or(LANDLOCK_REMEDY);
    let seccomp = match rustix::thread::secure_computing_mode() {
        Ok(_) => Ok(()),
        Err(_) => Err("this kernel has no seccomp; use one built with CONFIG_SECCOMP_FILTER"),
    };
    let sockets = if !needs_unix_guard() {
        format!("Landlock {version}")
    } else if has_bpf_lsm {
        "a BPF security module".to_owned()
    } else {
        format!(
            "seccomp, so a command cannot listen on one, nor start an inner `run`; for those, {UNIX_REMEDY}"
        )
    };
    let processes = if version >= SCOPES_SIGNALS {
        "a PID namespace and Landlock"
    } else {
        "a PID namespace; before Linux 6.12, signals still reach the caller's process group"
    };
    let files = format!("read-only mounts and Landlock {version}");
    [
        ("files", namespaces.and(landlock), &*files),
        ("outside Unix sockets", seccomp, &sockets),
        ("outside processes", namespaces, processes),
        ("setuid programs", namespaces, "no capabilities, no_new_privs and nosuid mounts"),
        (
            "cgroup moves",
            namespaces.and(seccomp),
            "a cgroup namespace, read-only mounts and seccomp",
        ),
        ("terminal injection", seccomp, "seccomp"),
        ("other socket families", seccomp, "seccomp"),
        ("inherited sockets", Ok(()), "closed at start"),
    ]
    .map(|(name, needs, means)| Door {
        name,
        state: needs.map(|()| means.to_owned()).map_err(str::to_owned),
    })
    .into()
}

/// AppArmor and container runtimes allow the namespaces and then refuse the mount, so try both.
fn namespaces_work() -> bool {
    match sys::fork_into_namespaces() {
        Ok(Some(child)) => matches!(waitpid(child, None), Ok(WaitStatus::Exited(_, 0))),
        Ok(None) => sys::exit(
            mount("proc", "/proc", "proc", super::mounts::INERT | MountFlags::NOEXEC, None)
                .is_err()
                .into(),
        ),
        Err(_) => false,
    }
}
