# Chart values for nodes with eight GPUs and InfiniBand. They have not run on such nodes.
# The pods meet the `restricted` Pod Security level.
#
# The cluster needs the NVIDIA and the RDMA shared device plugins, and its container runtime an
# unlimited memlock. See docs/administration.md.
pods:
  head:
    spec:
      containers:
        - name: outlast
          resources:
            requests: {cpu: "4", memory: 16Gi}
  worker:
    spec:
      containers:
        - name: outlast
          env:
            # List the compute fabric's adapters, as in =mlx5_0,mlx5_3, if others serve storage.
            - {name: NCCL_IB_HCA, value: mlx5}
            - {name: NCCL_SOCKET_IFNAME, value: eth0}
            - {name: NCCL_DEBUG, value: WARN}
          resources:
            requests: {cpu: "96", memory: 1000Gi} # snapshots count as the pod's memory
            limits: {rdma/rdma_shared_device_a: 1} # the name is the device plugin's setting
