apiVersion: v1
kind: ServiceAccount
metadata:
  name: outlast-operator
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "outlast.labels" . | nindent 4 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: outlast-operator
  labels: {{- include "outlast.labels" . | nindent 4 }}
rules:
  - apiGroups: [training.outlast.dev]
    resources: [pretrainjobs, sftjobs, dpojobs]
    verbs: [get, list, watch]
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
    resources: [nodes]
    verbs: [list, watch]
  - apiGroups: [""]
    resources: [events, secrets, services]
    verbs: [create]
  - apiGroups: [networking.k8s.io]
    resources: [networkpolicies]
    verbs: [create]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: outlast-operator
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "outlast.labels" . | nindent 4 }}
rules:
  - apiGroups: [""]
    resources: [secrets]
    resourceNames: [outlast-operator-key]
    verbs: [get]
{{- range $kind := list "ClusterRole" "Role" }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}Binding
metadata:
  name: outlast-operator
  {{- if eq $kind "Role" }}
  namespace: {{ $.Release.Namespace | quote }}
  {{- end }}
  labels: {{- include "outlast.labels" $ | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: {{ $kind }}, name: outlast-operator}
subjects:
  - {kind: ServiceAccount, name: outlast-operator, namespace: {{ $.Release.Namespace | quote }}}
{{- end }}
