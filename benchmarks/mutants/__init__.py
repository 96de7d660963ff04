"""This benchmark measures the judge by the share of mutants that it kills.

A mutant is a correct kernel with one small mechanical change, and it is killed if any of its results fails.
"""
