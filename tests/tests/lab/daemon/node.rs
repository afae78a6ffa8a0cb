//! The host's daemon and package on a Kubernetes node, whose sandboxes are not theirs.

use lab::{Lab, OTHER, Signal};

#[test]
fn a_nodes_sandboxes_are_left_alone() {
    let lab = Lab::new();
    let _echo = lab.internet.echo(OTHER.both(443));
    lab.write("/srv/prerm", include_str!("../../../../deploy/debian/prerm"));
    let remove_package = || lab.client.sh("sh /srv/prerm remove").succeeds();
    // It stands in for the node's engine, which keeps the same files.
    let mut daemon = lab.daemon("");
    lab.write("/run/egresswall/handover.sock", "");
    remove_package();
    daemon.attach("pod", &[]);
    let probe = lab.workload_probe("pod");
    lab.write("/run/egresswall/cni.sock", "");
    remove_package();

    daemon.stop(Signal::KILL);
    remove_package();
    for command in ["daemon --remove", "daemon"] {
        daemon.root(command).fails().stderr_has("Kubernetes node");
    }
    super::cannot_reach_other(&lab, &probe);

    lab.client.sh("rm /run/egresswall/cni.sock").succeeds();
    remove_package();
    super::reaches_other(&probe);
}
