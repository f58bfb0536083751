# A model of a million parameters that learns from Outlast's own source, on a laptop's CPU:
#   outlast run examples/pretrain-tiny.yaml
# Paths start at this file's folder. To train again, remove runs/tiny.
apiVersion: training.outlast.dev/v1alpha1
kind: PretrainJob
metadata:
  name: tiny
spec:
  model:
    preset: tiny
    tokenizer: bytes
  data:
    sequenceLength: 128
    sources:
      - uri: ../workloads/**/*.py
    validation:
      - uri: ../crds/**/*.py
  training:
    steps: 150
    globalBatchSize: 12
    learningRate: 3.0e-3
    precision: fp32 # most CPUs are slow at bf16
  output: ../runs/tiny
