"""The runtime for WGSL kernels."""

import itertools
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property
from typing import Any

import numpy
import torch
import wgpu
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_map, tree_map_only

from opgauge.host.limits import HostLimits
from opgauge.records.errors import Unjudgeable
from opgauge.records.job import Environment
from opgauge.runtimes.runtime import POISON_BYTES, Runtime, Stopwatch, Work, software_details
from opgauge.runtimes.webgpu import loop_limit
from opgauge.runtimes.webgpu.adapter import Adapter, ShaderError
from opgauge.runtimes.webgpu.ceilings import MOST_WORKGROUPS, WORKGROUP_FLOPS, plan_arithmetic, plan_stream
from opgauge.runtimes.webgpu.describe import describe
from opgauge.runtimes.webgpu.program import Program, largest_buffer
from opgauge.runtimes.webgpu.timing import Timestamps, plan_spin
from opgauge.wgsl._device import Device
from opgauge.wgsl._plan import Buffer, Plan


class WebGpu(Runtime):
    """A WebGPU adapter, timed by timestamp queries. It turns the judge's tensors into buffers, and back."""

    name = "webgpu"
    device = torch.device("cpu")
    keeps_non_finite = False

    def __init__(self) -> None:
        self._adapter = Adapter()
        self._host = HostLimits()
        self._poisons = itertools.cycle(POISON_BYTES)
        # The plan of the last call that had inputs, which the judge's own shaders do not.
        self._last_plan: Plan | None = None

    def environment(self) -> Environment:
        info = self._adapter.info
        details = {"wgpu": wgpu.__version__, "backend": info["backend_type"], "driver": info["description"]}
        timer = "timestamp queries, warm cache"
        return Environment(device=self.name, hardware=info["device"], timer=timer, details=software_details() | details)

    def stopwatch(self) -> Stopwatch:
        if "timestamp-query" not in self._adapter.features:
            raise Unjudgeable(f"{self._adapter.info['device']} has no timestamp queries; --no-timing needs none")
        return self._timestamps

    @cached_property
    def _timestamps(self) -> Timestamps:
        """The one stopwatch that all work shares, since what it learns is about the device and not the work."""
        return Timestamps(
            self._adapter, None if self._adapter.info["adapter_type"] == "CPU" else self.stage(plan_spin, [], {})
        )

    @cached_property
    def _described(self) -> Device:
        return describe(self._adapter)

    def free_bytes(self) -> int:
        return self._host.free_bytes()

    def synchronize(self) -> None:
        """Every run ends by reading something back, so all that is left is to see if the device lives."""
        self._adapter.raise_if_lost()

    def stage(self, kernel: Callable[..., Any], positional: list[Any], keyword: dict[str, Any]) -> Program:
        plan, inputs = Plan(self._adapter.limits, lambda: self._described), {}

        def upload(tensor: torch.Tensor) -> Buffer:
            buffer = plan.new_buffer(tensor.shape, str(tensor.dtype).removeprefix("torch."), _bytes_of(tensor))
            inputs[buffer] = tensor
            return buffer

        # These conversions are not the kernel's, so the judge's watch should not see them.
        with _disable_current_modes():
            buffers, options = tree_map_only(torch.Tensor, upload, (positional, keyword))
        with plan.recording():
            returned = kernel(*buffers, **options)
        self._last_plan = plan if inputs else self._last_plan

        def collect(program: Program) -> object:
            def output(value: object) -> torch.Tensor | None:
                if isinstance(value, Buffer) and plan.owns(value):
                    if value in inputs:
                        return inputs[value]
                    return _tensor_of(program.download(value), value, plan.read_as.get(value, value.dtype))
                if value is not None:
                    raise TypeError(f"a WebGPU kernel returns buffers of opgauge.wgsl, not a {type(value).__name__}")
                return None

            with _disable_current_modes():
                # What a shader did to an input shows in the judge's tensor, as on any other device.
                for buffer, tensor in inputs.items():
                    if (after := program.download(buffer)).tobytes() != plan.contents[buffer]:
                        _write_back(tensor, _tensor_of(after, buffer, buffer.dtype))
                return tree_map(output, returned)

        return Program(self._adapter, plan, next(self._poisons), collect)

    def stream(self, nbytes: int, *, reads: bool) -> Work:
        return self.stage(lambda: plan_stream(nbytes, largest_buffer(self._adapter), reads=reads), [], {})

    def working_dtypes(self, dtype: torch.dtype) -> list[torch.dtype]:
        has_half = dtype is torch.float16 and "shader-f16" in self._adapter.features
        return [torch.float16, torch.float32] if has_half else [torch.float32]

    def product(self, size: int, dtype: torch.dtype, *, as_convolution: bool) -> tuple[Work, int]:
        workgroups = min(-(-2 * size**3 // WORKGROUP_FLOPS), MOST_WORKGROUPS)
        work = self.stage(lambda: plan_arithmetic(workgroups, half=dtype is torch.float16), [], {})
        return work, workgroups * WORKGROUP_FLOPS

    def known_fault(self) -> str | None:
        # A shader that cannot take the counter's binding gets no note.
        with suppress(ShaderError, Unjudgeable):
            if self._last_plan and self._cuts_loops_short and loop_limit.has_long_loops(self._adapter, self._last_plan):
                return loop_limit.NOTE
        return None

    @cached_property
    def _cuts_loops_short(self) -> bool:
        return loop_limit.cuts_loops_short(self._adapter)


def _bytes_of(tensor: torch.Tensor) -> bytes:
    return torch.empty(tensor.numel(), dtype=tensor.dtype).copy_(tensor.flatten()).view(torch.uint8).numpy().tobytes()


def _tensor_of(memory: memoryview, buffer: Buffer, dtype: str) -> torch.Tensor:
    if dtype != buffer.dtype and buffer.size:
        # A boolean keeps its low byte, so that one which was never written does not pass for true.
        memory = numpy.frombuffer(memory, buffer.dtype).astype("uint8" if dtype == "bool" else dtype).data
    tensor = torch.empty(buffer.size, dtype=getattr(torch, dtype))
    tensor.view(torch.uint8).numpy()[:] = numpy.frombuffer(memory, numpy.uint8)
    return tensor.view(buffer.shape)


def _write_back(tensor: torch.Tensor, values: torch.Tensor) -> None:
    """A broadcast dimension has one element in memory, which takes the first of its values."""
    first = tuple(slice(None) if step else slice(1) for step in tensor.stride())
    tensor[first].copy_(values[first])
