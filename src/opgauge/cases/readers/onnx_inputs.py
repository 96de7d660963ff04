"""This module chooses the sizes that an ONNX model leaves open, and makes up its inputs from their names."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy
import onnx

from opgauge.cases.readers.onnx_values import Value
from opgauge.records.errors import OpgaugeError

COLOURS = 3
# A tensor of floats this small holds settings, such as a speed, for which 1 is neutral.
MOST_SETTINGS = 16
# The keys and values of a decoder's own earlier tokens. Those of an encoder's output do not grow.
_CACHE = re.compile(r"past(?!.*(encoder|cross))")


@dataclass(frozen=True, kw_only=True)
class Sizes:
    """What the user has asked for. A model with a cache reads a prompt, or else `decodes` one token after it."""

    batch: int
    length: int
    decodes: bool = False
    by_name: Mapping[str, int] = field(default_factory=dict)


class ModelInputs:
    """A model's inputs as values. `chosen` holds the size that each named dimension was given."""

    def __init__(self, ports: Sequence[onnx.ValueInfoProto], sizes: Sizes) -> None:
        names = dict.fromkeys(dim.dim_param for port in ports for dim in port.type.tensor_type.shape.dim)
        names.pop("", None)
        if unknown := sizes.by_name.keys() - names:
            raise OpgaugeError(f"--size {min(unknown)}: the model's open sizes are {', '.join(names) or 'not named'}")
        self.chosen, self._sizes = dict(sizes.by_name), sizes
        self._has_cache = any(_CACHE.match(port.name) for port in ports)
        self._cached = sizes.length if self._has_cache and sizes.decodes else 0
        self._new = 1 if self._cached else sizes.length
        self._ports = {port.name: port for port in ports}
        self.values = {port.name: self._value(port) for port in ports}

    def set_head_size(self, cache: str, size: int) -> None:
        """An exporter may leave a cache's last size open too. Only the attention that reads it says what it must be."""
        dims = self._ports[cache].type.tensor_type.shape.dim if cache in self._ports else ()
        if dims and (name := dims[-1].dim_param) and name not in self._sizes.by_name:
            self.chosen[name] = size
            value, fitted = self.values[cache], self._value(self._ports[cache])
            value.type, value.source, value.known = fitted.type, fitted.source, None

    def resolved(self, declared: onnx.TypeProto) -> onnx.TypeProto:
        """Returns a type that the file declares, with the sizes that its names were given."""
        kind = onnx.TypeProto()
        kind.CopyFrom(declared)
        for dim in kind.tensor_type.shape.dim:
            if dim.dim_param in self.chosen:
                dim.dim_value = self.chosen[dim.dim_param]
        return kind

    def _value(self, port: onnx.ValueInfoProto) -> Value:
        dims = port.type.tensor_type.shape.dim
        if not port.type.tensor_type.HasField("shape"):
            return Value(port.type)
        shape = [
            dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else self._size(port, place)
            for place, dim in enumerate(dims)
        ]
        kind = port.type.tensor_type.elem_type
        return Value(onnx.helper.make_tensor_type_proto(kind, shape), partial(self._made_up, port.name, kind, shape))

    def _size(self, port: onnx.ValueInfoProto, place: int) -> int:
        dims = port.type.tensor_type.shape.dim
        name, usual = dims[place].dim_param, self._sizes.length if place else self._sizes.batch
        if place and "channel" in name:
            usual = COLOURS
        elif place and self._has_cache and "encoder" not in port.name and name not in self._sizes.by_name:
            # Exporters give the mask and the new tokens one name for their two lengths, so names are no guide here.
            if _CACHE.match(port.name) and place == len(dims) - 2:
                return self._noted(name, self._cached)
            if "mask" in port.name and place == len(dims) - 1:
                return self._noted(name, self._cached + self._new)
            if not port.name.startswith("past") and "batch" not in name:
                return self._noted(name, self._new)
        return self.chosen.setdefault(name, usual) if name else usual

    def _noted(self, name: str, size: int) -> int:
        if name:
            self.chosen.setdefault(name, size)
        return size

    def _made_up(self, name: str, kind: int, shape: list[int]) -> Any:
        """Nothing is padded or masked, and every token is the first of the vocabulary."""
        dtype = onnx.helper.tensor_dtype_to_np_dtype(kind)
        contents: Any = 0
        if name == "use_cache_branch":
            contents = self._cached > 0
        elif "mask" in name or dtype.kind == "b":
            contents = 1
        elif dtype.kind not in "iu":
            is_setting = numpy.prod(shape) <= MOST_SETTINGS
            contents = 1 if is_setting else numpy.random.default_rng(0).normal(0, 0.1, shape)
        elif "position" in name and shape:
            contents = self._cached + numpy.arange(shape[-1])
        elif re.search("len(gth)?s?$", name):
            contents = self._cached if name.startswith("past") else self._new
        return numpy.broadcast_to(contents, shape).astype(dtype, order="C")
