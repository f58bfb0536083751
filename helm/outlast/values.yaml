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

# The namespaces whose jobs the operator runs. They must exist. Empty for all.
watchedNamespaces: []

# The labels that say where a Node is, from the widest domain to the narrowest. A label that no
# Node has costs nothing.
topologyLabels:
  - topology.kubernetes.io/zone
  # EKS
  - topology.k8s.aws/network-node-layer-1
  - topology.k8s.aws/network-node-layer-2
  - topology.k8s.aws/network-node-layer-3
  # GKE
  - cloud.google.com/gce-topology-block
  - cloud.google.com/gce-topology-subblock
  # NVIDIA Topograph
  - network.topology.nvidia.com/core
  - network.topology.nvidia.com/spine
  - network.topology.nvidia.com/leaf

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
