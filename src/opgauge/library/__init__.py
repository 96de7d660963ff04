"""The library is the set of kernels that comes with opgauge. It is laid out and loaded as a user's directory is.

Each operator has a folder, as has each definition of the `fused` suite that has a kernel. A kernel's name ends in
`triton`, `wgsl`, `any` (for every PyTorch device) or `torch`. A `torch` kernel is a PyTorch reference, which is written
to be read and is often slower than ATen. The other folders hold helpers, by family.

A kernel runs from a private copy of the files that it imports. So files here import each other by relative imports, and
a helper's module-level state belongs to one kernel. A helper folder's `__init__.py` imports nothing, so that an edit to
a helper reruns only the kernels that use it.
"""
