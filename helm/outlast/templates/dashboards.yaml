{{- /* The values are missing after `helm upgrade --reuse-values` from a chart that had none. */ -}}
{{- $defaults := dict "enabled" true "labels" (dict "grafana_dashboard" "1") -}}
{{- $wanted := (.Values.monitoring).dashboards | default $defaults -}}
{{- if $wanted.enabled }}
{{- /* Read as files, since Grafana's legends look like templates. */ -}}
{{- range $path, $_ := .Files.Glob "dashboards/*.json" }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ base $path | trimSuffix ".json" }}-dashboard
  namespace: {{ $wanted.namespace | default $.Release.Namespace | quote }}
  labels: {{ merge (dict) ($wanted.labels | default dict) (include "outlast.labels" $ | fromYaml) | toJson }}
  annotations: {{ $wanted.annotations | default dict | toJson }}
data:
  {{ base $path }}: {{ $.Files.Get $path | quote }}
{{- end }}
{{- end }}
