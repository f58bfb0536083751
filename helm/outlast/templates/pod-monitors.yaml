{{- $values := include "outlast.podMonitors" . | fromJson }}
{{- if $values.enabled }}
{{- $endpoint := dict "port" "metrics" "interval" ($values.interval | default "15s") }}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata: {{ merge (dict "name" "outlast-operator") $values.metadata | toJson }}
spec:
  namespaceSelector:
    matchNames: [{{ quote .Release.Namespace }}]
  selector:
    matchLabels: {{- include "outlast.selectorLabels" . | nindent 6 }}
  podMetricsEndpoints: [{{ toJson $endpoint }}]
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata: {{ merge (dict "name" "outlast-jobs") $values.metadata | toJson }}
spec:
  namespaceSelector:
    {{- with .Values.watchedNamespaces }}
    matchNames: {{ toJson . }}
    {{- else }}
    any: true
    {{- end }}
  selector:
    matchLabels: {training.outlast.dev/role: head}
  podMetricsEndpoints: [{{ toJson $endpoint }}]
{{- end }}
