"""Removes documents by language, quality, a model's score, or overlap with evaluations."""
