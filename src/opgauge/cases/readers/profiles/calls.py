"""These records hold a profile's calls, in the form that both kinds of trace are read into."""

from array import array
from collections.abc import Sequence
from enum import Enum
from typing import Any

from msgspec import Struct

from opgauge.records.arguments import DTYPES, Dtype
from opgauge.records.errors import CaseFileError

MAX_DISTINCT_CALLS = 500_000
# A profile names a dtype by its C++ type, as the compiler that built PyTorch spells it.
_CPP_TYPES = {
    "long int": Dtype.i64,
    "long long": Dtype.i64,
    "__int64": Dtype.i64,
    "short int": Dtype.i16,
    "signed char": Dtype.i8,
    "unsigned char": Dtype.u8,
    "short unsigned int": Dtype.u16,
    "unsigned short": Dtype.u16,
    "unsigned int": Dtype.u32,
    "long unsigned int": Dtype.u64,
    "unsigned long": Dtype.u64,
    "complex<half>": Dtype.c32,
    "complex<float>": Dtype.c64,
    "complex<double>": Dtype.c128,
}


class Missing(Enum):
    """An argument whose value the profile lacks."""

    # A Chrome trace writes the same blank for None, a string, a device and a list of optional tensors.
    BLANK = "blank"
    # It is known to be neither None nor a tensor.
    VALUE = "value"


class Tensor(Struct, frozen=True):
    """A tensor as a profile has it. A Chrome trace gives no dtype for one in a list, and old traces no strides."""

    shape: tuple[int, ...]
    dtype: Dtype | None
    stride: tuple[int, ...] | None
    may_be_a_number: bool = False


class Call(Struct, frozen=True):
    """One distinct call. `values` is None if it was recorded without shapes. A Chrome trace names no overload `op`."""

    name: str
    values: list[Any] | None
    op: str | None = None


class Profile(Struct):
    """A tree of events, each after its parent. An event has an index into `calls`, and its parent's index or -1."""

    calls: list[Call]
    events: Sequence[int]
    parents: Sequence[int]
    uses_a_gpu: bool


class CallTable:
    """The distinct calls of a file, encoded, and each event's index among them. Millions of events fit."""

    def __init__(self) -> None:
        self.indices: dict[bytes, int] = {}
        self.events = array("q")

    def add(self, encoded: bytes) -> None:
        self.events.append(index := self.indices.setdefault(encoded, len(self.indices)))
        if index >= MAX_DISTINCT_CALLS:
            raise CaseFileError(f"the profile has over {MAX_DISTINCT_CALLS:,} distinct calls; record fewer steps")


def dtype_of(cpp_type: str) -> Dtype | None:
    name = cpp_type.replace("c10::", "").removeprefix("struct ").lower()
    return _CPP_TYPES.get(name) or DTYPES.get(name)


def tensor_of(shape: Any, dtype: Dtype | None, stride: Any, *, may_be_on_host: bool = True) -> Tensor:
    """Raises TypeError for sizes that are not integers."""
    if not all(type(each) is int for each in (*shape, *(stride or ()))):
        raise TypeError("a size is not an integer")
    # PyTorch wraps a Python number in a tensor such as this before the profiler sees it.
    may_be_a_number = may_be_on_host and not shape and dtype in (Dtype.f64, Dtype.i64)
    has_strides = stride is not None and len(stride) == len(shape)
    return Tensor(tuple(shape), dtype, tuple(stride) if has_strides else None, may_be_a_number)
