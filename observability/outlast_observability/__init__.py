"""The metrics that a job exports."""
