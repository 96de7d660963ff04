"""Judges one job, in a worker process that can be thrown away. `trial` has the job's phases in order."""
