"""This package records the calls of a model's modules, and writes each kind of module as a definition."""
