"""These helpers serve the kernels that compute a loss."""
