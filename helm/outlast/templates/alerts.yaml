{{- $values := include "outlast.monitoringValues" (dict "root" . "section" "alerts" "kind" "PrometheusRule") | fromJson }}
{{- if $values.enabled }}
{{- $disabled := $values.disabled | default list }}
{{- $names := list }}
{{- $groups := (.Files.Get "rules/alerts.yaml" | fromYaml).groups }}
{{- range $group := $groups }}
  {{- $kept := list }}
  {{- range $rule := $group.rules }}
    {{- if $rule.alert }}
      {{- $names = append $names $rule.alert }}
      {{- $_ := set $rule "labels" (merge (deepCopy ($values.extraLabels | default dict)) $rule.labels) }}
      {{- with $values.runbookUrl }}
        {{- $_ := set $rule.annotations "runbook_url" (printf "%s#%s" . (lower $rule.alert)) }}
      {{- end }}
    {{- end }}
    {{- if not (has $rule.alert $disabled) }}{{ $kept = append $kept $rule }}{{ end }}
  {{- end }}
  {{- $_ := set $group "rules" $kept }}
{{- end }}
{{- range $disabled }}
  {{- if not (has . $names) }}
    {{- fail (printf "monitoring.alerts.disabled: there is no %s. The alerts are %s." . (uniq $names | join ", ")) }}
  {{- end }}
{{- end }}
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata: {{ merge (dict "name" "outlast") $values.metadata | toJson }}
spec:
  groups: {{- toYaml $groups | nindent 4 }}
{{- end }}
