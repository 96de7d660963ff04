"""These are the kernels behind `convolution` and its backward pass. `plans` chooses among them."""
