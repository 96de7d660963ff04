"""The submissions of a service, from the queue to the end of their answers' time. Only the event loop uses them."""

import asyncio
import logging
import secrets
import time
from collections import OrderedDict
from dataclasses import dataclass, field
from http import HTTPStatus

import msgspec
from fastapi import HTTPException

from opgauge.records.case import Case
from opgauge.records.errors import OpgaugeError
from opgauge.service.answers import encoded_answer
from opgauge.service.limits import MAX_STORED_BYTES, Limits
from opgauge.service.metrics import Metrics
from opgauge.service.paths import PathFilter
from opgauge.service.schemas import Candidate
from opgauge.warm import Judge, Submission

log = logging.getLogger(__name__)

STOPPING = "the service is stopping"
_SETTINGS = {"language", "seed", "timing", "edge", "other_dtypes", "fail_fast", "search", "tolerance", "own_kernels"}
# What is counted for a stored answer besides its body.
_ENTRY_BYTES = 2048


@dataclass(eq=False)
class Entry:
    """One submission. Once `ended` is set, `status` and `body` are its HTTP response."""

    # None once it has ended, which frees the kernel and the jobs.
    submission: Submission | None
    # Whether a client can ask for it by its id. Otherwise one is waiting on the line.
    is_polled: bool
    id: str = field(default_factory=lambda: secrets.token_hex(16))
    began: float = field(default_factory=time.monotonic)
    # When it ended or, until then, when a client last asked about it.
    touched: float = field(default_factory=time.monotonic)
    pollers: int = 0
    ended: asyncio.Event = field(default_factory=asyncio.Event)
    status: int = HTTPStatus.OK
    body: bytes = b""

    def answer(self, status: int, body: bytes) -> None:
        if not self.ended.is_set():
            self.status, self.body = status, body
            self.ended.set()

    def refuse(self, status: int, cause: str) -> None:
        self.answer(status, msgspec.json.encode({"detail": cause}))


class Submissions:
    """The queue in front of the judge, and the store of the answers that clients have yet to fetch."""

    def __init__(
        self, judge: Judge, limits: Limits, paths: PathFilter, metrics: Metrics, stored_bytes: int = MAX_STORED_BYTES
    ) -> None:
        self._judge, self._limits, self._paths, self._metrics = judge, limits, paths, metrics
        self._open: dict[str, Entry] = {}
        # The oldest first.
        self._stored: OrderedDict[str, Entry] = OrderedDict()
        self._stored_bytes, self._most_stored_bytes = 0, stored_bytes
        self._is_stopping = False
        metrics.open.set_function(lambda: len(self._open))
        metrics.stored.set_function(lambda: self._stored_bytes)

    def require_running(self) -> None:
        if self._is_stopping or self._judge._failure is not None:
            raise HTTPException(HTTPStatus.SERVICE_UNAVAILABLE, STOPPING)

    def require_room(self) -> None:
        self.require_running()
        if len(self._open) >= self._limits.queue:
            cause = f"the queue is full, with {self._limits.queue:,} submissions; try again"
            raise HTTPException(HTTPStatus.TOO_MANY_REQUESTS, cause, {"Retry-After": "1"})

    def submit(self, candidate: Candidate, cases: list[Case], *, is_polled: bool) -> Entry:
        self.require_room()
        # An editor's byte-order mark ends up in the text when a client reads the file as plain UTF-8.
        source = candidate.kernel.removeprefix("\ufeff")
        submission = self._judge.submit(source, cases, **candidate.model_dump(include=_SETTINGS))
        entry, loop = Entry(submission, is_polled), asyncio.get_running_loop()
        self._open[entry.id] = entry
        submission._when_ended(lambda: loop.is_closed() or loop.call_soon_threadsafe(self._on_ended, entry))
        return entry

    def find(self, id: str) -> Entry:
        entry = self._stored.get(id) or self._open.get(id)
        if entry is None or not entry.is_polled:
            raise HTTPException(HTTPStatus.NOT_FOUND, "there is no such submission; it may have expired")
        return entry

    def discard(self, entry: Entry) -> None:
        """Cancels it or forgets its answer. A cancelled one keeps its place in the queue until its worker is dead."""
        entry.is_polled = False
        entry.refuse(HTTPStatus.NOT_FOUND, "the submission was cancelled")
        if entry.submission is not None:
            entry.submission.cancel()
        if self._stored.pop(entry.id, None):
            self._stored_bytes -= len(entry.body) + _ENTRY_BYTES

    def expire(self) -> None:
        """Discards the answers that are too old, and the submissions that nobody has asked about for as long."""
        oldest = time.monotonic() - self._limits.keep_s
        while self._stored and (first := next(iter(self._stored.values()))).touched < oldest:
            self.discard(first)
        for entry in self._open.values():
            if entry.is_polled and not entry.pollers and entry.touched < oldest:
                self.discard(entry)

    def stop(self) -> None:
        """Answers every client that is waiting, and takes no more submissions."""
        self._is_stopping = True
        for entry in self._open.values():
            entry.refuse(HTTPStatus.SERVICE_UNAVAILABLE, STOPPING)
            self.discard(entry)

    def _on_ended(self, entry: Entry) -> None:
        submission, entry.submission = entry.submission, None
        assert submission is not None
        del self._open[entry.id]
        ending = "cancelled" if entry.ended.is_set() else self._answer(entry, submission)
        self._metrics.submissions.labels(ending).inc()
        if entry.is_polled:
            entry.touched = time.monotonic()
            self._stored[entry.id] = entry
            self._stored_bytes += len(entry.body) + _ENTRY_BYTES
            while self._stored_bytes > self._most_stored_bytes and len(self._stored) > 1:
                self.discard(next(iter(self._stored.values())))

    def _answer(self, entry: Entry, submission: Submission) -> str:
        """Gives the entry its response, whatever happens, and returns how it ended."""
        try:
            results, passed = submission.results(), submission.passed()
            entry.answer(HTTPStatus.OK, encoded_answer(results, passed, self._paths))
        except Exception as error:
            log.error("a submission could not be judged: %s", error)
            cause = self._paths.apply(str(error)) if isinstance(error, OpgaugeError) else "see the service's log"
            entry.refuse(HTTPStatus.INTERNAL_SERVER_ERROR, f"the submission could not be judged: {cause}")
            return "error"
        self._metrics.seconds.observe(time.monotonic() - entry.began)
        for result in results:
            self._metrics.results.labels(result.status).inc()
        return "passed" if passed else "failed"
