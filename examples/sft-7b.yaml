# The two-stage SFT of DeepSeek LLM 7B (arXiv 2401.02954). Replace the s3:// locations with your own.
# The second stage leaves out maths and code, which cuts the replies that repeat without end.
# The paper's 67B has one stage.
apiVersion: training.outlast.dev/v1alpha1
kind: SFTJob
metadata:
  name: deepseek-7b-sft-all
spec:
  model:
    weights: hf://deepseek-ai/deepseek-llm-7b-base
  data:
    sources: # without weights, an epoch takes each conversation once
      - {name: general, uri: "s3://chats/general"}
      - {name: maths, uri: "s3://chats/maths"}
      - {name: code, uri: "s3://chats/code"}
      - {name: safety, uri: "s3://chats/safety"}
    validation:
      - uri: s3://chats/held-out
  training: {epochs: 4, learningRate: 1.0e-5}
  nodes: {count: 2, gpusPerNode: 8}
  output: s3://runs/deepseek-7b-sft-all
---
apiVersion: training.outlast.dev/v1alpha1
kind: SFTJob
metadata:
  name: deepseek-7b-sft
spec:
  model:
    fromJob: {kind: SFTJob, name: deepseek-7b-sft-all}
  data:
    sources:
      - {name: general, uri: "s3://chats/general"}
      - {name: safety, uri: "s3://chats/safety"}
    validation:
      - uri: s3://chats/held-out
  training: {epochs: 1, learningRate: 1.0e-5} # the paper gives no length for this stage
  nodes: {count: 2, gpusPerNode: 8}
  output: s3://runs/deepseek-7b-sft
