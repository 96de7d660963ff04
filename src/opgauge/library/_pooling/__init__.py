"""These helpers serve the kernels that pool an image or resize it, forward and backward."""
