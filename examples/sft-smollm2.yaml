# Fine-tunes a model from the Hugging Face hub on a CPU. Put your own file in `sources`.
#   outlast preview examples/sft-smollm2.yaml
#   outlast run examples/sft-smollm2.yaml
apiVersion: training.outlast.dev/v1alpha1
kind: SFTJob
metadata:
  name: smollm2
spec:
  model:
    weights: hf://HuggingFaceTB/SmolLM2-135M-Instruct
  data:
    sequenceLength: 1024
    sources:
      - uri: data/sums.csv
  training:
    epochs: 1
    precision: fp32 # most CPUs are slow at bf16
  output: ../runs/smollm2
