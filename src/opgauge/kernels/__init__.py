"""Kernels: finding them, taking a snapshot of their files, and loading that snapshot."""
