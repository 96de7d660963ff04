"""This package finds out what the machine allows this process: cores, memory and GPUs. It never imports torch."""
