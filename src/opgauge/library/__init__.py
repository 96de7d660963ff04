"""Bundled kernels, laid out and loaded as a user's are. Each Triton kernel has a PyTorch twin beside it."""
