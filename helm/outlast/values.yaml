image:
  # Required. It must hold outlast-operator and outlast-train, built from the Dockerfile.
  registry: ""
  # Default: the chart's appVersion.
  tag: ""

operator:
  resources:
    requests: {cpu: 100m, memory: 192Mi}
  nodeSelector: {}
  affinity: {}
  tolerations: []
  imagePullSecrets: []

# How long a new job's head may be unable to start (a missing image or Secret) before the job fails.
startTimeout: 10m

# Defaults for every job's spec.pods, with the same fields. A running job keeps those it started
# with. They show in its status, so name Secrets here rather than write their values.
pods:
  head:
    spec:
      containers:
        - name: outlast
          resources:
            requests: {cpu: 250m, memory: 1Gi}
  worker:
    spec:
      containers:
        - name: outlast
          resources:
            requests: {cpu: 500m, memory: 1Gi}
