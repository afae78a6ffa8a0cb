# Made from the Helm chart by `cargo xtask manifest`. Replace the image with your registry's.
apiVersion: v1
kind: Namespace
metadata:
  name: egresswall
  labels: { pod-security.kubernetes.io/enforce: privileged }
---
# Source: egresswall/crds/egresspolicy.yaml
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: egresspolicies.egresswall.dev
spec:
  group: egresswall.dev
  scope: Namespaced
  names: { kind: EgressPolicy, singular: egresspolicy, plural: egresspolicies }
  versions:
    - name: v1alpha1
      served: true
      storage: true
      subresources: { status: {} }
      additionalPrinterColumns:
        - { name: Valid, type: string, jsonPath: '.status.conditions[?(@.type=="Valid")].status' }
        - { name: Enforced, type: string, jsonPath: '.status.conditions[?(@.type=="Enforced")].status' }
        - { name: Reason, type: string, jsonPath: '.status.conditions[?(@.type=="Enforced")].reason' }
        - { name: Age, type: date, jsonPath: .metadata.creationTimestamp }
      schema:
        openAPIV3Schema:
          description: Confines the selected pods to a list of names.
          type: object
          required: [spec]
          properties:
            spec:
              type: object
              required: [podSelector]
              # An unknown key has to reach egresswall, which reports it. Pruning would drop it in silence.
              x-kubernetes-preserve-unknown-fields: true
              properties:
                podSelector:
                  description: The pods of this namespace that it applies to. {} selects all.
                  type: object
                  x-kubernetes-preserve-unknown-fields: true
                  properties:
                    matchLabels:
                      type: object
                      additionalProperties: { type: string }
                    matchExpressions:
                      type: array
                      items:
                        type: object
                        required: [key, operator]
                        properties:
                          key: { type: string }
                          operator: { type: string, enum: [In, NotIn, Exists, DoesNotExist] }
                          values: { type: array, items: { type: string } }
                presets:
                  description: Built-in lists of rules, such as github or npm.
                  type: array
                  items: { type: string }
                mode:
                  description: With audit, denials are reported and nothing is blocked.
                  type: string
                  enum: [enforce, audit]
                network:
                  description: As the [network] table of a policy file, with allow, deny and decrypt_all.
                  type: object
                  x-kubernetes-preserve-unknown-fields: true
            status:
              type: object
              x-kubernetes-preserve-unknown-fields: true

---
# Source: egresswall/templates/quota.yaml
# Some clusters, such as GKE, start no pod of these classes in a namespace that lacks a quota for them.
apiVersion: v1
kind: ResourceQuota
metadata: { name: egresswall, namespace: egresswall }
spec:
  hard: { pods: 1G }
  scopeSelector:
    matchExpressions:
      - { scopeName: PriorityClass, operator: In, values: [system-node-critical, system-cluster-critical] }

---
# Source: egresswall/templates/rbac.yaml
apiVersion: v1
kind: ServiceAccount
metadata: { name: egresswall-node, namespace: egresswall }
---
# Source: egresswall/templates/rbac.yaml
apiVersion: v1
kind: ServiceAccount
metadata: { name: egresswall-cni, namespace: egresswall }
---
# Source: egresswall/templates/rbac.yaml
apiVersion: v1
kind: ServiceAccount
metadata: { name: egresswall-controller, namespace: egresswall }
---
# Source: egresswall/templates/rbac.yaml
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
# Source: egresswall/templates/rbac.yaml
# The CNI plugin uses this while its node has no engine, to let unselected pods start.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: { name: egresswall-cni }
rules:
  - { apiGroups: [egresswall.dev], resources: [egresspolicies], verbs: [list] }
  - { apiGroups: [""], resources: [pods], verbs: [get] }
