# `cargo xtask image` builds it. Push it to a registry that the nodes can reach.
image: egresswall:0.4.0
imagePullSecrets: []

# For the controller and the uninstall job. Add kubernetes.io/arch if the image lacks a node's.
controllerNodeSelector: { kubernetes.io/os: linux }

# Pods here are never guarded, nor those in the release's own namespace. Your list replaces this one,
# so name kube-system in it, unless policies are to apply there.
exemptNamespaces: [kube-system]

# The RuntimeClasses that a selected pod may use. List only those whose containers use the node's
# network stack: gVisor and Kata do not.
runtimeClasses: []

cni:
  binDirectory: /opt/cni/bin
  configDirectory: /etc/cni/net.d

# kubelet's cgroupRoot.
cgroupRoot: /

# On each node's own address. 0 turns it off.
metricsPort: 9464

# A ConfigMap whose key ca-certificates.crt replaces the roots by which HTTP rules trust servers.
rootsConfigMap: ""

# How many nodes are upgraded at one time.
maxSurge: 10%

# How long a replaced pod may stay, to finish the connections that go through its relay.
drainSeconds: 86400

# Give new nodes the taint egresswall.dev/not-ready, if the cluster has MutatingAdmissionPolicy.
taintNewNodes: true

# A memory limit would let one pod's events end the resolver of all.
resources:
  requests: { cpu: 50m, memory: 128Mi }
controllerResources:
  requests: { cpu: 10m, memory: 32Mi }
