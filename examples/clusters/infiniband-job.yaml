# The 7B on a cluster with infiniband-values.yaml, reaching any S3 store by a Secret.
# Replace the Secret's values and the s3:// locations with your own.
apiVersion: v1
kind: Secret
metadata:
  name: s3
stringData:
  AWS_ENDPOINT_URL: https://s3.example.com
  AWS_ACCESS_KEY_ID: replace-me
  AWS_SECRET_ACCESS_KEY: replace-me
---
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
