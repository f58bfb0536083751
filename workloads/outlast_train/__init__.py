"""The training engine: torch, and no Ray."""
