"""Hugging Face's WebGPU kernel packages: finding them, reading a manifest, and planning a call as their loader does."""
