"""These helpers serve the kernels that normalize: batch norm, layer norm, RMS norm and softmax."""