---
# Source: egresswall/templates/rbac.yaml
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
# Source: egresswall/templates/rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: { name: egresswall-node }
roleRef: { apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: egresswall-node }
subjects: [{ kind: ServiceAccount, name: egresswall-node, namespace: egresswall }]
---
# Source: egresswall/templates/rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: { name: egresswall-cni }
roleRef: { apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: egresswall-cni }
subjects: [{ kind: ServiceAccount, name: egresswall-cni, namespace: egresswall }]
---
# Source: egresswall/templates/rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: { name: egresswall-controller }
roleRef: { apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: egresswall-controller }
subjects: [{ kind: ServiceAccount, name: egresswall-controller, namespace: egresswall }]
---
# Source: egresswall/templates/rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: { name: egresswall-node, namespace: egresswall }
rules:
  # To tell an uninstall from an upgrade.
  - { apiGroups: [apps], resources: [daemonsets], resourceNames: [egresswall], verbs: [get] }
  - { apiGroups: [""], resources: [serviceaccounts/token], resourceNames: [egresswall-cni], verbs: [create] }
---
# Source: egresswall/templates/rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: { name: egresswall-node, namespace: egresswall }
roleRef: { apiGroup: rbac.authorization.k8s.io, kind: Role, name: egresswall-node }
subjects: [{ kind: ServiceAccount, name: egresswall-node, namespace: egresswall }]

---
# Source: egresswall/templates/node.yaml
apiVersion: apps/v1
kind: DaemonSet
metadata: { name: egresswall, namespace: egresswall }
spec:
  selector:
    matchLabels: { app.kubernetes.io/name: egresswall, app.kubernetes.io/component: egresswall-node }
  updateStrategy:
    # The new pod starts beside the old one, and takes over from it.
    rollingUpdate: { maxSurge: 10%, maxUnavailable: 0 }
  template:
    metadata:
      labels: { app.kubernetes.io/name: egresswall, app.kubernetes.io/component: egresswall-node }
      # Not a container port, which two pods on the host's network could not both have.
      annotations: { prometheus.io/scrape: "true", prometheus.io/port: "9464" }
    spec:
      terminationGracePeriodSeconds: 86400
      serviceAccountName: egresswall-node
      priorityClassName: system-node-critical
      imagePullSecrets: []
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
          image: "egresswall:0.4.0"
          args:
            - kubernetes
            - node
            - --node=$(NODE_NAME)
            - --pod=$(POD_NAME)
            - --generation=$(GENERATION)
            - --namespace=egresswall
            - --exempt=kube-system
            - --cni-bin=/opt/cni/bin
            - --cni-config=/etc/cni/net.d
            - --cgroup-root=/
            - --metrics-address=$(NODE_ADDRESS)
            - --metrics-port=9464
          env:
            - { name: NODE_NAME, valueFrom: { fieldRef: { fieldPath: spec.nodeName } } }
            - { name: POD_NAME, valueFrom: { fieldRef: { fieldPath: metadata.name } } }
            - { name: GENERATION, valueFrom: { fieldRef: { fieldPath: "metadata.labels['pod-template-generation']" } } }
            - { name: NODE_ADDRESS, valueFrom: { fieldRef: { fieldPath: status.hostIP } } }
          readinessProbe:
            exec: { command: [egresswall, kubernetes, ready] }
            timeoutSeconds: 10
          resources: {"requests":{"cpu":"50m","memory":"128Mi"}}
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
            - { name: cni-bin, mountPath: /opt/cni/bin }
            - { name: cni-config, mountPath: /etc/cni/net.d }
      volumes:
        - { name: bpf, hostPath: { path: /sys/fs/bpf, type: Directory } }
        - { name: cgroups, hostPath: { path: /sys/fs/cgroup, type: Directory } }
        - { name: run, hostPath: { path: /run/egresswall, type: DirectoryOrCreate } }
        - { name: state, hostPath: { path: /var/lib/egresswall, type: DirectoryOrCreate } }
        - { name: cni-bin, hostPath: { path: /opt/cni/bin, type: Directory } }
        - { name: cni-config, hostPath: { path: /etc/cni/net.d, type: Directory } }

---
# Source: egresswall/templates/controller.yaml
# It writes each policy's status, and opens new nodes to pods. Enforcement goes on without it.
apiVersion: apps/v1
kind: Deployment
metadata: { name: egresswall-controller, namespace: egresswall }
spec:
  replicas: 1
  strategy: { type: Recreate }
  selector:
    matchLabels: { app.kubernetes.io/name: egresswall, app.kubernetes.io/component: egresswall-controller }
  template:
    metadata:
      labels: { app.kubernetes.io/name: egresswall, app.kubernetes.io/component: egresswall-controller }
    spec:
      serviceAccountName: egresswall-controller
      priorityClassName: system-cluster-critical
      imagePullSecrets: []
      nodeSelector: {"kubernetes.io/os":"linux"}
      tolerations: [{ key: egresswall.dev/not-ready, operator: Exists }]
      containers:
        - name: egresswall
          image: "egresswall:0.4.0"
          args:
            - kubernetes
            - controller
            - --namespace=egresswall
            - --exempt=kube-system
          resources: {"requests":{"cpu":"10m","memory":"32Mi"}}
          securityContext:
            runAsNonRoot: true
            runAsUser: 65534
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
            seccompProfile: { type: RuntimeDefault }

