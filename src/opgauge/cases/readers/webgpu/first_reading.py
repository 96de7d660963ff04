"""This module spells a case as opgauge 0.1.0 did, so that the case keeps the id that it had then.

That release ignored `args`, an input's range and offset, and the manifest's names for the ports. A case that uses one
of those now has other argument text, but users have its id in their scripts and run folders.
"""

from typing import Any

from opgauge.cases.readers.webgpu.ports import counted_outputs, first_arrangement
from opgauge.cases.readers.webgpu.schema import CaseEntry, Port
from opgauge.cases.readers.webgpu.tensors import FORMULA, plain_value, port_tensor
from opgauge.records.arguments import Arguments, TensorSpec


def first_reading(op: str, case: CaseEntry, fixtures: Any) -> str | None:
    """Returns the argument text, or None for a case that the release refused."""
    try:
        inputs = first_arrangement(op, "inputs", list(case.inputs))
        tensors = [None if name is None else _tensor(case.inputs[name], fixtures) for name in inputs]
        counted = counted_outputs(op, first_arrangement(op, "outputs", list(case.outputs)))
        return str(Arguments(tensors, {name: plain_value(value) for name, value in case.attrs.items()} | counted))
    except ValueError:
        return None


def _tensor(port: Port, fixtures: Any) -> TensorSpec:
    if port.dist.strip().lower() != "normal" or port.kind not in ("normal", "values", FORMULA):
        raise ValueError("the release had no such values")
    return port_tensor(Port(port.dtype, port.shape, port.data, seed=port.seed, scale=port.scale), fixtures)
