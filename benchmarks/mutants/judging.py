"""This module judges mutants, first without the search and then with it, and keeps each verdict as it arrives."""

import json
import threading
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import asdict, dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from time import monotonic

import opgauge

from .originals import Original
from .sampling import Mutant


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


def judge_all(judge: opgauge.Judge, mutants: Sequence[Mutant], verdicts: Verdicts, lanes: int, seconds: float) -> None:
    """Judges `lanes` kernels at a time, in order, so that a run which is cut off is still a fair sample.

    The originals come first. A kill means nothing unless they pass, and they fill Triton's cache for their mutants.
    """
    deadline = monotonic() + seconds

    def judge_one(name: str, original: Original, files: Mapping[str, str]) -> None:
        for with_search in (False, True):
            own = verdicts.final(original.name)
            if not (verdicts.final(name) or verdicts.get(name, with_search=with_search) or (own and own.status)):
                verdicts.add(_verdict(judge, name, original, files, with_search))

    with ThreadPoolExecutor(lanes) as threads:
        originals = dict.fromkeys(mutant.original for mutant in mutants)
        futures = [threads.submit(judge_one, each.name, each, each.files) for each in originals]
        futures += [threads.submit(judge_one, each.id, each.original, each.files) for each in mutants]
        try:
            finished, _ = wait(futures, deadline - monotonic(), "FIRST_EXCEPTION")
        finally:
            threads.shutdown(wait=False, cancel_futures=True)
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
