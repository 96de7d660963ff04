"""The runnable form of the buffers and dispatches that a WGSL kernel has planned."""

from collections.abc import Callable
from typing import Any

import wgpu

from opgauge.records.errors import Unjudgeable
from opgauge.runtimes.webgpu.adapter import Adapter, ShaderError
from opgauge.wgsl._plan import Buffer, Dispatch, Plan

# Every buffer ends on a whole vec4, so a shader can read or write its tail as one.
PADDING_BYTES = 16
_USAGE = wgpu.BufferUsage.STORAGE | wgpu.BufferUsage.UNIFORM | wgpu.BufferUsage.COPY_SRC | wgpu.BufferUsage.COPY_DST


def largest_buffer(adapter: Adapter) -> int:
    limit = min(adapter.limits["max-storage-buffer-binding-size"], adapter.limits["max-buffer-size"])
    return limit // PADDING_BYTES * PADDING_BYTES


class Program:
    """A kernel's plan, with its buffers uploaded and its shaders compiled.

    Calling it runs it once, and returns the outputs that `collect` reads from its buffers. Bytes that the plan gives
    no contents hold `poison`.
    """

    def __init__(self, adapter: Adapter, plan: Plan, poison: int, collect: Callable[["Program"], object]) -> None:
        self._adapter = adapter
        self._collect = collect
        self._buffers = {buffer: self._upload(buffer, contents, poison) for buffer, contents in plan.contents.items()}
        self._steps = []
        for dispatch in (each for each in plan.dispatches if all(each.workgroups)):
            try:
                self._steps.append(self._bind(dispatch))
            except ShaderError as error:
                raise ShaderError(f"{dispatch.label}: {error}") if dispatch.label else error from None

    @property
    def is_empty(self) -> bool:
        return not self._steps

    def __call__(self) -> object:
        encoder = self._adapter.device.create_command_encoder()
        self.encode(encoder)
        self._adapter.device.queue.submit([encoder.finish()])
        return self._collect(self)

    def encode(self, encoder: Any, timestamps: dict[str, Any] | None = None) -> None:
        """Records the dispatches as one compute pass, in which WebGPU orders those that share a buffer."""
        compute = encoder.begin_compute_pass(timestamp_writes=timestamps)
        for pipeline, groups, workgroups in self._steps:
            compute.set_pipeline(pipeline)
            for number, group in enumerate(groups):
                compute.set_bind_group(number, group)
            compute.dispatch_workgroups(*workgroups)
        compute.end()

    def download(self, buffer: Buffer) -> memoryview:
        return memoryview(self._adapter.device.queue.read_buffer(self._buffers[buffer]))[: buffer.nbytes]

    def _upload(self, buffer: Buffer, contents: bytes | None, poison: int) -> Any:
        if buffer.nbytes > (limit := largest_buffer(self._adapter)):
            raise Unjudgeable(
                f"a buffer of {buffer.nbytes:,} bytes is past the limit of {self._adapter.info['device']}: "
                f"max-storage-buffer-binding-size allows {limit:,}"
            )
        size = max(-(-buffer.nbytes // PADDING_BYTES), 1) * PADDING_BYTES
        # WebGPU would hand out zeros, and an output that is never written could pass on them.
        data = (contents or b"").ljust(size, bytes([poison]))
        return self._adapter.device.create_buffer_with_data(data=data, usage=_USAGE)

    def _bind(self, dispatch: Dispatch) -> tuple[Any, list[Any], tuple[int, int, int]]:
        pipeline = self._adapter.pipeline(dispatch.shader, dispatch.entry, dispatch.overrides)
        if max(dispatch.workgroups) > (limit := self._adapter.limits["max-compute-workgroups-per-dimension"]):
            raise ShaderError(
                f"{list(dispatch.workgroups)} workgroups are past the adapter's limit: "
                f"max-compute-workgroups-per-dimension is {limit:,}, so spread them over two dimensions"
            )
        entries: list[list[dict[str, Any]]] = [[] for _ in pipeline.layouts]
        for name, (group, binding) in pipeline.bindings.items():
            if name not in dispatch.bindings:
                raise ShaderError(f"`{dispatch.entry}` uses `{name}`, but the bindings are {list(dispatch.bindings)}")
            buffer = dispatch.bindings[name]
            # A binding must hold one element, so an empty buffer is bound with its padding.
            size = {} if dispatch.is_padded or not buffer.nbytes else {"size": -(-buffer.nbytes // 4) * 4}
            entries[group].append({"binding": binding, "resource": {"buffer": self._buffers[buffer], **size}})
        groups = [
            self._adapter.device.create_bind_group(layout=layout, entries=each)
            for layout, each in zip(pipeline.layouts, entries, strict=True)
        ]
        return pipeline.compiled, groups, dispatch.workgroups
