{{- $group := "admissionregistration.k8s.io" }}
{{- $version := "" }}
{{- range list "v1beta1" "v1" }}
{{- if $.Capabilities.APIVersions.Has (printf "%s/%s/MutatingAdmissionPolicy" $group .) }}{{ $version = . }}{{ end }}
{{- end }}
{{- if and .Values.taintNewNodes $version }}
# Keeps pods off a new node until it has the CNI plugin. The controller then removes the taint.
apiVersion: {{ $group }}/{{ $version }}
kind: MutatingAdmissionPolicy
metadata: { name: egresswall }
spec:
  failurePolicy: Fail
  reinvocationPolicy: Never
  matchConstraints:
    objectSelector: { matchLabels: { kubernetes.io/os: linux } }
    resourceRules:
      - { apiGroups: [""], apiVersions: [v1], operations: [CREATE], resources: [nodes] }
  matchConditions:
    - name: untainted
      expression: "!object.?spec.?taints.orValue([]).exists(taint, taint.key == 'egresswall.dev/not-ready')"
  mutations:
    - patchType: JSONPatch
      jsonPatch:
        expression: >-
          (object.?spec.?taints.hasValue() ? [] : [JSONPatch{op: 'add', path: '/spec/taints', value: []}])
          + [JSONPatch{op: 'add', path: '/spec/taints/-', value: {'key': 'egresswall.dev/not-ready', 'effect': 'NoSchedule'}}]
---
apiVersion: {{ $group }}/{{ $version }}
kind: MutatingAdmissionPolicyBinding
metadata: { name: egresswall }
spec: { policyName: egresswall }
{{- end }}
