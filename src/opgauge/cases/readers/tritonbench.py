"""This module reads TritonBench's JSON inputs: for each operator, a list of rows with `inputs` and a `count`."""

import ast
import logging
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from opgauge.cases.merging.rows import Row
from opgauge.cases.readers.located_json import LocatedObject, decode_located
from opgauge.records.argument_text import parse_arguments, tensor_spec
from opgauge.records.arguments import Arguments
from opgauge.records.errors import CaseFileError

log = logging.getLogger(__name__)

_START = re.compile(r"^[^\S\n]*\{", re.MULTILINE)
_COUNT = re.compile(r"([0-9]{1,18})(\.0)?")
_MARK = re.compile(r'"tritonbench_(ops|loader)"\s*:|"inputs"\s*:\s*"\(')
# A row of a matrix product gives sizes by name. These are the operator and the dimensions of its operands.
_PRODUCTS = {
    "gemm": ("mm", ("MK", "KN")),
    "mm": ("mm", ("MK", "KN")),
    "addmm": ("addmm", ("MN", "MK", "KN")),
    "bmm": ("bmm", ("BMK", "BKN")),
}


def is_tritonbench(text: str) -> bool:
    return _MARK.search(text) is not None and _START.search(text) is not None


def read_tritonbench(text: str, path: Path) -> Iterator[Row]:
    start = next(_START.finditer(text)).end() - 1
    lists, _ = decode_located(text, start, 1 + text.count("\n", 0, start))
    lists.pop("metadata", None)
    others = [name for name in lists if name not in _PRODUCTS and not name.startswith("aten.")]
    cause = f"TritonBench's inputs for {', '.join(others)[:200]} are for its own code, and not for an ATen operator"
    if others and len(others) == len(lists):
        raise CaseFileError(f"{cause}; opgauge reads those for {', '.join(_PRODUCTS)} and aten.*")
    if others:
        log.warning("%s: %s, so they are left out", path, cause)
    for name, records in lists.items():
        if name not in others:
            yield from (_row(name, each, path.stem) for each in (records if type(records) is list else [records]))


def _row(name: str, record: Any, model: str) -> Row:
    place = f"line {record.line}" if isinstance(record, LocatedObject) else name
    if not isinstance(record, dict) or type(inputs := record.get("inputs")) is not str:
        raise CaseFileError("a row must be an object with the text `inputs`", place=place)
    if not (digits := _COUNT.fullmatch(written := str(record.get("count", 1)))):
        raise CaseFileError(f"`count` must be a whole number, not {written[:80]}", place=place)
    count = int(digits[1])
    if name not in _PRODUCTS:
        return Row(place, name, inputs, model, count)
    op, operands = _PRODUCTS[name]
    try:
        return Row(place, f"aten.{op}.default", _product(inputs, operands), model, count)
    except KeyError as error:
        raise CaseFileError(f"the inputs of {name} lack {error}", place=place) from None
    except (RecursionError, SyntaxError, TypeError, ValueError) as error:
        raise CaseFileError(f"cannot read the inputs of {name}: {str(error)[:200]}", place=place) from None


def _product(inputs: str, operands: tuple[str, ...]) -> str:
    if (given := parse_arguments(inputs)).positional:
        return inputs
    named = given.keyword
    dtype = str(getattr(named["dtype"], "name", named["dtype"])).removeprefix("torch.").replace("fp", "f")
    strides = named.get("strides") or [None] * len(operands)
    strides = ast.literal_eval(strides) if type(strides) is str else strides
    if len(strides) != len(operands):
        raise ValueError(f"expected the strides of {len(operands)} tensors, found {len(strides)}")
    tensors = []
    for axes, stride in zip(operands, strides, strict=True):
        # A bias with one stride is a vector.
        shape = [int(named[axis]) for axis in ("N" if axes == "MN" and stride and len(stride) == 1 else axes)]
        tensors.append(tensor_spec(shape, dtype, stride and list(stride)))
    return str(Arguments(tensors, {}))
