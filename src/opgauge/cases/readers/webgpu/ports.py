"""A port is a named input or output. This module puts ports in ONNX's order, since kernels take them by position."""

from typing import Literal

from opgauge.records.errors import missing_extra

SCAN = "ai.onnx.Scan"
# Hugging Face's Scan is a prefix sum, not the standard's loop over a graph.
_SCAN_PORTS = {"inputs": ["initial_state", "scan_input"], "outputs": ["final_state", "scan_output"]}


def arrange_ports(op: str, side: Literal["inputs", "outputs"], names: list[str]) -> list[str | None]:
    """The names in ONNX's order. None stands for an optional port that is left out before a later one.

    Names are matched whatever their case and underscores. The rest take the free places in the file's order.
    """
    formal = _formal_names(op, side)
    if formal is None:
        return list(names)
    if len(names) > len(formal):
        raise ValueError(f"{op} has the {side} {formal}, not {names}")
    by_spelling = {_plain(name): name for name in names}
    placed = [by_spelling.pop(_plain(each), None) for each in formal]
    unmatched = (name for name in names if name not in placed)
    arranged = [next(unmatched, None) if name is None else name for name in placed]
    while arranged and arranged[-1] is None:
        arranged.pop()
    return arranged


def _plain(name: str) -> str:
    return name.strip().lower().replace("_", "")


def _formal_names(op: str, side: str) -> list[str] | None:
    """ONNX's names for the ports. It is None for a variadic or unknown operator, where the file's order holds."""
    if op == SCAN:
        return _SCAN_PORTS[side]
    if not op.startswith("ai.onnx."):
        return None
    try:
        from onnx import defs
    except ModuleNotFoundError:
        raise ValueError(missing_extra(f"reading cases of {op}", "onnx")) from None
    if not defs.has(name := op.removeprefix("ai.onnx.")):
        return None
    ports = getattr(defs.get_schema(name), side)
    if any(port.option == defs.OpSchema.FormalParameterOption.Variadic for port in ports):
        return None
    return [port.name for port in ports]
