"""Finds the places in a model's graph that compute a definition's reference."""
