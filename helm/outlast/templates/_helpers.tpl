{{- define "outlast.image" -}}
{{- $image := .root.Values.image -}}
{{- $registry := required "Set image.registry to where you pushed outlast-operator and outlast-train; no image is published. See docs/kubernetes.md." $image.registry -}}
{{ trimSuffix "/" $registry }}/{{ .name }}:{{ $image.tag | default .root.Chart.AppVersion }}
{{- end -}}

{{- define "outlast.selectorLabels" -}}
app.kubernetes.io/name: outlast-operator
{{- end -}}

{{- define "outlast.labels" -}}
{{ include "outlast.selectorLabels" . }}
app.kubernetes.io/instance: {{ .Release.Name | quote }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end -}}
