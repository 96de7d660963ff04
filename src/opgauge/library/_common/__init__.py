"""These helpers serve kernels of every family: they address tensors, launch kernels and pass sums between blocks."""
