"""This module writes recorded modules as definitions, one file for each."""

import json
import logging
import re
import textwrap
from collections.abc import Sequence
from pathlib import Path

from opgauge.records.definition import definition_name
from opgauge.records.errors import OpgaugeError
from opgauge.tracing.modules.rebuilding import finishing_lines, require_runnable
from opgauge.tracing.modules.recording import ModuleRecording, Recorded
from opgauge.tracing.modules.source import bracketed
from opgauge.tracing.modules.state import Unwritable

log = logging.getLogger(__name__)

CAUSE_CHARACTERS = 300
NAME_CHARACTERS = 100


def write_definitions(recording: ModuleRecording, model: str, folder: Path) -> list[Path]:
    """Gives the files. It writes none if the folder has another file under one of their names."""
    if unmatched := recording.unmatched:
        called = ", ".join(sorted(recording.called)) or "none"
        message = f"no module's class matches {', '.join(map(repr, unmatched))}; the classes that ran are: {called}"
        if not (recording.recorded or recording.left_out):
            raise OpgaugeError(message)
        log.warning("%s", message)
    left_out, written = recording.left_out.copy(), []
    for recorded in (each for each in recording.recorded.values() if each.calls):
        try:
            written.append((recorded, _text(recorded, model)))
        except Unwritable as error:
            left_out[recorded.kind, str(error)] += sum(call.count for call in recorded.calls.values())
    for (kind, cause), count in left_out.items():
        log.warning("%s: left out %d of its calls, since %s", kind, count, cause[:CAUSE_CHARACTERS])
    if not written:
        raise OpgaugeError("no module that matches could be written as a definition")
    names = _names([recorded for recorded, _ in written])
    files = {folder / f"{name}.py": text.encode() for name, (_, text) in zip(names, written, strict=True)}
    try:
        if taken := [file for file, text in files.items() if file.exists() and file.read_bytes() != text]:
            raise OpgaugeError(f"{taken[0]} exists and differs, so nothing was written; move it, or give another --out")
        folder.mkdir(parents=True, exist_ok=True)
        for file, text in files.items():
            file.write_bytes(text)
    except OSError as error:
        raise OpgaugeError(f"{error.filename}: {error.strerror}") from None
    return list(files)


def _text(recorded: Recorded, model: str) -> str:
    place = f", first at {recorded.place}" if recorded.place else ""
    about = f"{recorded.kind}, as {model} calls it{place}. Its weights and inputs are random."
    if cast := recorded.source.cast:
        about += f" It ran under autocast, so what was float32 is {cast} here."
    # JSON's escapes are Python's too, so no name can end the docstring.
    start = f'"""{json.dumps(about)[1:-1]}"""\n\n{recorded.source}\n\n\nreference = {recorded.construction}'
    lines = [start, *finishing_lines(start, recorded.state, cast), "", "# The number of calls of each case."]
    lines.append(bracketed("calls = [", [repr({model: call.count}) for call in recorded.calls.values()], "]"))
    lines += ["", "", "def cases():"]
    lines += [textwrap.indent(f"yield {call.arguments}", "    ") for call in recorded.calls.values()]
    require_runnable(text := "\n".join(lines) + "\n")
    return text


def _names(modules: Sequence[Recorded]) -> list[str]:
    """A class that has several definitions adds the end of each one's path in the model, or else a number."""
    names: list[str] = []
    for each in modules:
        words = re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=[0-9])(?=[A-Z]{2})|(?<=[A-Z0-9])(?=[A-Z][a-z])", "_", each.kind)
        others = [other.place for other in modules if other.kind == each.kind and other is not each]
        text = f"{words}_{_telling_end(each.place, others)}" if others else words
        name = stem = definition_name(text).lower().strip("_")[:NAME_CHARACTERS] or "module"
        for number in range(2, len(modules) + 2):
            name = f"{stem}_{number}" if name in names else name
        names.append(name)
    return names


def _telling_end(path: str, others: Sequence[str]) -> str:
    """The shortest end of a dotted path that starts with a word, and that no other path has."""
    parts = path.split(".")
    ends = (".".join(parts[at:]) for at in reversed(range(len(parts))) if not parts[at].isdigit())
    return next((end for end in ends if not any(f".{other}".endswith(f".{end}") for other in others)), path)
