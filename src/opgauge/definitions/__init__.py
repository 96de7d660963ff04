"""This package handles definitions, which are operators that users define by a PyTorch reference.

`sources`, `finding` and `listing` run in the parent, and never import torch. The rest run in a worker: `loading` runs a
definition's code through one of the `forms`, and `operators` makes from that what the judge needs.
"""
