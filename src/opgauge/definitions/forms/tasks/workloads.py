"""Reads a definition's workloads, checks them against it, and merges those that are the same."""

import json
import os
from collections.abc import Iterator
from pathlib import Path

from msgspec import msgpack, structs

from opgauge.definitions.forms.tasks.axes import all_sizes, shape_of
from opgauge.definitions.forms.tasks.blobs import MissingBlob, find_blob
from opgauge.definitions.forms.tasks.schema import (
    Blob,
    Call,
    CustomInput,
    Interface,
    RandomInput,
    ScalarInput,
    StoredInput,
    Workload,
)
from opgauge.records.arguments import DTYPES
from opgauge.records.errors import OpgaugeError
from opgauge.records.json_files import parse_json, read_text, validated

# SOL-ExecBench's tasks use blobs of flashinfer-bench's data set, which this variable locates.
BLOB_ROOT = "FLASHINFER_TRACE_DIR"


class Workloads:
    """A reader of workload files, which many definitions may share."""

    def __init__(self) -> None:
        # For each workload that was left out for want of a blob, its place and the cause.
        self.left_out: list[str] = []
        self._texts: dict[Path, str] = {}

    def calls(self, interface: Interface, origin: Path, files: list[Path], *, are_shared: bool) -> list[Call]:
        """`origin` is the definition's folder. In files that `are_shared`, only the lines that name it are its own."""
        roots = [origin, *origin.parents, *map(Path, filter(None, [os.environ.get(BLOB_ROOT)]))]
        merged: dict[bytes, Call] = {}
        for file in files:
            for place, workload in self._read(file, interface.name if are_shared else None):
                try:
                    call = _call(interface, workload, roots, origin)
                except MissingBlob as missing:
                    self.left_out.append(f"{place}: {missing}")
                    continue
                except (ValueError, OSError) as error:
                    raise OpgaugeError(f"{place}: {error}") from None
                inputs = [each.sha256 if isinstance(each, Blob) else each for each in call.inputs.values()]
                known = merged.get(key := msgpack.encode((call.axes, inputs)))
                merged[key] = structs.replace(known, count=known.count + 1) if known else call
        return list(merged.values())

    def _read(self, file: Path, name: str | None) -> Iterator[tuple[str, Workload]]:
        if file not in self._texts:
            self._texts[file] = read_text(file)
        text = self._texts[file]
        if name is not None and not any(json.dumps(name, ensure_ascii=each) in text for each in (True, False)):
            return
        for number, line in enumerate(text.split("\n"), 1):
            if line.strip():
                data, place = parse_json(line, file, number), f"{file}, line {number}"
                # flashinfer-bench wraps a workload in a trace.
                trace = data if isinstance(data, dict) and "workload" in data else {"workload": data}
                if name is None or trace.get("definition", file.stem) == name:
                    yield place, validated(trace["workload"], Workload, place)


def _call(interface: Interface, workload: Workload, roots: list[Path], origin: Path) -> Call:
    sizes = all_sizes(interface, workload.axes)
    for name, size in workload.axes.items():
        if sizes.get(name, size) != size:
            raise ValueError(f"it gives the axis `{name}` the size {size}, but the definition has {sizes[name]}")
    if unknown := [name for name in workload.inputs if name not in interface.inputs]:
        raise ValueError(f"{interface.name} has no input `{unknown[0]}`")
    inputs: dict[str, RandomInput | ScalarInput | CustomInput | Blob] = {}
    for name, port in interface.inputs.items():
        match workload.inputs.get(name, RandomInput()):
            case StoredInput() as stored:
                inputs[name] = find_blob(stored, shape_of(port, sizes), DTYPES[port.dtype], roots, origin)
            case CustomInput() if not interface.custom_inputs_entrypoint:
                raise ValueError(f"`{name}` is custom, but the definition has no `custom_inputs_entrypoint`")
            case other:
                inputs[name] = other
    return Call(uuid=workload.uuid, axes=sizes, inputs=inputs)
