"""Recognises the files of JSON tasks, and joins each definition with its workloads."""

import logging
import os
from collections.abc import Callable, Iterable
from functools import cache
from pathlib import Path

from msgspec import msgpack

from opgauge.cases.readers.profiles.files import is_profile
from opgauge.definitions.forms.tasks.schema import Interface, Task
from opgauge.definitions.forms.tasks.workloads import Workloads
from opgauge.kernels.json_solutions import is_solution
from opgauge.kernels.snapshot import digest_of
from opgauge.records.arguments import DTYPES
from opgauge.records.definition import Definition, Form, definition_name
from opgauge.records.errors import OpgaugeError
from opgauge.records.json_files import has_keys, parse_json, read_text, validated
from opgauge.records.kernel import Snapshot
from opgauge.records.text import valid_text

log = logging.getLogger(__name__)

_KEYS = frozenset({"axes", "inputs", "outputs", "reference"})
_SOL_DEFINITION, _SOL_WORKLOADS, _SOL_SETTINGS = "definition.json", "workload.jsonl", "config.json"


def is_definition(file: Path) -> bool:
    """A file that is too damaged to tell by its content is known by the workloads that go with it."""
    if file.suffix.lower() != ".json" or is_profile(file):
        return False
    has_workloads = file.name == _SOL_DEFINITION and file.with_name(_SOL_WORKLOADS).exists()
    return has_workloads or has_keys(file, _KEYS, if_damaged=_shared_folder(file.absolute().parent) is not None)


def belongs_to_a_task(file: Path) -> bool:
    """Whether it is a workload file, a trace, a solution or SOL-ExecBench's settings, and so no case file."""
    if file.suffix.lower() == ".jsonl":
        with file.open("rb") as opened:
            start = opened.read(2**16)
        if all(key in start for key in (b'"uuid"', b'"axes"', b'"inputs"')):
            return True
    is_sols = file.name in (_SOL_WORKLOADS, _SOL_SETTINGS) and file.with_name(_SOL_DEFINITION).exists()
    return is_sols or (not is_profile(file) and is_solution(file))


def read_tasks(files: Iterable[Path], is_wanted: Callable[[str], bool]) -> list[tuple[Path, Definition]]:
    """The definitions in these files that have cases. Each cause for leaving something out gets one notice."""
    found, workloads, shared_files = [], Workloads(), cache(_shared_files)
    unused: list[Path] = []
    unsupported: list[Path] = []
    for file in files:
        interface = _interface(file)
        if not is_wanted(name := definition_name(interface.name)):
            continue
        if any(port.dtype not in DTYPES for port in (*interface.inputs.values(), *interface.outputs.values())):
            unsupported.append(file)
            continue
        # Not resolved: the workloads are beside a link, and not beside its target.
        place = Path(os.path.abspath(file))  # noqa: PTH100
        if valid_text(text := str(place)) != text:
            raise OpgaugeError(f"the definition's path is not UTF-8 text; rename it: {text!r}")
        own = [each for each in (place.with_suffix(".jsonl"), place.with_name(_SOL_WORKLOADS)) if each.is_file()][:1]
        lost = len(workloads.left_out)
        if calls := workloads.calls(interface, place.parent, own or shared_files(place.parent), are_shared=not own):
            task = Task(interface=interface, calls=calls, shapes_values=place.with_name(_SOL_WORKLOADS) in own)
            snapshot = Snapshot(origin=str(place.parent), entry=place.name, files=((place.name, msgpack.encode(task)),))
            digest = digest_of(snapshot, wherever_it_is=True)
            found.append((file, Definition(name=name, form=Form.JSON, digest=digest, snapshot=snapshot)))
        elif len(workloads.left_out) == lost:
            unused.append(file)
    _notice(unsupported, "definition", "that has 4-bit floats", "that have 4-bit floats")
    _notice(unused, "definition", "that has no workloads", "that have no workloads")
    _notice(workloads.left_out, "workload", "whose blob is not here", "whose blobs are not here")
    return found


def _interface(file: Path) -> Interface:
    interface = validated(parse_json(read_text(file), file), Interface, file)
    for name, port in (*interface.inputs.items(), *interface.outputs.items()):
        for axis in port.shape or ():
            if axis not in interface.axes and not str(axis).isdecimal():
                raise OpgaugeError(f"{file}: the shape of `{name}` has the axis `{axis}`, which is not in `axes`")
    return interface


def _shared_files(folder: Path) -> list[Path]:
    files = root.rglob("*.jsonl") if (root := _shared_folder(folder)) else ()
    return sorted(file for file in files if file.is_file() and not file.name.startswith("."))


def _shared_folder(folder: Path) -> Path | None:
    """In flashinfer-bench's layout, `workloads/` is beside the `definitions/` that holds this folder."""
    roots = (each.with_name("workloads") for each in (folder, *folder.parents) if each.name == "definitions")
    return next(filter(Path.is_dir, roots), None)


def _notice(places: list[Path] | list[str], noun: str, one: str, many: str) -> None:
    if len(places) == 1:
        log.warning("left out a %s %s: %s", noun, one, places[0])
    elif places:
        log.warning("left out %s %ss %s, such as %s", f"{len(places):,}", noun, many, places[0])
