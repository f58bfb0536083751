image:
  # Required. No image is published: `make images REGISTRY=...` builds and pushes both.
  registry: ""
  # Default: the chart's appVersion.
  tag: ""
  # Names of Secrets to pull both with. They must be in the operator's namespace and in each job's.
  pullSecrets: []

operator:
  resources:
    requests: {cpu: 100m, memory: 192Mi}
  nodeSelector: {}
  affinity: {}
  tolerations: []
  # [{name: ...}], for the operator alone.
  imagePullSecrets: []
  # No pod is replaced while the operator is down, so rank it above the jobs.
  priorityClassName: ""
  podLabels: {}
  podAnnotations: {}
  env: []

# The namespaces whose jobs the operator runs. They must exist. Empty for all.
watchedNamespaces: []

# Whether Kubernetes' roles view, edit and admin cover jobs. If not, bind the ClusterRoles
# outlast-view and outlast-edit yourself.
aggregateRoles: true

# The labels that say where a Node is, from the widest domain to the narrowest.
topologyLabels:
  - topology.kubernetes.io/zone
  # EKS
  - topology.k8s.aws/network-node-layer-1
  - topology.k8s.aws/network-node-layer-2
  - topology.k8s.aws/network-node-layer-3
  - topology.k8s.aws/network-node-layer-4
  # GKE
  - cloud.google.com/gce-topology-block
  - cloud.google.com/gce-topology-subblock
  # NVIDIA Topograph
  - fabric.topograph.run/tier-2
  - fabric.topograph.run/tier-1
  - fabric.topograph.run/tier-0
  # NVIDIA Topograph before 1.0
  - network.topology.nvidia.com/core
  - network.topology.nvidia.com/spine
  - network.topology.nvidia.com/leaf

# How long a new job's head, or all its workers, may lack an image or a Secret before the job fails.
startTimeout: 10m

# Each `namespace` defaults to the operator's.
monitoring:
  # One for the operator, one for jobs' heads. Without them, Prometheus goes by pods' annotations.
  podMonitors:
    # Default: whether the cluster has the CRD.
    enabled: null
    namespace: ""
    # For Prometheus's podMonitorSelector. kube-prometheus-stack needs {release: ITS_RELEASE}.
    labels: {}
    interval: 15s
  # A PrometheusRule. docs/runbook.md has an entry for each alert.
  alerts:
    # Default: whether the cluster has the CRD.
    enabled: null
    namespace: ""
    # For Prometheus's ruleSelector.
    labels: {}
    # The names of alerts to leave out.
    disabled: []
    # Labels for every alert, for Alertmanager to route by.
    extraLabels: {}
    # Where you publish docs/runbook.md. Each alert then links to its entry.
    runbookUrl: ""
  # ConfigMaps for Grafana's sidecar.
  dashboards:
    enabled: true
    namespace: ""
    labels: {grafana_dashboard: "1"}
    annotations: {}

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
