"""Judges one job. Runs in a worker process, which can be thrown away."""
