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
          values: {{ append .Values.exemptNamespaces .Release.Namespace | toJson }}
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
        || object.spec.runtimeClassName in {{ toJson .Values.runtimeClasses }}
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
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata: { name: egresswall }
spec:
  policyName: egresswall
  validationActions: [Deny]
  # Each EgressPolicy in the pod's namespace.
  paramRef: { selector: {}, parameterNotFoundAction: Allow }
{{- range list "egresswall-node" "egresswall-controller" "egresswall-static-pods" }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata: { name: {{ . }} }
spec: { policyName: {{ . }}, validationActions: [Deny] }
{{- end }}
---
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
      expression: request.userInfo.username == 'system:serviceaccount:{{ .Release.Namespace }}:egresswall-node'
  validations:
    - expression: >-
        object.spec.nodeName in request.userInfo.extra['authentication.kubernetes.io/node-name']
        && object.metadata.?labels == oldObject.metadata.?labels
        && object.metadata.?annotations == oldObject.metadata.?annotations
      message: egresswall may change only the status of pods on its own node.
---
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
      expression: request.userInfo.username == 'system:serviceaccount:{{ .Release.Namespace }}:egresswall-controller'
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
