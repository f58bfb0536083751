# DPO as in DeepSeek LLM (arXiv 2401.02954), on the result of sft-7b.yaml. On Kubernetes,
# `fromJob: {kind: SFTJob, name: deepseek-7b-sft}` in place of `weights` waits for that job.
# The paper's pairs are ranked replies of the SFT model, which `outlast generate` draws.
apiVersion: training.outlast.dev/v1alpha1
kind: DPOJob
metadata:
  name: deepseek-7b-dpo
spec:
  model:
    weights: s3://runs/deepseek-7b-sft
  data:
    sources:
      - {name: helpfulness, uri: "s3://pairs/helpfulness"}
      - {name: harmlessness, uri: "s3://pairs/harmlessness"}
    validation:
      - uri: s3://pairs/held-out
  training:
    epochs: 1
    globalBatchSize: 512
    learningRate: 5.0e-6
    schedule: {type: cosine}
    beta: 0.1 # the paper gives none
  nodes: {count: 2, gpusPerNode: 8}
  output: s3://runs/deepseek-7b-dpo
