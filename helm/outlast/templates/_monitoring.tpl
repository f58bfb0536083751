{{- /*
The values of one of the Prometheus Operator's kinds, as JSON, with `enabled` settled and with
`metadata`. Any may be missing, after `helm upgrade --reuse-values` from a chart that had none.
*/ -}}
{{- define "outlast.monitoringValues" -}}
{{- $values := get (.root.Values.monitoring | default dict) .section | default dict | deepCopy -}}
{{- if not (kindIs "bool" $values.enabled) -}}
{{- $_ := set $values "enabled" (.root.Capabilities.APIVersions.Has (print "monitoring.coreos.com/v1/" .kind)) -}}
{{- end -}}
{{- $labels := merge ($values.labels | default dict) (include "outlast.labels" .root | fromYaml) -}}
{{- $namespace := $values.namespace | default .root.Release.Namespace -}}
{{ set $values "metadata" (dict "namespace" $namespace "labels" $labels) | toJson }}
{{- end -}}

{{- define "outlast.podMonitors" -}}
{{ include "outlast.monitoringValues" (dict "root" . "section" "podMonitors" "kind" "PodMonitor") }}
{{- end -}}