---
# Source: egresswall/templates/admission.yaml
# Refuses a selected pod that could get round the firewall. The CNI plugin checks the same, but is
# never called for a pod on the host's network, for an ephemeral container, or when labels change.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata: { name: egresswall }
spec:
  failurePolicy: Fail
  paramKind: { apiVersion: egresswall.dev/v1alpha1, kind: EgressPolicy }
  matchConstraints:
    namespaceSelector:
      matchExpressions:
        - key: kubernetes.io/metadata.name
          operator: NotIn
          values: ["kube-system","egresswall"]
    resourceRules:
      - { apiGroups: [""], apiVersions: [v1], operations: [CREATE, UPDATE], resources: [pods, pods/ephemeralcontainers] }
  matchConditions:
    - name: could-matter
      expression: >-
        oldObject == null || object.metadata.?labels != oldObject.metadata.?labels
        || object.spec.?ephemeralContainers != oldObject.spec.?ephemeralContainers
        || !has(object.spec.nodeName) && object.spec.?tolerations != oldObject.spec.?tolerations
    # A static pod runs whether or not its copy is admitted, and its node has to see that copy.
    - name: not-static
      expression: "!request.userInfo.username.startsWith('system:node:')"
  variables:
    - name: labels
      expression: object.metadata.?labels.orValue({})
    # After an invalid edit, the nodes go on with the last valid one.
    - name: specs
      expression: "[dyn(params.spec)] + (params.?status.?lastValid.hasValue() ? [dyn(params.status.lastValid.spec)] : [])"
    - name: selected
      expression: >-
        variables.specs.exists(spec, spec.?mode.orValue('') != 'audit'
          && spec.podSelector.all(key, key in ['matchLabels', 'matchExpressions'])
          && (!has(spec.podSelector.matchLabels) || spec.podSelector.matchLabels.all(key,
            key in variables.labels && variables.labels[key] == spec.podSelector.matchLabels[key]))
          && spec.podSelector.?matchExpressions.orValue([]).all(term,
            (term.key in variables.labels && (term.operator in ['Exists', 'DoesNotExist']
              || variables.labels[term.key] in term.?values.orValue([])))
            == (term.operator in ['In', 'Exists'])))
    - name: containers
      expression: >-
        dyn(object.spec.containers) + dyn(object.spec).?initContainers.orValue([])
        + dyn(object.spec).?ephemeralContainers.orValue([])
  validations:
    - expression: >-
        !variables.selected || !(object.spec.?hostNetwork.orValue(false)
        || object.spec.?hostPID.orValue(false) || object.spec.?hostIPC.orValue(false))
      message: An EgressPolicy selects this pod, so it cannot have hostNetwork, hostPID or hostIPC.
    - expression: "!variables.selected || !object.spec.?volumes.orValue([]).exists(volume, has(volume.hostPath))"
      message: An EgressPolicy selects this pod, so it cannot have a hostPath volume.
    - expression: >-
        !variables.selected || !has(object.spec.runtimeClassName)
        || object.spec.runtimeClassName in []
      message: An EgressPolicy selects this pod, so its RuntimeClass has to be in the chart's runtimeClasses.
    - expression: >-
        !variables.selected || variables.containers.all(container,
          !container.?securityContext.?privileged.orValue(false)
          && container.?securityContext.?capabilities.?add.orValue([]).all(name, name.matches(
            '(?i)^(CAP_)?(AUDIT_WRITE|CHOWN|DAC_OVERRIDE|FOWNER|FSETID|KILL|MKNOD|NET_BIND_SERVICE|SETFCAP|SETGID|SETPCAP|SETUID|SYS_CHROOT|IPC_LOCK|SYS_NICE|SYS_RESOURCE)$')))
      message: >-
        An EgressPolicy selects this pod, so no container can be privileged, or add a capability beyond
        Pod Security's baseline, IPC_LOCK, SYS_NICE and SYS_RESOURCE.
    - expression: >-
        !variables.selected || variables.containers.all(container,
          container.?securityContext.?capabilities.?drop.orValue([]).exists(name, name.matches('(?i)^(ALL|NET_RAW)$')))
      message: An EgressPolicy selects this pod, so each container needs NET_RAW or ALL in securityContext.capabilities.drop.
    # A DaemonSet often has to tolerate every taint, and a pod that has a node is past them.
    - expression: >-
        !variables.selected || has(object.spec.nodeName)
        || object.metadata.?ownerReferences.orValue([]).exists(owner, owner.kind == 'DaemonSet')
        || !object.spec.?tolerations.orValue([]).exists(toleration,
          toleration.?key.orValue('') in ['', 'egresswall.dev/not-ready']
          && toleration.?effect.orValue('') in ['', 'NoSchedule'])
      message: >-
        An EgressPolicy selects this pod, so it cannot tolerate the taint egresswall.dev/not-ready, which
        keeps it off a node that cannot guard it yet. Give each toleration the key of another taint.
