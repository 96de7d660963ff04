"""This package reads the bench.json and test.json files of Hugging Face's WebGPU kernels."""
