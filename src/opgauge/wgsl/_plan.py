"""This module holds the records in which a WGSL kernel's buffers and dispatches are kept until they run."""

import math
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field

from opgauge.records.arguments import DTYPES
from opgauge.wgsl._device import Device


@dataclass(frozen=True, eq=False)
class Buffer:
    """A buffer stands for a contiguous tensor on the device. The kernel's Python function cannot read its values."""

    shape: tuple[int, ...]
    dtype: str

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * DTYPES[self.dtype].itemsize


@dataclass(frozen=True)
class Dispatch:
    """A dispatch is one run of a shader's entry point over a grid of workgroups."""

    shader: str
    entry: str
    bindings: dict[str, Buffer]
    workgroups: tuple[int, int, int]
    overrides: tuple[tuple[str, float], ...]
    # What a message about it begins with.
    label: str = ""
    # Whether the shader sees each buffer's padding. If not, `arrayLength` is exact, as it is for a package.
    is_padded: bool = True


@dataclass
class Plan:
    """A plan is everything that one call of a kernel's function asks for: its buffers, and its dispatches in order."""

    limits: Mapping[str, int]
    # Describing the adapter takes a few shaders, and only a package asks for it.
    device: Callable[[], Device] = Device
    # What each buffer holds at the start. None means that its contents are undefined.
    contents: dict[Buffer, bytes | None] = field(default_factory=dict)
    dispatches: list[Dispatch] = field(default_factory=list)
    # The dtype of the tensor that a buffer is returned as, where that is not the buffer's own.
    read_as: dict[Buffer, str] = field(default_factory=dict)

    def new_buffer(self, shape: Sequence[int], dtype: str, contents: bytes | None = None) -> Buffer:
        if dtype not in DTYPES:
            raise ValueError(f"unknown dtype {dtype!r}; expected a name such as 'float32'")
        buffer = Buffer(tuple(map(operator.index, shape)), DTYPES[dtype].torch_name)
        if min(buffer.shape, default=0) < 0:
            raise ValueError(f"a buffer cannot have the shape {buffer.shape}")
        self.contents[buffer] = contents
        return buffer

    def owns(self, value: object) -> bool:
        return isinstance(value, Buffer) and value in self.contents

    @contextmanager
    def recording(self) -> Iterator[None]:
        """Makes this the plan to which the functions of `opgauge.wgsl` add."""
        token = _current.set(self)
        try:
            yield
        finally:
            _current.reset(token)


_current: ContextVar[Plan] = ContextVar("plan")


def current_plan() -> Plan:
    plan = _current.get(None)
    if plan is None:
        raise NotImplementedError("opgauge.wgsl works only inside a kernel's function, under --device webgpu")
    return plan
