"""A port is a named input or output. This module puts ports in ONNX's order, since kernels take them by position."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal

import msgspec
from msgspec import Struct

from opgauge.records.arguments import ONNX_DOMAINS, OUTPUT_COUNT, STANDARD
from opgauge.records.errors import missing_extra

SCAN = "ai.onnx.Scan"
# Hugging Face's Scan is a prefix sum, not the standard's loop over a graph.
_SCAN_PORTS = {"inputs": ["initial_state", "scan_input"], "outputs": ["final_state", "scan_output"]}

Side = Literal["inputs", "outputs"]


class _Manifest(Struct):
    """The part of a package's manifest that names its operator and its ports."""

    domain: str = "ai.onnx"
    name: str = ""
    conformance: Any = None
    inputs: dict[str, dict[str, Any]] = {}
    outputs: dict[str, dict[str, Any]] = {}


def manifest_beside(case_file: Path) -> _Manifest:
    """Returns an empty one if there is none to read. Its faults are reported when the package is loaded as a kernel."""
    with suppress(OSError, ValueError, RecursionError, msgspec.ValidationError):
        return msgspec.convert(json.loads(case_file.with_name("manifest.json").read_bytes()), _Manifest)
    return _Manifest()


class Ports:
    """The ports of one operator. A package's manifest says which of ONNX's each of its own names stands for."""

    def __init__(self, op: str, manifest: _Manifest) -> None:
        self.op = op
        self._manifest = manifest if op == f"{manifest.domain}.{manifest.name}" else _Manifest()

    def arrange(self, side: Side, names: list[str]) -> list[str | None]:
        """Returns the names in ONNX's order. None stands for an optional port that is left out before a later one."""
        declared = getattr(self._manifest, side)
        if self._manifest.conformance == "internal-lowering" and self.op != SCAN:
            return _arranged(self.op, side, list(declared), {name: name for name in names})
        if (formal := _formal_names(self.op, side)) is None:
            return list(sorted(names, key=list(declared).index) if set(names) <= set(declared) else names)
        # Packages end many names with a T, as in `biasT`.
        known = {_plain(each) for each in formal}
        spellings = {name: name if _plain(name) in known else name.removesuffix("T") for name in names}
        stated = {name: str(port["onnx"]) for name, port in declared.items() if name in names and "onnx" in port}
        return _arranged(self.op, side, formal, spellings | stated)


def first_arrangement(op: str, side: Side, names: list[str]) -> list[str | None]:
    """Arranges the ports as opgauge 0.1.0 did, by the names of the standard's operators alone."""
    formal = _formal_names(op, side, knows_contrib=False)
    return list(names) if formal is None else _arranged(op, side, formal, {name: name for name in names})


def counted_outputs(op: str, outputs: list[str | None]) -> dict[str, int]:
    """Returns the keyword that asks for this many outputs, if one is needed."""
    return {OUTPUT_COUNT: len(outputs)} if len(outputs) > 1 and op != SCAN else {}


def _arranged(op: str, side: Side, formal: list[str], spellings: dict[str, str]) -> list[str | None]:
    """Names are matched whatever their case and underscores. The rest take the free places in the file's order."""
    if len(spellings) > len(formal):
        raise ValueError(f"{op} has the {side} {formal}, not {list(spellings)}")
    by_spelling = {_plain(spelling): name for name, spelling in spellings.items()}
    placed = [by_spelling.pop(_plain(each), None) for each in formal]
    unmatched = (name for name in spellings if name not in placed)
    arranged = [next(unmatched, None) if name is None else name for name in placed]
    while arranged and arranged[-1] is None:
        arranged.pop()
    return arranged


def _plain(name: str) -> str:
    return name.strip().lower().replace("_", "")


def _formal_names(op: str, side: Side, *, knows_contrib: bool = True) -> list[str] | None:
    """Returns ONNX's names for the ports. It is None for a variadic or unknown operator."""
    if op == SCAN:
        return _SCAN_PORTS[side]
    if not op.startswith(ONNX_DOMAINS if knows_contrib else STANDARD):
        return None
    try:
        from opgauge.cases.readers.onnx_schemas import find_schema, is_contrib

        schema = find_schema(op)
    except ModuleNotFoundError:
        if op.startswith(STANDARD):
            raise ValueError(missing_extra(f"reading cases of {op}", "onnx")) from None
        return None
    if schema is None or (is_contrib(schema) and not knows_contrib):
        return None
    ports = getattr(schema, side)
    return None if any(port.option.name == "Variadic" for port in ports) else [port.name for port in ports]
