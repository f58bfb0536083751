"""The Kubernetes operator: turns a job resource into pods, and their state into its status."""
