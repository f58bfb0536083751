{{- /*
Helm makes the jobs, so the pod may only read them. They are suspended, so they get no pod and
their locations are never opened. All but the pod, whose log is the result, go after the test.
All have one name, since `helm test --logs` asks for a pod by the name of each.
*/ -}}
{{- define "outlast.testMetadata" -}}
name: outlast-test
namespace: {{ .namespace | quote }}
labels: {app.kubernetes.io/name: outlast-test}
annotations:
  helm.sh/hook: test
  helm.sh/hook-weight: {{ .pod | ternary "1" "0" | quote }}
  helm.sh/hook-delete-policy: before-hook-creation{{ if not .pod }},hook-succeeded,hook-failed{{ end }}
{{- end -}}

{{- $home := .Release.Namespace }}
{{- $watched := .Values.watchedNamespaces | default (list $home) }}
apiVersion: v1
kind: ServiceAccount
metadata: {{- include "outlast.testMetadata" (dict "namespace" $home "pod" false) | nindent 2 }}

{{- range $namespace := append $watched $home | uniq }}
{{- $metadata := include "outlast.testMetadata" (dict "namespace" $namespace "pod" false) }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {{- $metadata | nindent 2 }}
rules:
  {{- if eq $namespace $home }}
  - {apiGroups: [apps], resources: [deployments], resourceNames: [outlast-operator], verbs: [get]}
  {{- end }}
  {{- if has $namespace $watched }}
  - apiGroups: [training.outlast.dev]
    resources: [pretrainjobs, sftjobs, dpojobs]
    resourceNames: [outlast-test]
    verbs: [get]
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {{- $metadata | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: outlast-test}
subjects:
  - {kind: ServiceAccount, name: outlast-test, namespace: {{ $home | quote }}}
{{- if has $namespace $watched }}
{{- range list "PretrainJob" "SFTJob" "DPOJob" }}
---
apiVersion: training.outlast.dev/v1alpha1
kind: {{ . }}
metadata: {{- $metadata | nindent 2 }}
spec:
  suspend: true
  model: {preset: tiny}
  data: {sources: [{uri: "s3://outlast-test.invalid/data"}]}
  training: {steps: 1}
  output: s3://outlast-test.invalid/{{ lower . }}
{{- end }}
{{- end }}
{{- end }}
---
apiVersion: v1
kind: Pod
metadata: {{- include "outlast.testMetadata" (dict "namespace" $home "pod" true) | nindent 2 }}
spec:
  restartPolicy: Never
  serviceAccountName: outlast-test
  {{- include "outlast.podSettings" . | nindent 2 }}
  tolerations: {{ toJson .Values.operator.tolerations }}
  containers:
    - name: test
      command: [python, -m, outlast_operator.installation_check]
      args: {{ prepend $watched $home | toJson }}
      {{- include "outlast.containerSettings" . | nindent 6 }}
