"""WebGPU through wgpu. The judge keeps its tensors on the host; they cross at this package's edge."""
