//! Guards pods: an engine on each node, a CNI plugin that holds a pod until it is guarded, and a
//! controller that reports on each EgressPolicy.

mod api;
mod arrivals;
mod cgroups;
mod controller;
mod guards;
mod handover;
mod install;
mod journal;
mod linger;
mod node;
mod object;
mod plugin;
mod pod;
mod policies;
mod readiness;
mod reports;
mod resolver;
mod service;
#[cfg(test)]
mod tests;

pub use controller::{control, uninstall};
pub use plugin::plugin;
pub use readiness::check_ready;
pub use service::{NodeOptions, serve_node};

use serde::{Deserialize, Serialize};

/// What all parts of one installation agree on.
#[derive(Clone, Debug, Default, Serialize, Deserialize, clap::Args)]
pub struct Installation {
    /// The namespace that egresswall runs in, whose pods are never guarded
    #[arg(long)]
    namespace: String,

    /// Another namespace whose pods are never guarded
    #[arg(long, value_name = "NAMESPACE")]
    exempt: Vec<String>,

    /// A RuntimeClass whose containers use the node's own network stack
    #[arg(long = "runtime-class", value_name = "NAME")]
    runtime_classes: Vec<String>,
}

impl Installation {
    fn exempts(&self, namespace: &str) -> bool {
        self.namespace == namespace || self.exempt.iter().any(|exempt| exempt == namespace)
    }
}

/// The name of the DaemonSet, and of the CNI plugin.
const NAME: &str = "egresswall";
