{{- range list "node" "cni" "controller" }}
---
apiVersion: v1
kind: ServiceAccount
metadata: { name: egresswall-{{ . }}, namespace: {{ $.Release.Namespace }} }
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: { name: egresswall-{{ . }} }
roleRef: { apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: egresswall-{{ . }} }
subjects: [{ kind: ServiceAccount, name: egresswall-{{ . }}, namespace: {{ $.Release.Namespace }} }]
{{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: { name: egresswall-node }
rules:
  - { apiGroups: [egresswall.dev], resources: [egresspolicies], verbs: [list, watch] }
  - { apiGroups: [""], resources: [pods], verbs: [get, list, watch] }
  # An admission policy holds this to the node's own pods.
  - { apiGroups: [""], resources: [pods/status], verbs: [patch] }
  - { apiGroups: [""], resources: [events], verbs: [create] }
---
# The CNI plugin uses this while its node has no engine, to let unselected pods start.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: { name: egresswall-cni }
rules:
  - { apiGroups: [egresswall.dev], resources: [egresspolicies], verbs: [list] }
  - { apiGroups: [""], resources: [pods], verbs: [get] }
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: { name: egresswall-controller }
rules:
  - { apiGroups: [egresswall.dev], resources: [egresspolicies], verbs: [list, watch] }
  - { apiGroups: [egresswall.dev], resources: [egresspolicies/status], verbs: [update] }
  - { apiGroups: [""], resources: [pods], verbs: [list, watch] }
  # To remove the taint egresswall.dev/not-ready.
  - { apiGroups: [""], resources: [nodes], verbs: [get, list, watch, patch] }
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: { name: egresswall-node, namespace: {{ .Release.Namespace }} }
rules:
  # To tell an uninstall from an upgrade.
  - { apiGroups: [apps], resources: [daemonsets], resourceNames: [egresswall], verbs: [get] }
  - { apiGroups: [""], resources: [serviceaccounts/token], resourceNames: [egresswall-cni], verbs: [create] }
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: { name: egresswall-node, namespace: {{ .Release.Namespace }} }
roleRef: { apiGroup: rbac.authorization.k8s.io, kind: Role, name: egresswall-node }
subjects: [{ kind: ServiceAccount, name: egresswall-node, namespace: {{ .Release.Namespace }} }]
