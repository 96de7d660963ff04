"""This package has a language model write kernels, and feeds the judge's results back to it."""
