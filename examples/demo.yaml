# The job of `make demo`, which points its sources at the Python on this machine.
apiVersion: training.outlast.dev/v1alpha1
kind: PretrainJob
metadata:
  name: demo
spec:
  model:
    shape: {layers: 3, hiddenSize: 96, heads: 4, kvHeads: 2, ffnSize: 256}
    tokenizer: bytes
    initStd: 0.05 # the recipe's 0.006 suits a model 40 times as wide
  data:
    sequenceLength: 96
    sources:
      - uri: /usr/lib/python3.*/*.py
    validation:
      - uri: /usr/lib/python3.*/email/*.py
  training:
    steps: 900
    globalBatchSize: 18
    learningRate: 5.0e-3
    precision: fp32 # most CPUs are slow at bf16
  nodes:
    count: 3
    min: 2
  checkpoint:
    maxInterval: 3s
  output: ../runs/demo
