"""The code that starts workers on every device of this machine, or of a Ray cluster."""

from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

from opgauge.host.gpus import visible_gpus
from opgauge.records.errors import OpgaugeError, missing_extra
from opgauge.workers.device_workers import DeviceWorkers
from opgauge.workers.local import LocalWorkers
from opgauge.workers.options import WorkerOptions


@contextmanager
def start_workers(
    worker_options: WorkerOptions, ray: str | None, logs: Path | None = None
) -> Iterator[list[DeviceWorkers]]:
    """Yields the workers of each device, and stops them all when the block ends.

    `ray` is a cluster's address, "local" for a private cluster, or None for this machine without Ray.
    """
    with ExitStack() as stack:
        if ray is None:
            devices = _on_this_machine(worker_options, logs)
        else:
            if find_spec("ray") is None:
                raise OpgaugeError(missing_extra("--ray", "ray"))
            from opgauge.workers import cluster

            stack.enter_context(cluster.connected(ray))
            devices = cluster.on_every_node(worker_options)
        yield [stack.enter_context(closing(device)) for device in devices]


def _on_this_machine(worker_options: WorkerOptions, logs: Path | None) -> Iterator[DeviceWorkers]:
    gpus = visible_gpus() if worker_options.device in (None, "cuda") else []
    if len(gpus) < 2:
        yield LocalWorkers(worker_options, logs=logs, gpu=gpus[0] if gpus else None)
        return
    for number, gpu in enumerate(gpus):
        # If this torch has no CUDA, only the first device's workers may fall back to the CPU.
        own = replace(worker_options, device="cuda") if number else worker_options
        yield LocalWorkers(own, logs=logs, label=f"gpu{number}-", gpu=gpu, devices_on_host=len(gpus))
