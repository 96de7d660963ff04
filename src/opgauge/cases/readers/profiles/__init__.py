"""This package reads what PyTorch's profiler writes, Chrome traces and execution traces, without importing torch."""
