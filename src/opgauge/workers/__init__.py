"""This package runs jobs in worker processes, so that a kernel that crashes or hangs costs only its own result.

A job passes through these, from the parent of a run down to the process that calls the kernel:

    Pool              one for the run; it hands each free slot its next job
    DeviceWorkers     one for each device, on this machine or on a Ray node; it has a numbered slot for each worker
    Supervisor        one for each slot; it sends jobs to the slot's worker, and replaces a worker that fails
    launcher          a process that imports torch once and forks each of the slot's workers
    worker            a process that judges the jobs of one kernel

`retry` decides what happens after a failure. Only the launcher and its workers import torch.
"""
