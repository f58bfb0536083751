# Chart values for EKS with p5.48xlarge nodes and EFA. They have not run on EKS.
# The pods meet the `restricted` Pod Security level.
#
# The cluster needs the NVIDIA and the EFA device plugins, and outlast-train a BASE that has
# libfabric and aws-ofi-nccl. See docs/administration.md.
pods:
  head:
    spec:
      containers:
        - name: outlast
          resources:
            requests: {cpu: "4", memory: 16Gi}
  worker:
    spec:
      nodeSelector: {node.kubernetes.io/instance-type: p5.48xlarge}
      containers:
        - name: outlast
          env:
            - {name: FI_PROVIDER, value: efa}
            # The pods then need no hugepages-2Mi.
            - {name: FI_EFA_USE_HUGE_PAGE, value: "0"}
            - {name: NCCL_DEBUG, value: WARN}
          resources:
            requests: {cpu: "160", memory: 1000Gi} # snapshots count as the pod's memory
            limits: {vpc.amazonaws.com/efa: 32} # all of the node's
