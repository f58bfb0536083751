{{- $metricsPort := 8471 }}
{{- $settings := dict
  "namespace" .Release.Namespace
  "labels" (include "outlast.selectorLabels" . | fromYaml)
  "startTimeout" .Values.startTimeout
  "watchedNamespaces" (.Values.watchedNamespaces | default list)
  "topologyLabels" (.Values.topologyLabels | default list)
  "pods" (include "outlast.podDefaults" . | fromJson) }}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: outlast-operator
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "outlast.labels" . | nindent 4 }}
spec:
  replicas: 1
  strategy: {type: Recreate}
  selector:
    matchLabels: {{- include "outlast.selectorLabels" . | nindent 6 }}
  template:
    metadata:
      labels: {{ merge (include "outlast.labels" . | fromYaml) (.Values.operator.podLabels | default dict) | toJson }}
      {{- $annotations := deepCopy (.Values.operator.podAnnotations | default dict) }}
      {{- if not (include "outlast.podMonitors" . | fromJson).enabled }}
      {{- $annotations = merge $annotations (dict "prometheus.io/scrape" "true" "prometheus.io/port" (toString $metricsPort)) }}
      {{- end }}
      {{- with $annotations }}
      annotations: {{ toJson . }}
      {{- end }}
    spec:
      serviceAccountName: outlast-operator
      # As process 1 it would miss a SIGTERM while it starts, and then run beside its successor.
      shareProcessNamespace: true
      {{- with .Values.operator.priorityClassName }}
      priorityClassName: {{ quote . }}
      {{- end }}
      {{- include "outlast.podSettings" . | nindent 6 }}
      tolerations:
        # Leave a lost node soon: no pod is replaced while the operator is on it.
        - {key: node.kubernetes.io/unreachable, operator: Exists, effect: NoExecute, tolerationSeconds: 10}
        {{- range .Values.operator.tolerations }}
        - {{ toJson . }}
        {{- end }}
      containers:
        - name: operator
          command: [python, -m, outlast_operator]
          ports:
            - {name: metrics, containerPort: {{ $metricsPort }}}
          env:
            # Without it kopf asks for the user's name, which the image need not know.
            - name: POD_ID
              valueFrom: {fieldRef: {fieldPath: metadata.name}}
            - name: OUTLAST_OPERATOR_SETTINGS
              {{- /* Kubernetes would expand $(NAME) here, and reads $$ as $. */}}
              value: {{ toJson $settings | replace "$" "$$" | quote }}
            {{- range .Values.operator.env }}
            - {{ toJson . }}
            {{- end }}
          {{- include "outlast.containerSettings" . | nindent 10 }}
          startupProbe:
            httpGet: {path: /healthz, port: 8080}
            periodSeconds: 1
            failureThreshold: 120
          readinessProbe:
            httpGet: {path: /healthz, port: 8080}
            timeoutSeconds: 10
          livenessProbe:
            httpGet: {path: /healthz, port: 8080}
            timeoutSeconds: 10
            failureThreshold: 6
          volumeMounts:
            - {name: tmp, mountPath: /tmp}
      volumes:
        - {name: tmp, emptyDir: {}}
