"""These records describe one case of a bench.json or a test.json. The two have one schema, and use different fields."""

from collections.abc import Iterator
from typing import Any

import msgspec
from msgspec import Struct

METRIC_TYPES = ("bandwidth", "gflops")


class Port(Struct, rename="camel"):
    """An input or an output. An input's values come from `data`, or else from `dist` and the fields after it."""

    dtype: str
    shape: list[int]
    data: dict[str, Any] | None = None
    dist: str = "normal"
    seed: int | None = None
    scale: float | None = None
    offset: float | None = None
    signed: bool | None = None
    min: int | float | None = None
    max: int | float | None = None
    value: Any = 0
    mod: int | None = None
    step: int = 1
    # How far an output may be from its `data`, absolutely and as a share of each value.
    tolerance: float | None = None
    rel_tolerance: float | None = None

    @property
    def kind(self) -> str:
        """The name of what gives its values, in lower case."""
        return str(self.dist if self.data is None else self.data.get("kind")).strip().lower()


class Metric(Struct):
    """A formula for a case's work, such as the bytes that it moves."""

    type: str = ""
    value: Any = None


class Bench(Struct):
    """The `bench` object of a case, which says how its speed is to be reported."""

    primary: bool = False
    metrics: list[Metric] = []


class CaseEntry(Struct, rename="camel"):
    """One entry in the file's list of cases."""

    name: str | None = None
    preset: str | None = None
    inputs: dict[str, Port] = {}
    outputs: dict[str, Port] = {}
    attrs: dict[str, Any] = {}
    # Numbers that ONNX takes as an input tensor and a package takes from the host, such as TopK's `k`.
    args: dict[str, Any] = {}
    # Names for the metrics to use.
    vars: dict[str, Any] = {}
    bench: Bench = msgspec.field(default_factory=Bench)
    tunables: dict[str, Any] = {}
    # It is checked apart, so that a bad one does not cost the case.
    tunable_space: Any = None
    # These hold for each output that has none of its own.
    tolerance: float = 1e-7
    rel_tolerance: float = 0.0


# The extra names need nothing done. Every case is judged on every device that can compile its shaders, and NaN must
# match the oracle's.
_CASE_FIELDS = {*CaseEntry.__struct_encode_fields__, "provenance", "skipGpu", "requires", "allowNaN"}
_PORT_FIELDS = {*Port.__struct_encode_fields__, "allowNaN"}
_DATA_FIELDS = {"values": {"values"}, "cycle": {"values"}, "constant": {"value"}, "linspace": {"start", "end"}}


def unknown_fields(entry: dict[str, Any], case: CaseEntry) -> Iterator[str]:
    """Yields the name of each field and metric in the entry that `case` leaves out."""
    yield from set(entry) - _CASE_FIELDS
    yield from (f"bench.{key}" for key in entry.get("bench", {}) if key not in Bench.__struct_fields__)
    yield from (f"metric {each.type}" for each in case.bench.metrics if each.type.strip().lower() not in METRIC_TYPES)
    for side, ports in (("inputs", case.inputs), ("outputs", case.outputs)):
        for name, port in ports.items():
            yield from (f"{side}.*.{key}" for key in entry[side][name] if key not in _PORT_FIELDS)
            if port.data is not None and port.kind in _DATA_FIELDS:
                yield from (f"{side}.*.data.{key}" for key in port.data.keys() - _DATA_FIELDS[port.kind] - {"kind"})
