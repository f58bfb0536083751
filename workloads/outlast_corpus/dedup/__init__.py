"""Removes copies of documents and of passages."""
