"""The file in which `tune` keeps the calls that a model makes of one definition. It is a source of cases."""

from pathlib import Path

import msgspec
from msgspec import Struct, msgpack

from opgauge.cases.sources import FUSED_FOLDER
from opgauge.records.errors import OpgaugeError

FORMAT_VERSION = 1
SUFFIX = ".calls"


class SeenTensor(Struct, frozen=True, kw_only=True, tag="tensor"):
    """A tensor of a call. Integers and tables keep their `values`, and others are drawn like those that were seen."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: str
    requires_grad: bool
    values: bytes | None = None
    mean: float = 0.0
    deviation: float = 1.0
    is_positive: bool = False


class ModelCall(Struct, frozen=True, kw_only=True):
    """One distinct call. It is the definition's own case at position `like`, with other tensors and floats."""

    # Its case's arguments.
    args: str
    like: int
    # For each leaf of that case's arguments, what takes its place, if anything does.
    leaves: list[SeenTensor | float | None]
    count: int


class ModelCalls(Struct, frozen=True, kw_only=True):
    """The whole file."""

    format: int = FORMAT_VERSION
    # The definition's file. One of the `fused` suite has only its name, so that it is found wherever opgauge is.
    definition: str
    model: str
    calls: list[ModelCall]
    # The position of the definition's smallest case. It is judged too, since the search needs a small call.
    smallest: int

    @property
    def definition_file(self) -> Path:
        return FUSED_FOLDER / self.definition


class _Versioned(Struct):
    format: int


def decoded(content: bytes, file: object) -> ModelCalls:
    try:
        if (version := msgpack.decode(content, type=_Versioned).format) != FORMAT_VERSION:
            raise OpgaugeError(f"{file}: it has format {version}, and this opgauge reads {FORMAT_VERSION}; upgrade it")
        return msgpack.decode(content, type=ModelCalls)
    except msgspec.DecodeError as error:
        raise OpgaugeError(f"{file}: it is not a file of calls as `tune` writes them: {error}") from None
