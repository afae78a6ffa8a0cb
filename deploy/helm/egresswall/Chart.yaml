apiVersion: v2
name: egresswall
description: An egress firewall for AI agents
version: 0.4.0
appVersion: 0.4.0
# For validating admission policies, and tokens that are bound to a node.
kubeVersion: ">=1.31.0-0"
