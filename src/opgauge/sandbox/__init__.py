"""This package confines a child process with Landlock and seccomp. It knows nothing of kernels or tensors."""