---
# Source: egresswall/templates/admission.yaml
# RBAC cannot tie an account to one node, and a pod's status is a way to its labels.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata: { name: egresswall-node }
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - { apiGroups: [""], apiVersions: [v1], operations: [UPDATE], resources: [pods/status] }
  matchConditions:
    - name: ours
      expression: request.userInfo.username == 'system:serviceaccount:egresswall:egresswall-node'
  validations:
    - expression: >-
        object.spec.nodeName in request.userInfo.extra['authentication.kubernetes.io/node-name']
        && object.metadata.?labels == oldObject.metadata.?labels
        && object.metadata.?annotations == oldObject.metadata.?annotations
      message: egresswall may change only the status of pods on its own node.
---
# Source: egresswall/templates/admission.yaml
# Nor can RBAC tie an account to one taint.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata: { name: egresswall-controller }
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - { apiGroups: [""], apiVersions: [v1], operations: [UPDATE], resources: [nodes] }
  matchConditions:
    - name: ours
      expression: request.userInfo.username == 'system:serviceaccount:egresswall:egresswall-controller'
  validations:
    - expression: >-
        object.?spec.?taints.orValue([])
          == oldObject.?spec.?taints.orValue([]).filter(taint, taint.key != 'egresswall.dev/not-ready')
        && object.?spec.?unschedulable == oldObject.?spec.?unschedulable
        && object.metadata.?labels == oldObject.metadata.?labels
        && object.metadata.?annotations == oldObject.metadata.?annotations
        && object.metadata.?ownerReferences == oldObject.metadata.?ownerReferences
        && object.metadata.?finalizers == oldObject.metadata.?finalizers
      message: egresswall may only remove its own taint from a node.
---
# Source: egresswall/templates/admission.yaml
# The annotation says which cgroup a static pod has, so a false one would claim another pod's.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata: { name: egresswall-static-pods }
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - { apiGroups: [""], apiVersions: [v1], operations: [CREATE], resources: [pods] }
  validations:
    - expression: >-
        !('kubernetes.io/config.mirror' in object.metadata.?annotations.orValue({}))
        || request.userInfo.username.startsWith('system:node:')
      message: Only a node may make a pod with the annotation kubernetes.io/config.mirror.

---
# Source: egresswall/templates/admission.yaml
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata: { name: egresswall }
spec:
  policyName: egresswall
  validationActions: [Deny]
  # Each EgressPolicy in the pod's namespace.
  paramRef: { selector: {}, parameterNotFoundAction: Allow }
---
# Source: egresswall/templates/admission.yaml
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata: { name: egresswall-node }
spec: { policyName: egresswall-node, validationActions: [Deny] }
---
# Source: egresswall/templates/admission.yaml
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata: { name: egresswall-controller }
spec: { policyName: egresswall-controller, validationActions: [Deny] }
---
# Source: egresswall/templates/admission.yaml
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata: { name: egresswall-static-pods }
spec: { policyName: egresswall-static-pods, validationActions: [Deny] }
