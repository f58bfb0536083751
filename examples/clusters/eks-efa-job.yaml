# The 7B on a cluster with eks-efa-values.yaml, reaching S3 by workload identity.
# Replace the role and the s3:// locations with your own.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: training
  annotations:
    # With EKS Pod Identity, leave this out and associate the role with the account instead.
    eks.amazonaws.com/role-arn: arn:aws:iam::111122223333:role/outlast-training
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
    serviceAccountName: training
