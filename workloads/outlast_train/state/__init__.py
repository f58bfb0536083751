"""Tensors to and from a snapshot, in any layout."""
