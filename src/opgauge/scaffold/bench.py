"""This module writes a case as an entry of a new package's bench.json, where that format can state it."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import torch

from opgauge.judge.inputs.inputs import Inputs
from opgauge.ops import find_operator
from opgauge.records.argument_text import parse_arguments
from opgauge.records.arguments import OPSET, OUTPUT_COUNT, Arguments, TensorSpec
from opgauge.records.case import Case
from opgauge.records.errors import Unjudgeable
from opgauge.records.webgpu_dtypes import STORAGE

# An entry states its outputs' shapes, which only running the case shows for every operator.
MOST_BYTES_RUN = 2**27


def bench_entry(
    case: Case, manifest: Mapping[str, Any], inputs: Sequence[str], outputs: Sequence[str]
) -> dict[str, Any] | None:
    """None if the format cannot state the case. `inputs` and `outputs` name what is at each of ONNX's positions."""
    call = parse_arguments(case.args)
    keyword = {name: value for name, value in call.keyword.items() if name not in (OPSET, OUTPUT_COUNT)}
    ports = {}
    for name, spec in zip(inputs, call.positional, strict=False):
        if not (spec is None or _is_plain(spec)):
            return None
        if spec is not None and name in manifest["inputs"]:
            ports[name] = _input(spec)
        elif spec is not None:
            if spec.values is None:
                return None
            keyword[name.lower()] = spec.values[0] if name.lower() in manifest.get("args", ()) else list(spec.values)
    if any(isinstance(value, TensorSpec) for value in keyword.values()) or case.nbytes > MOST_BYTES_RUN:
        return None
    newest = Arguments(call.positional, {name: value for name, value in call.keyword.items() if name != OPSET})
    if (results := _results(case.op, newest)) is None:
        return None
    # The format has no opset, so the newest version of the operator must mean the same for this call.
    if OPSET in call.keyword and not _are_alike(results, _results(case.op, call)):
        return None
    args = {name: keyword.pop(name) for name in manifest.get("args", ()) if name in keyword}
    shown = {
        name: _port(each.dtype, each.shape) for name, each in zip(outputs, results, strict=False) if each is not None
    }
    entry = {"name": case.name or case.id, "attrs": keyword, "args": args, "inputs": ports, "outputs": shown}
    return {key: value for key, value in entry.items() if value or key == "inputs"}


def _is_plain(spec: Any) -> bool:
    """Whether it has no layout or distribution of its own, and no value that JSON lacks."""
    if not isinstance(spec, TensorSpec) or spec.dtype.torch_name not in STORAGE:
        return False
    is_finite = all(abs(value) < torch.inf for value in spec.values or ())
    return is_finite and spec == TensorSpec(spec.shape, spec.dtype, None, spec.seed, spec.scale, spec.values)


def _input(spec: TensorSpec) -> dict[str, Any]:
    data = None if spec.values is None else {"kind": "values", "values": list(spec.values)}
    given = {"data": data, "seed": spec.seed, "scale": spec.scale}
    return _port(spec.dtype.torch_name, spec.shape) | {key: each for key, each in given.items() if each is not None}


def _port(dtype: object, shape: Sequence[int]) -> dict[str, Any]:
    return {"dtype": str(dtype).removeprefix("torch."), "shape": list(shape)}


def _results(op: str, call: Arguments) -> Sequence[torch.Tensor | None] | None:
    """None if the call cannot be run. The judge will say why, when it reads the case from the other case file."""
    try:
        stock = find_operator(op, call, "cpu")
    except Unjudgeable:
        return None
    for operator in filter(None, [stock, stock.fallback]):
        # ONNX Runtime's errors have no common class.
        with suppress(Exception):
            returned = Inputs(operator, 0, torch.device("cpu")).copy().run(operator.baseline)
            return returned if isinstance(returned, list | tuple) else [returned]
    return None


def _are_alike(first: object, second: object) -> bool:
    try:
        torch.testing.assert_close(first, second, equal_nan=True)
    except (AssertionError, TypeError):
        return False
    return True
