"""The workers of the devices in a Ray cluster.

Each device gets one Ray actor, which holds the same `LocalWorkers` that a run without Ray would use. Ray only places
the actors and carries the calls.
"""

import logging
import socket
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from typing import Any
from unittest import mock

import ray
from ray.exceptions import GetTimeoutError, RayError, RayTaskError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from opgauge.records.errors import OpgaugeError
from opgauge.records.job import JUDGE_VERSION, Environment, Job
from opgauge.workers.device_workers import DeviceLost, DeviceWorkers, JobOutcome
from opgauge.workers.local import LocalWorkers
from opgauge.workers.options import MAX_WORKERS, WorkerOptions

# If Ray has not handed a device over after this long, another program is using it.
PLACEMENT_WAIT_S = 60
CLOSING_WAIT_S = 30
# Ray would otherwise try a wrong address for many minutes.
CONNECTION_WAIT_S = 30


@contextmanager
def connected(address: str) -> Iterator[None]:
    """Connects to a cluster for the length of the block. A program that is connected already keeps its connection."""
    if ray.is_initialized():
        if address != "auto":
            raise OpgaugeError(f'this program is connected to Ray already, so its address is "auto", not {address!r}')
        yield
        return
    with ExitStack() as stack:
        is_private = address == "local"
        if is_private:
            address = stack.enter_context(_private_cluster())
        try:
            with ExitStack() as connecting:
                if is_private:
                    # Otherwise Ray swaps a loopback address for the one that reaches the internet.
                    connecting.enter_context(mock.patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False))
                _check_listening(address)
                ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
        except (OSError, ValueError, RuntimeError, RayError) as error:
            raise OpgaugeError(f"cannot connect to Ray at {address}: {error}") from None
        stack.callback(ray.shutdown)
        yield


def on_every_node(worker_options: WorkerOptions) -> Iterator[DeviceWorkers]:
    """Yields the workers of each GPU for a CUDA run, and otherwise those of each node."""
    nodes = [node for node in ray.nodes() if node["Alive"]]
    has_gpus = any(node["Resources"].get("GPU") for node in nodes)
    worker_options = replace(worker_options, device=worker_options.device or ("cuda" if has_gpus else "cpu"))
    resource = "GPU" if worker_options.device == "cuda" or (worker_options.device == "webgpu" and has_gpus) else "CPU"
    usable = [(node, count) for node in nodes if (count := int(node["Resources"].get(resource, 0)))]
    if not usable:
        raise OpgaugeError(f"the Ray cluster has no {resource}")
    for node, count in usable:
        name = f"node {node['NodeID'][:8]} ({node['NodeManagerAddress']})"
        if worker_options.device == "cuda":
            for number in range(count):
                yield _RemoteWorkers(
                    f"GPU {number} of {name}", node["NodeID"], worker_options, count, num_gpus=1, num_cpus=0
                )
        else:
            # The actor takes the whole node, because timing cannot share a CPU and WebGPU chooses its own adapter.
            yield _RemoteWorkers(
                name, node["NodeID"], worker_options, 1, **{"num_cpus": 0, f"num_{resource.lower()}s": count}
            )


class _Actor(LocalWorkers):
    """The Ray actor that holds one device's workers on that device's node."""

    def judge_version(self) -> int:
        return JUDGE_VERSION


class _RemoteWorkers:
    """The `DeviceWorkers` of a device in a cluster. It forwards each call to an actor, which `open` starts anew."""

    def __init__(
        self, name: str, node: str, worker_options: WorkerOptions, devices_on_host: int, **resources: int
    ) -> None:
        self.name = name
        self._worker_options, self._devices_on_host = worker_options, devices_on_host
        self._actor_class = ray.remote(_Actor).options(
            scheduling_strategy=NodeAffinitySchedulingStrategy(node, soft=False),
            max_concurrency=(worker_options.workers or MAX_WORKERS) + 1,
            **resources,
        )
        self._actor: Any = None
        self._is_closed = self._is_reachable = False
        # A fault of the node itself, such as a full disk. If the node came back, its jobs would be blamed for it.
        self._fault: str | None = None
        self._changing = threading.Lock()

    def open(self) -> tuple[Environment, int]:
        with self._changing:
            if self._is_closed:
                raise DeviceLost("it is closed")
            if self._actor is not None:
                ray.kill(self._actor)
            if self._fault is not None:
                raise DeviceLost(self._fault)
            self._actor = self._actor_class.remote(self._worker_options, devices_on_host=self._devices_on_host)
        if (theirs := self._call("judge_version", limit_s=PLACEMENT_WAIT_S)) != JUDGE_VERSION:
            raise OpgaugeError(f"its judge is version {theirs}, and this one is {JUDGE_VERSION}")
        environment, slots = self._call("open")
        # The actor's own warnings do not reach the user.
        self._worker_options.warn_if_lowered(self.name, slots)
        return environment, slots

    def judge(self, slot: int, job: Job) -> list[JobOutcome]:
        return list(self._call("judge", slot, job))

    def judge_alone(self, slot: int, job: Job) -> list[JobOutcome]:
        return list(self._call("judge_alone", slot, job))

    def finish(self, slot: int) -> list[JobOutcome]:
        return list(self._call("finish", slot))

    def cancel(self, slot: int, ticket: int) -> None:
        self._call("cancel", slot, ticket)

    def stop_worker(self, slot: int, renew: bool) -> None:
        self._call("stop_worker", slot, renew)

    def close(self) -> None:
        with self._changing:
            was_closed, self._is_closed = self._is_closed, True
        if self._actor is not None and not was_closed:
            if self._is_reachable:
                with suppress(DeviceLost):
                    self._call("close", limit_s=CLOSING_WAIT_S)
            ray.kill(self._actor)

    def _call(self, method: str, *arguments: object, limit_s: float | None = None) -> Any:
        try:
            answer = ray.get(getattr(self._actor, method).remote(*arguments), timeout=limit_s)
        except GetTimeoutError:
            self._is_reachable = False
            raise DeviceLost(f"Ray did not hand it over within {limit_s} s; is another program using it?") from None
        except RayTaskError as error:
            self._fault = str(error.cause)
            raise DeviceLost(self._fault) from None
        except RayError as error:
            self._is_reachable = False
            raise DeviceLost(_describe(error)) from None
        self._is_reachable = True
        return answer


def _describe(error: RayError) -> str:
    if "ModuleNotFoundError" in str(error):
        return f"opgauge is not installed on it ({str(error).strip().splitlines()[-1]})"
    return str(error).strip().splitlines()[-1][:300]


def _check_listening(address: str) -> None:
    host, _, port = address.removeprefix("ray://").rpartition(":")
    if address != "auto":
        if not (host and port.isdigit()):
            raise ValueError("expected HOST:PORT, auto or local")
        socket.create_connection((host.strip("[]"), int(port)), CONNECTION_WAIT_S).close()


@contextmanager
def _private_cluster() -> Iterator[str]:
    """Starts a cluster of one node on this machine, and yields its address."""
    command = [sys.executable, "-P", "-m", "opgauge.workers.private_ray"]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, start_new_session=True
    ) as node:
        assert node.stdout is not None
        if not (address := node.stdout.readline().strip()):
            raise OpgaugeError("a private Ray could not start")
        yield address
