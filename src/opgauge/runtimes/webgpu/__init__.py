"""This package runs WGSL kernels through wgpu. The judge's tensors stay on the host, and are copied in and out."""
