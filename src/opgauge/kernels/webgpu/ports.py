"""This module puts an ONNX call in a package's terms: which input is which port, and which values are attributes."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import msgspec
import numpy

from opgauge.cases.readers.webgpu.ports import Ports, Side, _Manifest
from opgauge.kernels.webgpu.manifest import Manifest
from opgauge.kernels.webgpu.scope import is_same
from opgauge.records.webgpu_dtypes import STORAGE
from opgauge.wgsl._plan import Buffer, current_plan


class Matched(NamedTuple):
    """A call's arguments, under the manifest's names."""

    inputs: dict[str, Buffer]
    attrs: dict[str, Any]
    args: dict[str, Any]


def in_onnx_order(manifest: Manifest, side: Side) -> list[str | None]:
    """The port at each of ONNX's positions, placed just as the ports of a case file are."""
    names = list(getattr(manifest, side))
    onnx = {name: {"onnx": port.onnx} if port.onnx else {} for name, port in getattr(manifest, side).items()}
    named = {"domain": manifest.domain, "name": manifest.name, "conformance": manifest.conformance, side: onnx}
    try:
        return Ports(manifest.op, msgspec.convert(named, _Manifest)).arrange(side, names)
    except ValueError:
        # It has more ports than ONNX's operator.
        return names


def match_call(
    manifest: Manifest,
    ports: Sequence[str | None],
    positional: Mapping[str, Any],
    keyword: Mapping[str, Any],
    defaults: Mapping[str, Any],
) -> Matched:
    """`positional` has the inputs in order, under ONNX's names. Raises NotImplementedError for one with no place.

    A package takes some of ONNX's inputs as attributes or scalars, such as a reduction's `axes`.
    """
    scalars = {_plain(each.onnx or name): name for name, each in manifest.args.items()}
    scalars |= {_plain(name): name for name in [*manifest.args, *manifest.attributes]}
    given = {scalars.get(_plain(name), name): value for name, value in keyword.items() if value is not None}
    matched = Matched({}, {}, {})
    for port, (formal, value) in zip([*ports, *[None] * len(positional)], positional.items(), strict=False):
        if port is not None and isinstance(value, Buffer):
            matched.inputs[port] = value
        elif value is not None:
            if (name := scalars.get(_plain(formal))) is None:
                raise NotImplementedError(f"the package has no input `{formal}`")
            values = values_of(value).tolist() if isinstance(value, Buffer) else [value]
            is_scalar = name in manifest.args or not isinstance(manifest.defaults.get(name, []), list)
            given[name] = values[0] if is_scalar and len(values) == 1 else values
    for name, value in given.items():
        if name in manifest.args:
            matched.args[name] = bool(value) if manifest.args[name].kind == "bool" else _as_json(name, value)
        elif name in manifest.attributes or not is_same(value, defaults.get(name)):
            is_flag = isinstance(manifest.defaults.get(name), bool) and value in (0, 1)
            matched.attrs[name] = bool(value) if is_flag else _as_json(name, value)
    return matched


def values_of(buffer: Buffer) -> Any:
    """An input's elements, as a flat array."""
    if buffer.dtype not in {*STORAGE, "float64"}:
        raise NotImplementedError(f"a package cannot take {buffer.dtype}")
    return numpy.frombuffer(current_plan().contents[buffer] or b"", buffer.dtype)


def _plain(name: str) -> str:
    return name.lower().replace("_", "")


def _as_json(name: str, value: Any) -> Any:
    """JavaScript has one kind of number, so 2.0 must reach a template as 2."""
    if isinstance(value, list | tuple):
        return [_as_json(name, item) for item in value]
    if not isinstance(value, int | float | str):
        raise NotImplementedError(f"a package cannot take a tensor for the attribute `{name}`")
    return int(value) if isinstance(value, float) and value.is_integer() else value
