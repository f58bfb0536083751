{{- /* Not in the chart's crds/ folder, which `helm upgrade` skips. */ -}}
{{- range $path, $_ := .Files.Glob "definitions/*.yaml" }}
---
{{ $.Files.Get $path }}
{{- end }}
