"""Puts a crew on every device, of this machine or of a Ray cluster."""

from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

from opgauge.model.errors import OpgaugeError, missing_extra
from opgauge.workers.crew import Crew, LocalCrew, Terms, visible_gpus


@contextmanager
def placed(terms: Terms, ray: str | None, logs: Path | None = None) -> Iterator[list[Crew]]:
    """No worker outlives it. `ray` is a cluster's address, or "local"."""
    with ExitStack() as stack:
        if ray is None:
            crews = _on_this_machine(terms, logs)
        else:
            if find_spec("ray") is None:
                raise OpgaugeError(missing_extra("--ray", "ray"))
            from opgauge.workers import cluster

            stack.enter_context(cluster.connected(ray))
            crews = cluster.crews(terms)
        yield [stack.enter_context(closing(crew)) for crew in crews]


def _on_this_machine(terms: Terms, logs: Path | None) -> Iterator[Crew]:
    gpus = visible_gpus() if terms.device in (None, "cuda") else []
    if len(gpus) < 2:
        yield LocalCrew(terms, logs=logs)
        return
    for number, gpu in enumerate(gpus):
        # If this torch has no CUDA, only the first may settle for the CPU.
        own = replace(terms, device="cuda") if number else terms
        yield LocalCrew(own, logs=logs, label=f"gpu{number}-", gpu=gpu, neighbours=len(gpus))
