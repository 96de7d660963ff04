"""Reads sources of every kind: case files and suites, and definitions."""

import os
from collections.abc import Sequence
from pathlib import Path

from opgauge import cases
from opgauge.cases import Filters, Source
from opgauge.cases.sources import FUSED_SUITE, ONNX_SUITE, SUITES, source_of
from opgauge.definitions.finding import definitions_at
from opgauge.definitions.listing import list_cases
from opgauge.records.case import Case
from opgauge.records.definition import BACKWARD, Definition
from opgauge.records.errors import OpgaugeError

FUSED_FOLDER = Path(cases.__file__).parent / "suites" / FUSED_SUITE


def read_sources(sources: Sequence[Source], *, synthetic: bool = False, filters: Filters | None = None) -> list[Case]:
    """The distinct cases of these sources that pass the filters. A definition that they rule out is not run."""
    filters = filters or Filters()
    found: dict[str, tuple[Definition, str]] = {}
    plain, mixed = [], []
    for source in sources:
        own = _definitions_of(source)
        for definition, named in own:
            known, other = found.setdefault(definition.name, (definition, named))
            if known.digest != definition.digest:
                raise OpgaugeError(f"{other} and {named} both define `{definition.name}`; judge them in separate runs")
        if not own:
            plain.append(source)
        elif Path(source).is_dir():
            mixed.append(source)
    wanted = [each for name, each in found.items() if filters.admits_op(name + BACKWARD)]
    return filters.apply([*cases.read_sources(plain, synthetic=synthetic, mixed=mixed), *list_cases(wanted)])


def _definitions_of(source: Source) -> list[tuple[Definition, str]]:
    # A folder of the user's own that has this name keeps its meaning.
    if source == FUSED_SUITE and not os.path.exists(FUSED_SUITE):  # noqa: PTH110
        return [(definition, FUSED_SUITE) for _, definition in definitions_at(FUSED_FOLDER)]
    if source in (*SUITES, ONNX_SUITE) and not (source == "modern" and os.path.exists(source)):  # noqa: PTH110
        return []
    try:
        return [(definition, source_of(file)) for file, definition in definitions_at(Path(source))]
    except OSError as error:
        raise OpgaugeError(f"{error.filename or source}: {error.strerror}") from None
