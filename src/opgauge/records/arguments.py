"""These records hold an operator's arguments as data, and give them one canonical text."""

import math
from collections.abc import Callable, Iterator
from enum import Enum
from typing import Any

from msgspec import Struct, structs

from opgauge.records.distributions import PATTERNS, Distribution

# The largest integer that PyTorch, Parquet and the messages to a worker can all hold.
MAX_INTEGER = 2**63 - 1


class Dtype(Enum):
    """A tensor's element type, under its short name in argument text. It knows PyTorch's name and its size."""

    f16 = ("float16", 2)
    bf16 = ("bfloat16", 2)
    f32 = ("float32", 4)
    f64 = ("float64", 8)
    c32 = ("complex32", 4)
    c64 = ("complex64", 8)
    c128 = ("complex128", 16)
    i8 = ("int8", 1)
    i16 = ("int16", 2)
    i32 = ("int32", 4)
    i64 = ("int64", 8)
    u8 = ("uint8", 1)
    u16 = ("uint16", 2)
    u32 = ("uint32", 4)
    u64 = ("uint64", 8)
    b8 = ("bool", 1)
    f8e4m3fn = ("float8_e4m3fn", 1)
    f8e4m3fnuz = ("float8_e4m3fnuz", 1)
    f8e5m2 = ("float8_e5m2", 1)
    f8e5m2fnuz = ("float8_e5m2fnuz", 1)
    f8e8m0fnu = ("float8_e8m0fnu", 1)

    def __init__(self, torch_name: str, itemsize: int) -> None:
        self.torch_name = torch_name
        self.itemsize = itemsize
        self.is_float = "float" in torch_name


DTYPES: dict[str, Dtype] = {
    **{dtype.name: dtype for dtype in Dtype},
    **{dtype.torch_name: dtype for dtype in Dtype},
    "half": Dtype.f16,
    "float": Dtype.f32,
    "double": Dtype.f64,
    "chalf": Dtype.c32,
    "cfloat": Dtype.c64,
    "cdouble": Dtype.c128,
    "short": Dtype.i16,
    "int": Dtype.i32,
    "long": Dtype.i64,
}


class Constant(Struct, frozen=True):
    """A layout or a memory format, such as `torch.strided`, or else `GENERATOR`."""

    name: str


# Stands for a seeded random generator on the device under test.
GENERATOR = Constant("Generator")


class TensorSpec(Struct, frozen=True):
    """A description of a tensor, without its memory. It may list its `values`, or a `seed` and `scale` to draw them."""

    shape: tuple[int, ...]
    dtype: Dtype
    stride: tuple[int, ...] | None = None
    seed: int | None = None
    scale: float | None = None
    values: tuple[int | float, ...] | None = None
    # Elements of storage before it.
    offset: int = 0
    # The name of a structure or a magnitude for its drawn values, from judge/inputs/fills.py.
    fill: str | None = None
    dist: Distribution | None = None

    @property
    def is_fixed(self) -> bool:
        """Whether the case settles its values, so that no seed changes them."""
        return self.values is not None or (self.dist is not None and self.dist[0] in PATTERNS)

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def strides(self) -> tuple[int, ...]:
        return contiguous_strides(self.shape) if self.stride is None else self.stride

    @property
    def span(self) -> int:
        """The elements of storage from its first element to its last, gaps included."""
        if self.stride is None or self.numel == 0:
            return self.numel
        return 1 + sum((size - 1) * step for size, step in zip(self.shape, self.stride, strict=True))

    @property
    def nbytes(self) -> int:
        return self.numel * self.dtype.itemsize

    def __str__(self) -> str:
        text = f"T({list(self.shape)}, {self.dtype.name}"
        if self.stride is not None and self.stride != contiguous_strides(self.shape):
            text += f", stride={self.stride}"
        if self.seed is not None:
            text += f", seed={self.seed}"
        if self.scale is not None:
            text += f", scale={self.scale!r}"
        if self.offset:
            text += f", offset={self.offset}"
        if self.fill is not None:
            text += f", fill={self.fill!r}"
        if self.dist is not None:
            text += f", dist={list(self.dist)}"
        if self.values is not None:
            text += f", values={list(self.values)}"
        return text + ")"


class Arguments(Struct, frozen=True):
    """The arguments of one call. Each is a TensorSpec, Dtype, Constant, number, string, None, or a list of those."""

    positional: list[Any]
    keyword: dict[str, Any]

    def tensors(self) -> Iterator[TensorSpec]:
        return _tensors_in([*self.positional, *self.keyword.values()])

    def map(self, change: Callable[[Any], Any]) -> "Arguments":
        """A copy with `change` applied to every value that is not a list, in order."""
        keyword = self.keyword.items()
        return Arguments(_changed(self.positional, change), {name: _changed(value, change) for name, value in keyword})

    def without_distributions(self) -> "Arguments":
        """A copy that is free to take other sizes and values. A distribution may suit only the recorded sizes."""
        return self.map(lambda each: structs.replace(each, dist=None) if type(each) is TensorSpec else each)

    def __str__(self) -> str:
        """The canonical text. Case ids are hashes of it, so it can never change."""
        keywords = sorted(self.keyword, key=lambda name: (_KEYWORD_RANK.get(name, len(_KEYWORD_RANK)), name))
        pairs = ", ".join(f"{name!r}: {value_text(self.keyword[name])}" for name in keywords)
        items = ", ".join(map(value_text, self.positional)) + ("," if len(self.positional) == 1 else "")
        return f"(({items}), {{{pairs}}})"


# An ONNX operator's name starts with its domain, which is the standard's or that of ONNX Runtime's contrib operators.
STANDARD = "ai.onnx."
CONTRIB = "com.microsoft."
ONNX_DOMAINS = (STANDARD, CONTRIB)

# Keywords that describe an ONNX node and are not its attributes, so no kernel sees them.
OPSET = "_opset"
OUTPUT_COUNT = "_outputs"

# ATen's own order, so that a recorded case reads as it was recorded.
_KEYWORD_RANK = {"dtype": 0, "layout": 1, "device": 2, "pin_memory": 3}


def contiguous_strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    strides, step = [], 1
    for size in reversed(shape):
        strides.append(step)
        step *= max(size, 1)
    return tuple(reversed(strides))


def _changed(value: Any, change: Callable[[Any], Any]) -> Any:
    """This is not a closure, since a recursive one is a reference cycle and would keep `change`'s tensors alive."""
    return [_changed(item, change) for item in value] if type(value) is list else change(value)


def _tensors_in(values: list[Any]) -> Iterator[TensorSpec]:
    for value in values:
        if type(value) is TensorSpec:
            yield value
        elif type(value) is list:
            yield from _tensors_in(value)


def value_text(value: Any) -> str:
    kind = type(value)
    if kind is TensorSpec:
        return str(value)
    if kind is list:
        return f"[{', '.join(map(value_text, value))}]"
    if kind is Dtype:
        return str(value.name)
    if kind is Constant:
        return f"torch.{value.name}"
    return repr(value)
