# As infiniband-job.yaml, whose Secret it uses, for a container runtime whose memlock you cannot
# raise. Its workers need a namespace at the `privileged` Pod Security level.
apiVersion: training.outlast.dev/v1alpha1
kind: PretrainJob
metadata:
  name: deepseek-7b
spec:
  model:
    preset: deepseek-llm-7b
    tokenizer: s3://corpus/tokenizer.json
  data:
    sources: [{uri: "s3://corpus/web-en"}]
  training: {tokens: 2T}
  nodes: {count: 16, min: 8, gpusPerNode: 8}
  output: s3://runs/deepseek-7b
  pods:
    credentialsSecret: s3
    worker:
      spec:
        containers:
          - name: outlast
            securityContext:
              capabilities: {add: [IPC_LOCK]}
              # Kubernetes gives an added capability only to root.
              runAsUser: 0
              runAsNonRoot: false
