apiVersion: v2
name: outlast
description: A Kubernetes operator that trains language models through node failures
type: application
version: 0.1.0
appVersion: "0.1.0"
kubeVersion: ">=1.30.0-0"
