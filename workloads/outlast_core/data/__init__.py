"""Readers, token shards and the sample order."""
