"""These helpers serve the kernels that apply an activation function."""
