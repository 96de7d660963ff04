"""This module counts the work that a case needs, and finds the least time in which this device can do it."""

import statistics
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache

import torch

from opgauge.judge.inputs.layout import distinct_elements, shares_memory
from opgauge.judge.reference.pieces import SplitReference
from opgauge.judge.reference.reference import Reference
from opgauge.ops.cost import Cost, plain_cost
from opgauge.ops.rule import Accuracy
from opgauge.records.result import Bottleneck
from opgauge.runtimes.runtime import Reading, Runtime, Work

FLOOR_SAMPLES = 5
# The device's fixed figures are measured once in each worker.
CALIBRATION_SAMPLES = 15
# A matrix product that takes this long runs at nearly the full rate.
LONG_PRODUCT_S = 1e-3
LONG_COPY_BYTES = 2**28
PRODUCT_SIZES = [2**power for power in range(7, 15)]


@dataclass(frozen=True)
class BytesAndFlops:
    """The work that a call needs: each needed input element is read once, and each output element written once."""

    read_bytes: int = 0
    written_bytes: int = 0
    flops: int = 0
    # The dtype of its arithmetic, where that is a matrix product.
    matrix_dtype: torch.dtype | None = None
    is_convolution: bool = False

    @property
    def nbytes(self) -> int:
        return self.read_bytes + self.written_bytes


@dataclass(frozen=True)
class Floor:
    """The least time for a call: the longer of a plain pass over as many bytes, and its FLOPs at the full rate."""

    samples: list[float]
    compute_s: float
    bound: Bottleneck

    @property
    def memory_s(self) -> float:
        return statistics.median(self.samples)

    @property
    def seconds(self) -> float:
        return max(self.memory_s, self.compute_s)


def bytes_and_flops(reference: Reference) -> BytesAndFlops:
    call, operator = reference.baseline.call, reference.operator
    is_split = isinstance(reference, SplitReference)
    judged = reference.defined_outputs if reference.is_random or is_split else reference.outputs
    outputs = [each for i in judged if (each := reference.baseline.outputs[i]).layout is torch.strided]
    fresh = [each for each in outputs if not any(shares_memory(each, storage) for storage in call.storages)]
    changed = () if operator.changes_only_metadata else reference.changing
    # A chain may write a few rows of a large cache, and need not write its scratch arguments at all.
    counts = {at: reference.changed_elements(at) for at in changed} if operator.chain else {}
    if not any(each.numel() for each in (*fresh, *(call.tensors[position] for position in changed))):
        return BytesAndFlops()
    # A chain's cost is counted by running it.
    model = operator.cost if reference.runs_whole or not operator.chain else plain_cost
    cost = model(operator.bind(call.positional, call.keyword), reference.baseline.outputs)

    def size(position: int, partly: Mapping[str, int]) -> int:
        tensor, parameter = call.tensors[position], reference.inputs.originals[position].parameter
        whole = distinct_elements(tensor)
        return min(partly.get(parameter, whole), whole) * tensor.element_size()

    read = sum(size(position, cost.read) for position in range(len(call.tensors))) + cost.weight_bytes
    written = sum(each.nbytes for each in fresh) + sum(
        counts[at] * call.tensors[at].element_size() if counts else size(at, cost.written) for at in changed
    )
    if cost.matrix_flops:
        dtype = cost.matrix_dtype or call.tensors[0].dtype
        # Integer, complex and 8-bit products are counted, but no rate is measured for them.
        has_rate = dtype.is_floating_point and dtype.itemsize > 1
        return BytesAndFlops(read, written, cost.matrix_flops, dtype if has_rate else None, cost.is_convolution)
    return BytesAndFlops(read, written, _elementwise_flops(cost, operator.rule.accuracy, [*call.tensors, *outputs]))


def _elementwise_flops(cost: Cost, accuracy: Accuracy, tensors: list[torch.Tensor]) -> int:
    usual = accuracy in (Accuracy.ROUNDED, Accuracy.SUM)
    largest = max((each.numel() for each in tensors if each.is_floating_point() or each.is_complex()), default=0)
    return round(largest * (usual if cost.flops_each is None else cost.flops_each))


def sample_floor(work: BytesAndFlops, runtime: Runtime, heartbeat: Callable[[], None]) -> Callable[[], Floor]:
    """Takes the floor's samples. The function that it gives reads them, which is quicker once others have been read."""
    readings = _readings(runtime, runtime.stream(work.nbytes, reads=work.read_bytes > 0), FLOOR_SAMPLES, heartbeat)
    return lambda: _floor(work, runtime, [each.seconds for each in readings])


def _floor(work: BytesAndFlops, runtime: Runtime, samples: list[float]) -> Floor:
    memory_s, compute_s = statistics.median(samples), 0.0
    if work.matrix_dtype is not None:
        compute_s = work.flops / _matrix_rate(runtime, work.matrix_dtype, work.is_convolution)
    # Under two launches' time, more of the floor is the launch than the work.
    if max(memory_s, compute_s) < 2 * _launch_s(runtime):
        return Floor(samples, compute_s, "launch")
    return Floor(samples, compute_s, "compute" if compute_s > memory_s else "memory")


@cache
def nothing_below_s(runtime: Runtime) -> float:
    """A time under this is nearer to the timer's own than to any launch's: the call launched nothing."""
    if not runtime.launches:
        return 0.0
    idle_s = statistics.median(_sample(runtime, runtime.stage(lambda: None, [], {}), CALIBRATION_SAMPLES))
    return idle_s + (_launch_s(runtime) - idle_s) / 4


@cache
def memory_rate(runtime: Runtime) -> float:
    """The bytes that a long copy reads and writes in a second."""
    return LONG_COPY_BYTES / statistics.median(_sample(runtime, runtime.stream(LONG_COPY_BYTES, reads=True), 3))


@cache
def _launch_s(runtime: Runtime) -> float:
    return statistics.median(_sample(runtime, runtime.stream(16, reads=False), CALIBRATION_SAMPLES))


@cache
def _matrix_rate(runtime: Runtime, dtype: torch.dtype, is_convolution: bool) -> float:
    """FLOPs a second, in the fastest dtype that a kernel could work in."""
    best = 0.0
    for each in runtime.working_dtypes(dtype):
        for size in PRODUCT_SIZES:
            task, flops = runtime.product(size, each, as_convolution=is_convolution)
            seconds = min(_sample(runtime, task, 3))
            best = max(best, flops / seconds)
            if seconds > LONG_PRODUCT_S:
                break
    return best


def _replayed(runtime: Runtime, task: Work) -> Work:
    """A graph's launch takes its own time, which the floor must have too."""
    graph = runtime.graph()
    graph.warm_up(lambda: task)
    graph.capture(lambda: task, has_preparation=False)
    return graph.stage()


def _sample(runtime: Runtime, task: Work, count: int) -> list[float]:
    return [each.seconds for each in _readings(runtime, task, count, lambda: None)]


def _readings(runtime: Runtime, task: Work, count: int, heartbeat: Callable[[], None]) -> list[Reading]:
    stopwatch, readings = runtime.stopwatch(), []
    if runtime.replays:
        task = _replayed(runtime, task)
    for _ in range(count + 1):
        heartbeat()
        readings.append(stopwatch.time(lambda: task).without_outputs())
    if runtime.replays:
        # The graph and its memory go when this returns.
        runtime.synchronize()
    return readings[1:]
