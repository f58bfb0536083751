{{- $kinds := list "pretrainjobs" "sftjobs" "dpojobs" -}}
{{- range $role := list "view" "edit" }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: outlast-{{ $role }}
  labels:
    {{- include "outlast.labels" $ | nindent 4 }}
    {{- /* Kubernetes itself adds view to edit, and edit to admin. */}}
    rbac.authorization.k8s.io/aggregate-to-{{ $role }}: {{ ne (toString $.Values.aggregateRoles) "false" | quote }}
rules:
  - apiGroups: [training.outlast.dev]
    resources: [{{ range $kinds }}{{ . }}, {{ . }}/status, {{ . }}/scale, {{ end }}]
    verbs: [get, list, watch]
  {{- if eq $role "edit" }}
  # Not the status: the operator believes what it says, down to the pods' templates.
  - apiGroups: [training.outlast.dev]
    resources: {{ toJson $kinds }}
    verbs: [create, update, patch, delete, deletecollection]
  - apiGroups: [training.outlast.dev]
    resources: [{{ range $kinds }}{{ . }}/scale, {{ end }}]
    verbs: [update, patch]
  {{- end }}
{{- end }}
