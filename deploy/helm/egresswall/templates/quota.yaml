# Some clusters, such as GKE, start no pod of these classes in a namespace that lacks a quota for them.
apiVersion: v1
kind: ResourceQuota
metadata: { name: egresswall, namespace: {{ .Release.Namespace }} }
spec:
  hard: { pods: 1G }
  scopeSelector:
    matchExpressions:
      - { scopeName: PriorityClass, operator: In, values: [system-node-critical, system-cluster-critical] }
