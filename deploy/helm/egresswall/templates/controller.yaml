# It writes each policy's status, and opens new nodes to pods. Enforcement goes on without it.
apiVersion: apps/v1
kind: Deployment
metadata: { name: egresswall-controller, namespace: {{ .Release.Namespace }} }
spec:
  replicas: 1
  strategy: { type: Recreate }
  selector:
    matchLabels: {{ include "egresswall.labels" "controller" }}
  template:
    metadata:
      labels: {{ include "egresswall.labels" "controller" }}
    spec:
      serviceAccountName: egresswall-controller
      priorityClassName: system-cluster-critical
      imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
      nodeSelector: {{ toJson .Values.controllerNodeSelector }}
      tolerations: [{ key: egresswall.dev/not-ready, operator: Exists }]
      containers:
        - name: egresswall
          image: {{ .Values.image | quote }}
          args:
            - kubernetes
            - controller
            {{- include "egresswall.installation" . | nindent 12 }}
          resources: {{ toJson .Values.controllerResources }}
          {{- include "egresswall.unprivileged" . | nindent 10 }}
