{{- define "outlast.jobRules" -}}
# A finished job is deleted once its time to live is over.
- apiGroups: [training.outlast.dev]
  resources: [pretrainjobs, sftjobs, dpojobs]
  verbs: [get, list, watch, delete]
# The operator adds no finalizer, but blockOwnerDeletion on a child needs this right.
- apiGroups: [training.outlast.dev]
  resources:
    {{- range list "pretrainjobs" "sftjobs" "dpojobs" }}
    - {{ . }}/status
    - {{ . }}/finalizers
    {{- end }}
  verbs: [update]
- apiGroups: [""]
  resources: [pods]
  verbs: [list, watch, create, delete]
- apiGroups: [""]
  resources: [events, secrets, services]
  verbs: [create]
- apiGroups: [networking.k8s.io]
  resources: [networkpolicies]
  verbs: [create]
- apiGroups: [scheduling.volcano.sh, scheduling.x-k8s.io]
  resources: [podgroups]
  verbs: [create]
{{- end -}}

{{- define "outlast.keyRules" -}}
- {apiGroups: [""], resources: [secrets], resourceNames: [outlast-operator-key], verbs: [get]}
# The operator makes its key, and this right cannot be limited to a name.
- {apiGroups: [""], resources: [secrets], verbs: [create]}
{{- end -}}

{{- /* A role of the operator's and its binding: in one namespace or, without one, in all. */ -}}
{{- define "outlast.grant" -}}
{{- $kind := empty .namespace | ternary "ClusterRole" "Role" }}
{{- $metadata := dict "name" .name "labels" (include "outlast.labels" .root | fromYaml) }}
{{- with .namespace }}{{ $_ := set $metadata "namespace" . }}{{ end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}
metadata: {{- toYaml $metadata | nindent 2 }}
rules: {{- .rules | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}Binding
metadata: {{- toYaml $metadata | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: {{ $kind }}, name: {{ .name }}}
subjects:
  - {kind: ServiceAccount, name: outlast-operator, namespace: {{ .root.Release.Namespace | quote }}}
{{- end -}}

apiVersion: v1
kind: ServiceAccount
metadata:
  name: outlast-operator
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "outlast.labels" . | nindent 4 }}

{{- $key := include "outlast.keyRules" . }}
{{- include "outlast.grant" (dict "root" . "name" "outlast-operator" "namespace" .Release.Namespace "rules" $key) }}

{{- $jobs := include "outlast.jobRules" . }}
{{- range .Values.watchedNamespaces }}
{{- include "outlast.grant" (dict "root" $ "name" "outlast-operator-jobs" "namespace" . "rules" $jobs) }}
{{- end }}

{{- $everywhere := "- {apiGroups: [''], resources: [nodes], verbs: [list, watch]}" }}
{{- if not .Values.watchedNamespaces }}
{{- $everywhere = printf "%s\n%s" $everywhere $jobs }}
{{- end }}
{{- include "outlast.grant" (dict "root" . "name" "outlast-operator" "rules" $everywhere) }}
