"""This package evaluates the Jinja in WebGPU kernels' files, which are not trusted.

`metrics` has the formulas of bench.json, and `sandbox` the expressions and templates of a package. Importing Jinja is
slow, so import this package only when there is something to evaluate.
"""

from opgauge.expressions.metrics import as_number, evaluate

__all__ = ["as_number", "evaluate"]
