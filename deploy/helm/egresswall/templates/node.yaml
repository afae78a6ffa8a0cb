apiVersion: apps/v1
kind: DaemonSet
metadata: { name: egresswall, namespace: {{ .Release.Namespace }} }
spec:
  selector:
    matchLabels: {{ include "egresswall.labels" "node" }}
  updateStrategy:
    # The new pod starts beside the old one, and takes over from it.
    rollingUpdate: { maxSurge: {{ .Values.maxSurge }}, maxUnavailable: 0 }
  template:
    metadata:
      labels: {{ include "egresswall.labels" "node" }}
      {{- with .Values.metricsPort }}
      # Not a container port, which two pods on the host's network could not both have.
      annotations: { prometheus.io/scrape: "true", prometheus.io/port: "{{ . }}" }
      {{- end }}
    spec:
      terminationGracePeriodSeconds: {{ int .Values.drainSeconds }}
      serviceAccountName: egresswall-node
      priorityClassName: system-node-critical
      imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
      nodeSelector: { kubernetes.io/os: linux }
      tolerations: [{ operator: Exists }]
      # It must start without the CNI plugin that it installs.
      hostNetwork: true
      # This is how it learns the cluster's DNS server and domain.
      dnsPolicy: ClusterFirstWithHostNet
      # To reach the pods' network namespaces.
      hostPID: true
      containers:
        - name: egresswall
          image: {{ .Values.image | quote }}
          args:
            - kubernetes
            - node
            - --node=$(NODE_NAME)
            - --pod=$(POD_NAME)
            - --generation=$(GENERATION)
            {{- include "egresswall.installation" . | nindent 12 }}
            - --cni-bin={{ .Values.cni.binDirectory }}
            - --cni-config={{ .Values.cni.configDirectory }}
            - --cgroup-root={{ .Values.cgroupRoot }}
            {{- if .Values.metricsPort }}
            - --metrics-address=$(NODE_ADDRESS)
            - --metrics-port={{ .Values.metricsPort }}
            {{- end }}
          env:
            - { name: NODE_NAME, valueFrom: { fieldRef: { fieldPath: spec.nodeName } } }
            - { name: POD_NAME, valueFrom: { fieldRef: { fieldPath: metadata.name } } }
            - { name: GENERATION, valueFrom: { fieldRef: { fieldPath: "metadata.labels['pod-template-generation']" } } }
            - { name: NODE_ADDRESS, valueFrom: { fieldRef: { fieldPath: status.hostIP } } }
          readinessProbe:
            exec: { command: [egresswall, kubernetes, ready] }
            timeoutSeconds: 10
          resources: {{ toJson .Values.resources }}
          securityContext:
            readOnlyRootFilesystem: true
            seccompProfile: { type: RuntimeDefault }
            # The runtimes' own profiles forbid bpffs, and looking at another container's processes.
            appArmorProfile: { type: Unconfined }
            seLinuxOptions: { type: spc_t }
            capabilities:
              drop: [ALL]
              add:
                # The eBPF programs, the nftables table, and ICMP errors.
                - BPF
                - PERFMON
                - NET_ADMIN
                - NET_RAW
                # Entering a pod's network namespace, and taking up a running pod's sockets.
                - SYS_ADMIN
                - SYS_PTRACE
                - DAC_OVERRIDE
                # Logging a denial before the denied program can exit.
                - SYS_NICE
          volumeMounts:
            - { name: bpf, mountPath: /sys/fs/bpf }
            - { name: cgroups, mountPath: /sys/fs/cgroup }
            - { name: run, mountPath: /run/egresswall }
            - { name: state, mountPath: /var/lib/egresswall }
            - { name: cni-bin, mountPath: {{ .Values.cni.binDirectory }} }
            - { name: cni-config, mountPath: {{ .Values.cni.configDirectory }} }
            {{- if .Values.rootsConfigMap }}
            - { name: roots, mountPath: /etc/ssl/certs }
            {{- end }}
      volumes:
        - { name: bpf, hostPath: { path: /sys/fs/bpf, type: Directory } }
        - { name: cgroups, hostPath: { path: /sys/fs/cgroup, type: Directory } }
        - { name: run, hostPath: { path: /run/egresswall, type: DirectoryOrCreate } }
        - { name: state, hostPath: { path: /var/lib/egresswall, type: DirectoryOrCreate } }
        - { name: cni-bin, hostPath: { path: {{ .Values.cni.binDirectory }}, type: Directory } }
        - { name: cni-config, hostPath: { path: {{ .Values.cni.configDirectory }}, type: Directory } }
        {{- with .Values.rootsConfigMap }}
        - { name: roots, configMap: { name: {{ . }} } }
        {{- end }}
