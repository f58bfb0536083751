"""Conversations and pairs: their formats, chat templates, and the samples made of them."""
