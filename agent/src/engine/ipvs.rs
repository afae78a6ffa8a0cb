//! IPVS, the kernel's load balancer, sends a packet on without its socket, and so past our programs.

use std::path::Path;

pub const IPVS_REMEDY: &str = "its network namespace has IPVS services, and what is sent to those \
    passes no filter on a cgroup. Give it a namespace of its own, such as a container's";

/// Whether the network namespace of a process, given by its directory in `/proc`, has any.
pub fn has_ipvs_services(process: &Path) -> bool {
    /// The version, and the headings of services and of their servers.
    const HEADINGS: usize = 3;
    let table = std::fs::read_to_string(process.join("net/ip_vs"));
    table.is_ok_and(|table| table.lines().nth(HEADINGS).is_some())
}
