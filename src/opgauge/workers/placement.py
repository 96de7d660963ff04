"""Puts a crew on every device, of this machine or of a Ray cluster."""

from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

from opgauge.records.errors import OpgaugeError, missing_extra
from opgauge.workers.device import DeviceWorkers, LocalWorkers, WorkerOptions, visible_gpus


@contextmanager
def placed(worker_options: WorkerOptions, ray: str | None, logs: Path | None = None) -> Iterator[list[DeviceWorkers]]:
    """No worker outlives it. `ray` is a cluster's address, or "local"."""
    with ExitStack() as stack:
        if ray is None:
            crews = _on_this_machine(worker_options, logs)
        else:
            if find_spec("ray") is None:
                raise OpgaugeError(missing_extra("--ray", "ray"))
            from opgauge.workers import cluster

            stack.enter_context(cluster.connected(ray))
            crews = cluster.crews(worker_options)
        yield [stack.enter_context(closing(crew)) for crew in crews]


def _on_this_machine(worker_options: WorkerOptions, logs: Path | None) -> Iterator[DeviceWorkers]:
    gpus = visible_gpus() if worker_options.device in (None, "cuda") else []
    if len(gpus) < 2:
        yield LocalWorkers(worker_options, logs=logs)
        return
    for number, gpu in enumerate(gpus):
        # If this torch has no CUDA, only the first may settle for the CPU.
        own = replace(worker_options, device="cuda") if number else worker_options
        yield LocalWorkers(own, logs=logs, label=f"gpu{number}-", gpu=gpu, neighbours=len(gpus))
