"""The records of a JSON task. Fields that do not bear on the verdict, a workload's `tolerance` too, are passed over."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

Name = Annotated[str, Meta(min_length=1)]
Size = Annotated[int, Meta(ge=0)]
DtypeName = Literal[
    "float64", "float32", "float16", "bfloat16", "float8_e4m3fn", "float8_e5m2", "float4_e2m1", "float4_e2m1fn_x2",
    "int64", "int32", "int16", "int8", "uint8", "bool",
]  # fmt: skip


class ConstAxis(Struct, frozen=True, tag="const"):
    """An axis that has one size in every call."""

    value: Size


class VarAxis(Struct, frozen=True, tag="var"):
    """An axis whose size each workload gives."""


class ExprAxis(Struct, frozen=True, tag="expr"):
    """An axis whose size follows from the others'."""

    expression: Name


class Port(Struct, frozen=True):
    """An input or an output. Its shape holds axes' names or plain sizes, and is None for a Python scalar."""

    shape: list[Name | Size] | None
    dtype: DtypeName
    description: str | None = None


class Interface(Struct, frozen=True, kw_only=True):
    """What a definition's file holds."""

    name: Name
    axes: dict[str, ConstAxis | VarAxis | ExprAxis]
    inputs: dict[str, Port]
    outputs: dict[str, Port]
    # Python source that defines `run`.
    reference: Name
    # Python expressions over the axes and the inputs, which hold in every call.
    constraints: list[str] | None = None
    op_type: str | None = None
    # The function of the reference that makes the inputs of type `custom`.
    custom_inputs_entrypoint: str | None = None


class RandomInput(Struct, frozen=True, tag="random"):
    """An input with new values in each draw."""


class ScalarInput(Struct, frozen=True, tag="scalar"):
    """A Python scalar."""

    value: bool | int | float


class CustomInput(Struct, frozen=True, tag="custom"):
    """An input that the definition's own code makes."""


class StoredInput(Struct, frozen=True, tag="safetensors"):
    """A tensor in a safetensors file."""

    path: Name
    tensor_key: str


class Workload(Struct, frozen=True, kw_only=True):
    """One line of a workload file. An input that it leaves out is random."""

    uuid: str | None = None
    axes: dict[str, Size]
    inputs: dict[str, RandomInput | ScalarInput | CustomInput | StoredInput]


class Blob(Struct, frozen=True, kw_only=True, tag="blob"):
    """A stored tensor that has been found. Its bytes stay in their file, since every job carries its definition."""

    # From the definition's folder.
    path: str
    key: str
    sha256: str


class Call(Struct, frozen=True, kw_only=True):
    """One or more workloads that are the same. It has the first one's uuid, and the size of every axis."""

    uuid: str | None
    axes: dict[str, int]
    inputs: dict[str, RandomInput | ScalarInput | CustomInput | Blob]
    count: int = 1


class Task(Struct, frozen=True, kw_only=True):
    """All that a worker needs, which is the one file of the definition's snapshot."""

    interface: Interface
    calls: list[Call]
    # Whether it is SOL-ExecBench's, where an input's name decides the range of its random values.
    shapes_values: bool
