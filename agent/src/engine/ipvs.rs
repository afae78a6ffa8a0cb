//! IPVS, the kernel's load balancer, sends a packet on without its socket, and so past our programs.

use std::path::Path;

pub const IPVS_REMEDY: &str = "its network namespace has IPVS services, and what is sent to those \
    passes no filter on a cgroup. Give it a namespace of its own, such as a container's";

/// Whether the network namespace of a process, given by its directory in `/proc`, has any.
pub fn has_ipvs_services(process: &Path) -> bool {
    /// The version, and the headings of services and of their servers.
    const HEADINGS: usize = 3;
    match std::fs::read_to_string(process.join("net/ip_vs")) {
        Ok(table) => table.lines().nth(HEADINGS).is_some(),
        // The kernel has no IPVS, or the process has ended. After any other error, it may have.
        Err(error) => !matches!(error.raw_os_error(), Some(libc::ENOENT | libc::ESRCH)),
    }
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::has_ipvs_services;

    #[test]
    fn a_table_that_cannot_be_read_may_have_services() {
        let process = tempfile::tempdir().unwrap();
        assert!(!has_ipvs_services(process.path()));

        fs::create_dir_all(process.path().join("net/ip_vs")).unwrap();

        assert!(has_ipvs_services(process.path()));
    }
}
