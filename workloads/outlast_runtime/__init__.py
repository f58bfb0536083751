"""The supervisor, the node agent and the Ray Train workers."""
