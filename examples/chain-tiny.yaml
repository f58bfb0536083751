# Pretraining, SFT and DPO of a model of a million parameters, on a laptop's CPU:
#   outlast run examples/chain-tiny.yaml
#   outlast generate runs/chain/dpo "What is 2 + 5?" --chat
# SFT teaches two ways to answer a sum, and DPO prefers the one that repeats it.
apiVersion: training.outlast.dev/v1alpha1
kind: PretrainJob
metadata: {name: base}
spec:
  model: {preset: tiny, tokenizer: bytes}
  data:
    sequenceLength: 128
    sources:
      - uri: ../workloads/**/*.py
  training: {steps: 100, globalBatchSize: 12, learningRate: 3.0e-3, precision: fp32}
  output: ../runs/chain/base
---
apiVersion: training.outlast.dev/v1alpha1
kind: SFTJob
metadata: {name: chat}
spec:
  model:
    fromJob: {kind: PretrainJob, name: base}
  data:
    sequenceLength: 128
    sources:
      - uri: data/sums.csv
  # The recipe's rates are for models thousands of times as large.
  training: {epochs: 40, globalBatchSize: 16, learningRate: 2.0e-3, precision: fp32}
  output: ../runs/chain/chat
---
apiVersion: training.outlast.dev/v1alpha1
kind: DPOJob
metadata: {name: dpo}
spec:
  model:
    fromJob: {kind: SFTJob, name: chat}
  data:
    sequenceLength: 128
    sources:
      - uri: data/sums-preferred.csv
  training: {epochs: 2, globalBatchSize: 8, learningRate: 1.0e-5, precision: fp32}
  output: ../runs/chain/dpo
