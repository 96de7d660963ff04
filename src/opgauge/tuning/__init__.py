"""The code behind `tune`, which keeps the kernels that make one step of a model quicker."""
