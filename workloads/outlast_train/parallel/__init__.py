"""Shards a model from outside: stages, tensor parallelism, recompute, ZeRO-1."""
