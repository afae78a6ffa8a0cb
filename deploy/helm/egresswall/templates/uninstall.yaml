# A node clears up only if the API server tells it that the DaemonSet is being deleted. So that goes
# first, while the nodes may still ask.
{{- $hook := `{ helm.sh/hook: pre-delete, helm.sh/hook-delete-policy: "before-hook-creation,hook-succeeded" }` }}
apiVersion: v1
kind: ServiceAccount
metadata: { name: egresswall-uninstall, namespace: {{ .Release.Namespace }}, annotations: {{ $hook }} }
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: { name: egresswall-uninstall, namespace: {{ .Release.Namespace }}, annotations: {{ $hook }} }
rules:
  - { apiGroups: [apps], resources: [daemonsets], resourceNames: [egresswall], verbs: [get, delete] }
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: { name: egresswall-uninstall, namespace: {{ .Release.Namespace }}, annotations: {{ $hook }} }
roleRef: { apiGroup: rbac.authorization.k8s.io, kind: Role, name: egresswall-uninstall }
subjects: [{ kind: ServiceAccount, name: egresswall-uninstall, namespace: {{ .Release.Namespace }} }]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: { name: egresswall-uninstall, annotations: {{ $hook }} }
rules:
  # To remove the taint egresswall.dev/not-ready.
  - { apiGroups: [""], resources: [nodes], verbs: [get, list, patch] }
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: { name: egresswall-uninstall, annotations: {{ $hook }} }
roleRef: { apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: egresswall-uninstall }
subjects: [{ kind: ServiceAccount, name: egresswall-uninstall, namespace: {{ .Release.Namespace }} }]
---
apiVersion: batch/v1
kind: Job
metadata: { name: egresswall-uninstall, namespace: {{ .Release.Namespace }}, annotations: {{ $hook }} }
spec:
  template:
    spec:
      serviceAccountName: egresswall-uninstall
      restartPolicy: OnFailure
      # It must start even where the CNI plugin is broken.
      hostNetwork: true
      imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
      nodeSelector: {{ toJson .Values.controllerNodeSelector }}
      tolerations: [{ key: egresswall.dev/not-ready, operator: Exists }]
      containers:
        - name: egresswall
          image: {{ .Values.image | quote }}
          args: [kubernetes, uninstall, --namespace={{ .Release.Namespace }}]
          {{- include "egresswall.unprivileged" . | nindent 10 }}
