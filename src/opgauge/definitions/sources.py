"""Reads sources of every kind: case files and suites, and definitions."""

import os
from collections.abc import Sequence
from pathlib import Path

from opgauge import cases
from opgauge.cases import Filters, Source
from opgauge.cases.sources import FUSED_FOLDER, FUSED_SUITE, ONNX_SUITE, SUITES, source_of
from opgauge.definitions.finding import find_definitions
from opgauge.definitions.listing import list_cases
from opgauge.records.case import Case
from opgauge.records.definition import BACKWARD, Definition
from opgauge.records.errors import OpgaugeError


def read_sources(sources: Sequence[Source], *, synthetic: bool = False, filters: Filters | None = None) -> list[Case]:
    """The distinct cases of these sources that pass the filters. A definition that they rule out is not run."""
    filters = filters or Filters()
    found: dict[str, tuple[Definition, str]] = {}
    plain, mixed, task_files = [], [], set()
    for source in sources:
        own, files = _definitions_of(source, filters)
        task_files |= set(files)
        for definition, named in own:
            known, other = found.setdefault(definition.name, (definition, named))
            if known.digest != definition.digest:
                raise OpgaugeError(f"{other} and {named} both define `{definition.name}`; judge them in separate runs")
        if not (own or files):
            plain.append(source)
        elif Path(source).is_dir():
            mixed.append(source)
    wanted = [each for name, each in found.items() if filters.admits_op(name + BACKWARD)]
    recorded = cases.read_sources(plain, synthetic=synthetic, mixed=mixed, others=task_files)
    return filters.apply([*recorded, *list_cases(wanted)])


def _definitions_of(source: Source, filters: Filters) -> tuple[list[tuple[Definition, str]], list[Path]]:
    """Each definition with the source that names it, and the files of JSON tasks."""
    # A folder of the user's own that has this name keeps its meaning.
    if source == FUSED_SUITE and not os.path.exists(FUSED_SUITE):  # noqa: PTH110
        return [(definition, FUSED_SUITE) for _, definition in find_definitions(FUSED_FOLDER).definitions], []
    if source in (*SUITES, ONNX_SUITE) and not (source == "modern" and os.path.exists(source)):  # noqa: PTH110
        return [], []
    try:
        found = find_definitions(Path(source), lambda name: filters.admits_op(name + BACKWARD))
        return [(definition, source_of(file)) for file, definition in found.definitions], found.task_files
    except OSError as error:
        raise OpgaugeError(f"{error.filename or source}: {error.strerror}") from None
