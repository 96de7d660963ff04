"""The cases that a client can choose by name: the bundled suites, and the sources that were loaded at the start."""

import asyncio
from difflib import get_close_matches
from http import HTTPStatus

from fastapi import HTTPException

from opgauge import cases as case_files
from opgauge.cases import Filters
from opgauge.cases.sources import FUSED_FOLDER, FUSED_SUITE, SUITES
from opgauge.definitions.finding import find_definitions
from opgauge.definitions.listing import list_cases
from opgauge.kernels.layout import folder_names
from opgauge.records.case import Case
from opgauge.records.errors import OpgaugeError
from opgauge.service.inline_cases import inline_cases
from opgauge.service.limits import Limits
from opgauge.service.schemas import Candidate, Selection
from opgauge.service.submissions import STOPPING


class Catalogue:
    """It gives a request its cases, within the limits. A suite is read when it is first asked for."""

    def __init__(self, loaded: list[Case], limits: Limits) -> None:
        self._loaded, self._limits = loaded, limits
        self._suites: dict[str, asyncio.Task[list[Case]]] = {}

    async def listed(self, selection: Selection) -> list[Case]:
        if selection.suite is not None:
            return _selected(await self._suite(selection.suite), selection, f"the suite {selection.suite}")
        if not self._loaded:
            raise OpgaugeError("the service was started without a source, so name a `suite`")
        return _selected(self._loaded, selection, "what the service has loaded")

    async def to_judge(self, candidate: Candidate) -> list[Case]:
        if candidate.cases is None:
            cases = await self.listed(candidate)
            self._check_count(len(cases), "; choose fewer with `op`, `topn` or `sample`")
        else:
            self._check_count(len(candidate.cases), "")
            cases = _selected(inline_cases(candidate.cases), candidate, "`cases`")
        # Whoever started the service has chosen the sizes of the cases that it loaded.
        is_clients_choice = candidate.cases is not None or candidate.suite is not None
        largest = max(cases, key=lambda case: case.nbytes, default=None)
        if is_clients_choice and largest is not None and largest.nbytes > self._limits.case_bytes:
            raise OpgaugeError(
                f"a case of {largest.op} has {largest.nbytes:,} bytes, and the limit is {self._limits.case_bytes:,}; "
                "`max_bytes` leaves out such cases"
            )
        return cases

    def stop(self) -> None:
        """Answers the clients that wait for a suite to be read."""
        for reading in self._suites.values():
            reading.cancel()

    def _check_count(self, count: int, remedy: str) -> None:
        if count > self._limits.cases:
            raise OpgaugeError(f"there are {count:,} cases, and the limit is {self._limits.cases:,}{remedy}")

    async def _suite(self, name: str) -> list[Case]:
        if name not in self._suites:
            self._suites[name] = asyncio.create_task(asyncio.to_thread(_read_suite, name))
        await asyncio.wait([reading := self._suites[name]])
        if reading.cancelled():
            raise HTTPException(HTTPStatus.SERVICE_UNAVAILABLE, STOPPING)
        try:
            return reading.result()
        except OpgaugeError as error:
            # The cause may pass, as a full disk does.
            self._suites.pop(name, None)
            raise OpgaugeError(f"the suite {name} cannot be read: {error}") from None


def _read_suite(name: str) -> list[Case]:
    """A command lets a folder of the user's stand for `modern` or `fused`, and a client must not reach one that way."""
    if name == FUSED_SUITE:
        return list_cases([(definition, name) for _, definition in find_definitions(FUSED_FOLDER).definitions])
    return case_files.read_sources([SUITES.get(name, name)])


def _selected(cases: list[Case], selection: Selection, where: str) -> list[Case]:
    if selection.op is not None:
        ops = {case.op for case in cases}
        name = selection.op.strip().removeprefix("torch.ops.").replace("::", ".").removeprefix("aten.")
        if not (named := {op for op in ops if name.replace(".", "__") in folder_names(op)}):
            alike = sorted(op for op in ops if name in op)[:5] or get_close_matches(selection.op, sorted(ops))
            hint = f"; it has {', '.join(alike)}" if alike else ""
            raise OpgaugeError(f"{where} has no operator {selection.op!r}{hint}")
        cases = [case for case in cases if case.op in named]
    wanted = selection.model_dump(include={"case", "models", "max_bytes", "topn", "sample", "seed"})
    return Filters(**wanted).apply(cases)
