"""This package says how far a tensor may be from the oracle, and measures how far it is."""
