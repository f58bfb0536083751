{{- define "outlast.image" -}}
{{- $image := .root.Values.image -}}
{{- $registry := required "Set image.registry. No image is published: `make images REGISTRY=...` builds and pushes both. See docs/administration.md." $image.registry -}}
{{- $tag := $image.tag | default .root.Chart.AppVersion -}}
{{- /* Helm reads a tag of digits as a float, and would print it with an exponent. */ -}}
{{ trimSuffix "/" $registry }}/{{ .name }}:{{ kindIs "float64" $tag | ternary (int64 $tag) $tag }}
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

{{- define "outlast.pullSecrets" -}}
[{{ range .Values.image.pullSecrets }}{"name": {{ quote . }}}, {{ end }}]
{{- end -}}

{{- /* What each job's spec.pods is merged over. The value `pods` has the last word. */ -}}
{{- define "outlast.podDefaults" -}}
{{- $own := dict "image" (include "outlast.image" (dict "root" . "name" "outlast-train")) -}}
{{- with include "outlast.pullSecrets" . | fromYamlArray -}}
{{- $template := dict "spec" (dict "imagePullSecrets" .) -}}
{{- $own = merge $own (dict "head" $template "worker" (deepCopy $template)) -}}
{{- end -}}
{{ merge (deepCopy (.Values.pods | default dict)) $own | toJson }}
{{- end -}}

{{- /* These two are shared by the operator and the pod of `helm test`. */ -}}
{{- define "outlast.podSettings" -}}
{{- $operator := .Values.operator -}}
securityContext:
  runAsNonRoot: true
  seccompProfile: {type: RuntimeDefault}
nodeSelector: {{ toJson $operator.nodeSelector }}
affinity: {{ toJson $operator.affinity }}
imagePullSecrets: {{ concat (include "outlast.pullSecrets" . | fromYamlArray) ($operator.imagePullSecrets | default list) | uniq | toJson }}
{{- end -}}

{{- define "outlast.containerSettings" -}}
image: {{ include "outlast.image" (dict "root" . "name" "outlast-operator") | quote }}
resources: {{ toJson .Values.operator.resources }}
securityContext:
  allowPrivilegeEscalation: false
  capabilities: {drop: [ALL]}
  readOnlyRootFilesystem: true
terminationMessagePolicy: FallbackToLogsOnError
{{- end -}}
