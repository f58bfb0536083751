# DeepSeek LLM 7B (arXiv 2401.02954) on 128 GPUs. Replace the s3:// locations with your own.
# `outlast plan examples/pretrain-7b.yaml` shows its layout.
apiVersion: training.outlast.dev/v1alpha1
kind: PretrainJob
metadata:
  name: deepseek-7b
spec:
  model:
    preset: deepseek-llm-7b
    tokenizer: s3://corpus/tokenizer.json
  data:
    sequenceLength: 4096
    sources: # the paper gives no weights
      - {name: en, uri: "s3://corpus/web-en", weight: 0.6}
      - {name: zh, uri: "s3://corpus/web-zh", weight: 0.4}
    validation:
      - uri: s3://corpus/held-out
  training:
    tokens: 2T
    globalBatchSize: 2304
    learningRate: 4.2e-4
    schedule:
      type: multiStep
      warmupSteps: 2000
      decayPoints:
        - {at: 0.8, factor: 0.316}
        - {at: 0.9, factor: 0.1}
    optimizer: {beta1: 0.9, beta2: 0.95, weightDecay: 0.1, gradientClip: 1.0}
    precision: bf16
    seed: 0
  nodes:
    count: 16
    min: 1 # trains on any number from 1 to 16, with the same result
    gpusPerNode: 8
  checkpoint:
    maxInterval: 5m
    keep: 3
  output: s3://runs/deepseek-7b
  pods:
    # credentialsSecret: s3 # or serviceAccountName, for workload identity
    worker:
      spec:
        containers:
          - name: outlast
            resources:
              requests: {cpu: "64", memory: 288Gi} # snapshots count as the pod's memory
              # Without the cluster's RDMA resource, NCCL falls back to TCP. On EKS, for example:
              # limits: {vpc.amazonaws.com/efa: 32}
