"""opgauge's pytest plugin. docs/reference/python.md is its manual.

pytest loads it into every test run, so it is outside the package, which it imports only for a marked test.
"""

import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from opgauge import Case, Judge, Result, Submission

_SUBMISSION = pytest.StashKey["Submission"]()


@dataclass(frozen=True)
class _Part:
    """What one test judges."""

    kernels: Path
    cases: list["Case"]
    options: dict[str, Any]


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("opgauge")
    group.addoption("--opgauge-device", metavar="cpu|cuda|webgpu", help="Where kernels run (default: the best).")
    group.addoption("--opgauge-timeout", type=float, metavar="SECONDS", help="For a kernel's import, and each call.")


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers",
        "opgauge(*sources, kernels, per='operator', **options): judge kernels on cases, before the test's body",
    )


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    if (marker := metafunc.definition.get_closest_marker("opgauge")) is None:
        return
    from opgauge import OpgaugeError

    try:
        parts = _parts(metafunc.definition.path.parent, *marker.args, **marker.kwargs)
    except (OpgaugeError, TypeError) as error:
        raise pytest.Collector.CollectError(f"{metafunc.definition.nodeid}: {error}") from None
    metafunc.parametrize("_opgauge_part", list(parts.values()), ids=list(parts), indirect=True)


def _parts(
    folder: Path,
    *sources: str | Path,
    kernels: str | Path,
    per: str = "operator",
    seed: int = 0,
    timing: bool = False,
    edge: bool = True,
    other_dtypes: bool = False,
    search: int | None = None,
    tolerance: float = 1.0,
    own_kernels: bool = False,
    **filters: Any,
) -> dict[str, _Part]:
    """By the test's id. Paths start from the test file's `folder`."""
    from opgauge import OpgaugeError, load_cases
    from opgauge.cases.edges.bases import choose_bases
    from opgauge.kernels.selection import KernelSet
    from opgauge.runs.jobs import Scope, listed_cases

    if per not in ("operator", "case"):
        raise OpgaugeError(f"`per` must be 'operator' or 'case', not {per!r}")
    # A bad factor is refused while the tests are collected, like any other mistake in the mark.
    Scope(tolerance=tolerance)
    found = [folder / source if (folder / source).exists() else source for source in sources]
    cases = listed_cases(load_cases(*found, seed=seed, **filters))
    kernel_set = KernelSet(folder / kernels, cases=cases)
    assigned = kernel_set.assign_any(case.op for case in cases)
    # With `ops`, the other operators' folders are left out on purpose.
    if not filters.get("ops") and (unused := kernel_set.unused_folders({case.op for case in cases})):
        warnings.warn(f"not tested, since no case is for them: {unused}", stacklevel=1)
    groups: dict[str, list[Case]] = {}
    for case in cases:
        if case.op in assigned:
            groups.setdefault(case.op if per == "operator" else f"{case.op}-{case.id}", []).append(case)
    bases = {case.id for case in choose_bases(cases)} if edge or other_dtypes else set()
    parts = {}
    for name, group in groups.items():
        has_edges = any(case.id in bases for case in group)
        options = {
            "seed": seed,
            "timing": timing,
            "tolerance": tolerance,
            "edge": edge and has_edges,
            "other_dtypes": other_dtypes and has_edges,
            "own_kernels": own_kernels,
            "search": search if has_edges else 0,
        }
        parts[name] = _Part(folder / kernels, group, options)
    return parts


@pytest.fixture(scope="session")
def opgauge_judge(pytestconfig: pytest.Config) -> Iterator["Judge"]:
    """One warm judge for the whole test run."""
    from opgauge import Judge

    given = {name: pytestconfig.getoption(f"opgauge_{name}") for name in ("device", "timeout")}
    # Tests come one at a time, and a second worker would only take memory.
    with Judge(workers=1, **{name: value for name, value in given.items() if value is not None}) as judge:
        yield judge


@pytest.fixture(autouse=True)
def _opgauge_part(request: pytest.FixtureRequest) -> None:
    """Every test has it, since a marked one need not name any fixture."""
    if (part := getattr(request, "param", None)) is not None:
        judge: Judge = request.getfixturevalue("opgauge_judge")
        request.node.stash[_SUBMISSION] = judge.submit(part.kernels, part.cases, **part.options)


@pytest.fixture
def opgauge_results(request: pytest.FixtureRequest, _opgauge_part: None) -> list["Result"]:
    """The results of a test that is marked `opgauge`."""
    if _SUBMISSION not in request.node.stash:
        pytest.fail("opgauge_results is for tests with the mark `opgauge`", pytrace=False)
    submission: Submission = request.node.stash[_SUBMISSION]
    return submission.results()


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_call(item: pytest.Item) -> None:
    """Here rather than in the fixture, so that a wrong kernel is a failure and not an error."""
    if (submission := item.stash.get(_SUBMISSION, None)) is None:
        return
    from opgauge.records.policy import PYTEST, Decision

    decision = PYTEST.decide(submission.results())
    if decision is Decision.FAILED:
        pytest.fail(submission.feedback(), pytrace=False)
    if decision is Decision.NOT_JUDGED:
        pytest.skip(submission.feedback())
