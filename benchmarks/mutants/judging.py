"""This module judges mutants, first without the search and then with it, and keeps each verdict as it arrives."""

import json
import threading
from collections.abc import Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import asdict, dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from time import monotonic

import opgauge

from .originals import Original
from .sampling import Mutant

WORKERS_FOR_A_SEARCH = 3
LEAST_SEARCH_LANES = 2


@dataclass(frozen=True)
class Verdict:
    """A verdict is the first failure of a mutant or an original, if it had any, with or without the search."""

    # A mutant's id, or an original's name.
    name: str
    with_search: bool
    status: str | None
    message: str


class Verdicts:
    """The verdicts so far, in a file with a line for each. Of two lines for one judgement, the later counts."""

    def __init__(self, path: Path) -> None:
        self._path, self._lock = path, threading.Lock()
        stored = [Verdict(**json.loads(line)) for line in path.read_text().splitlines()] if path.exists() else []
        self._verdicts = {(each.name, each.with_search): each for each in stored}

    def get(self, name: str, *, with_search: bool) -> Verdict | None:
        return self._verdicts.get((name, with_search))

    def final(self, name: str) -> Verdict | None:
        """The failure without the search, or else the verdict with it. None means that it is not yet known."""
        plain = self.get(name, with_search=False)
        return plain if plain and plain.status else self.get(name, with_search=True)

    def forget_search(self, name: str) -> None:
        self._verdicts.pop((name, True), None)

    def add(self, verdict: Verdict) -> None:
        with self._lock, self._path.open("a") as file:
            self._verdicts[verdict.name, verdict.with_search] = verdict
            print(json.dumps(asdict(verdict)), file=file)


def judge_all(
    judge: opgauge.Judge, mutants: Sequence[Mutant], verdicts: Verdicts, workers: int, seconds: float
) -> None:
    """Judges the mutants in order. The originals come first: a kill means nothing unless they pass, and they fill
    Triton's cache for their mutants.

    Most mutants die on their first case, while a search may compile hundreds of variants. So the searches have lanes
    of their own, and only a few. They then hold no quick kill up, and the workers share each one and end it soon.
    """
    deadline = monotonic() + seconds

    def judge_one(name: str, original: Original, files: Mapping[str, str], *, with_search: bool) -> None:
        own = verdicts.final(original.name)
        if not (verdicts.final(name) or verdicts.get(name, with_search=with_search) or (own and own.status)):
            verdicts.add(_verdict(judge, name, original, files, with_search))

    def search_after(plain: Future[None], name: str, original: Original, files: Mapping[str, str]) -> None:
        plain.result()
        judge_one(name, original, files, with_search=True)

    subjects = [(each.name, each, each.files) for each in dict.fromkeys(mutant.original for mutant in mutants)]
    subjects += [(each.id, each.original, each.files) for each in mutants]
    search_lanes = max(workers // WORKERS_FOR_A_SEARCH, LEAST_SEARCH_LANES)
    with ThreadPoolExecutor(workers) as quick, ThreadPoolExecutor(search_lanes) as slow:
        plain = [quick.submit(judge_one, *each, with_search=False) for each in subjects]
        futures = [slow.submit(search_after, first, *each) for first, each in zip(plain, subjects, strict=True)]
        try:
            finished, _ = wait(futures, deadline - monotonic(), "FIRST_EXCEPTION")
        finally:
            for lanes in (slow, quick):
                lanes.shutdown(wait=False, cancel_futures=True)
            judge.close()
    for future in finished:
        future.result()


def _verdict(
    judge: opgauge.Judge, name: str, original: Original, files: Mapping[str, str], with_search: bool
) -> Verdict:
    with TemporaryDirectory() as folder:
        for path, text in files.items():
            Path(folder, path).parent.mkdir(exist_ok=True)
            Path(folder, path).write_text(text)
        budget = {} if with_search else {"search": 0}
        submission = judge.submit(Path(folder, original.entry), original.cases, timing=False, fail_fast=True, **budget)
        failure = next((result for result in submission.results() if result.failed), None)
    if failure is None:
        return Verdict(name, with_search, None, "")
    return Verdict(name, with_search, failure.status, f"{failure.edge or 'recorded'} {failure.args}: {failure.message}")
