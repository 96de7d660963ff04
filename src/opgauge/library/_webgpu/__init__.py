"""These helpers and shader templates serve the WGSL kernels."""
