"""Crews on a Ray cluster. Ray places each on a device and carries its calls; the supervising is the same."""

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
from opgauge.workers.device import MAX_WORKERS, DeviceLost, DeviceWorkers, LocalWorkers, WorkerOptions
from opgauge.workers.supervisor import Judged

# A device that Ray has not handed over by then is in another program's use.
PLACEMENT_WAIT_S = 60
CLOSING_WAIT_S = 30
# Ray would otherwise try a wrong address for many minutes.
CONNECTION_WAIT_S = 30


@contextmanager
def connected(address: str) -> Iterator[None]:
    """A program that is on a cluster already keeps its own connection."""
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


def crews(worker_options: WorkerOptions) -> Iterator[DeviceWorkers]:
    """One for each GPU; or, on the CPU, for each node that has one."""
    nodes = [node for node in ray.nodes() if node["Alive"]]
    has_gpus = any(node["Resources"].get("GPU") for node in nodes)
    worker_options = replace(worker_options, device=worker_options.device or ("cuda" if has_gpus else "cpu"))
    resource = "GPU" if worker_options.device == "cuda" or (worker_options.device == "webgpu" and has_gpus) else "CPU"
    able = [(node, count) for node in nodes if (count := int(node["Resources"].get(resource, 0)))]
    if not able:
        raise OpgaugeError(f"the Ray cluster has no {resource}")
    for node, count in able:
        name = f"node {node['NodeID'][:8]} ({node['NodeManagerAddress']})"
        if worker_options.device == "cuda":
            for number in range(count):
                yield _RemoteWorkers(
                    f"GPU {number} of {name}", node["NodeID"], worker_options, count, num_gpus=1, num_cpus=0
                )
        else:
            # All of it: timing cannot share a CPU, and WebGPU chooses its own adapter.
            yield _RemoteWorkers(
                name, node["NodeID"], worker_options, 1, **{"num_cpus": 0, f"num_{resource.lower()}s": count}
            )


class _Hosted(LocalWorkers):
    def judge_version(self) -> int:
        return JUDGE_VERSION


class _RemoteWorkers:
    def __init__(self, name: str, node: str, worker_options: WorkerOptions, neighbours: int, **resources: int) -> None:
        self.name = name
        self._worker_options, self._neighbours = worker_options, neighbours
        self._placed = ray.remote(_Hosted).options(
            scheduling_strategy=NodeAffinitySchedulingStrategy(node, soft=False),
            max_concurrency=(worker_options.workers or MAX_WORKERS) + 1,
            **resources,
        )
        self._actor: Any = None
        self._is_closed = self._is_placed = False
        # The node's own trouble, such as a full disk. Bringing it back would get its jobs blamed for that.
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
            self._actor = self._placed.remote(self._worker_options, neighbours=self._neighbours)
        if (theirs := self._call("judge_version", limit_s=PLACEMENT_WAIT_S)) != JUDGE_VERSION:
            raise OpgaugeError(f"its judge is version {theirs}, and this one is {JUDGE_VERSION}")
        opened: tuple[Environment, int] = self._call("open")
        return opened

    def judge(self, seat: int, job: Job) -> list[Judged]:
        return list(self._call("judge", seat, job))

    def finish(self, seat: int) -> list[Judged]:
        return list(self._call("finish", seat))

    def retire(self, seat: int, renew: bool) -> None:
        self._call("retire", seat, renew)

    def close(self) -> None:
        with self._changing:
            was_closed, self._is_closed = self._is_closed, True
        if self._actor is not None and not was_closed:
            if self._is_placed:
                with suppress(DeviceLost):
                    self._call("close", limit_s=CLOSING_WAIT_S)
            ray.kill(self._actor)

    def _call(self, method: str, *arguments: object, limit_s: float | None = None) -> Any:
        try:
            answer = ray.get(getattr(self._actor, method).remote(*arguments), timeout=limit_s)
        except GetTimeoutError:
            self._is_placed = False
            raise DeviceLost(f"Ray did not hand it over within {limit_s} s; is another program using it?") from None
        except RayTaskError as error:
            self._fault = str(error.cause)
            raise DeviceLost(self._fault) from None
        except RayError as error:
            self._is_placed = False
            raise DeviceLost(_cause(error)) from None
        self._is_placed = True
        return answer


def _cause(error: RayError) -> str:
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
    command = [sys.executable, "-P", "-m", "opgauge.workers.private_ray"]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, start_new_session=True
    ) as node:
        assert node.stdout is not None
        if not (address := node.stdout.readline().strip()):
            raise OpgaugeError("a private Ray could not start")
        yield address
