"""This module reads and writes a run's SQLite file. It has one writer, which commits each result, and any readers."""

import errno
import fcntl
import itertools
import os
import shutil
import sqlite3
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Self

import msgspec
from msgspec import structs

from opgauge.records.case import Case, merged_cases
from opgauge.records.errors import OpgaugeError
from opgauge.records.job import Environment, Job
from opgauge.records.ranking import with_ranks
from opgauge.records.result import Result
from opgauge.store.journal import is_on_network

FILE_NAME = "results.db"
FORMAT_VERSION = 1
APPLICATION_ID = int.from_bytes(b"opga")
BUSY_WAIT_S = 30
LEAST_FREE_BYTES = 2**16

_SCHEMA = f"""
BEGIN;
CREATE TABLE cases (id TEXT PRIMARY KEY, record TEXT NOT NULL);
CREATE TABLE jobs (
    case_id TEXT NOT NULL, edge TEXT NOT NULL, kernel TEXT NOT NULL, function TEXT NOT NULL, key TEXT NOT NULL,
    PRIMARY KEY (case_id, edge, kernel, function)
);
CREATE TABLE results (
    key TEXT PRIMARY KEY, record TEXT NOT NULL, kernel_digest TEXT NOT NULL, environment TEXT NOT NULL
);
PRAGMA application_id = {APPLICATION_ID};
PRAGMA user_version = {FORMAT_VERSION};
COMMIT;
"""
# This needs SQLite 3.24, and is the newest SQL here. Without the columns' names it would need 3.35.
_UPSERT_JOB = """
INSERT INTO jobs VALUES (?, ?, ?, ?, ?)
ON CONFLICT (case_id, edge, kernel, function) DO UPDATE SET key = excluded.key
"""
_decode_result = msgspec.json.Decoder(Result).decode
_decode_case = msgspec.json.Decoder(Case).decode
_NO_SAMPLES: dict[str, list[float]] = {}


def is_run(folder: Path) -> bool:
    return os.path.isfile(folder / FILE_NAME)  # noqa: PTH113


def read_results(folder: Path, *, superseded: bool = False, samples: bool = True) -> list[Result]:
    """The result of each job as it was last asked for, or every result that the folder holds."""
    query = "results ORDER BY rowid" if superseded else "jobs JOIN results USING (key) ORDER BY jobs.rowid"
    with _rows(folder, f"SELECT record, environment FROM {query}") as rows:
        results = (_result(*row) for row in rows)
        listed = [row if samples else without_samples(row) for result in results for row in result.rows()]
    return listed if superseded else with_ranks(listed)


def read_results_by_digest(folder: Path) -> list[tuple[str, Result]]:
    """Every result that the folder holds, with its kernel's digest and without samples. Superseded ones come first."""
    order = "key IN (SELECT key FROM jobs), rowid"
    with _rows(folder, f"SELECT kernel_digest, record, environment FROM results ORDER BY {order}") as rows:
        return [(digest, without_samples(_result(*row))) for digest, *row in rows]


def read_cases(folder: Path) -> list[Case]:
    """Every case that was asked for, even those that had no kernel."""
    with _rows(folder, "SELECT record FROM cases") as rows:
        return [_decode_case(record) for (record,) in rows]


def read_kernel_names(folder: Path) -> dict[str, set[str]]:
    """For the id of each case that was asked for, the kernels that its operator had, even if no job of theirs ended."""
    with _rows(folder, "SELECT DISTINCT case_id, kernel FROM jobs") as rows:
        planned = list(rows)
    ops = {case.id: case.op for case in read_cases(folder)}
    by_op: dict[str, set[str]] = {op: set() for op in ops.values()}
    for case_id, kernel in planned:
        by_op[ops[case_id]].add(kernel)
    return {case_id: by_op[op] for case_id, op in ops.items()}


def count_unfinished(folder: Path) -> int:
    """The jobs that were asked for and have no result, since the run was stopped or is still going."""
    with _rows(folder, "SELECT count(*) FROM jobs WHERE key NOT IN (SELECT key FROM results)") as rows:
        return sum(int(count) for (count,) in rows)


def without_samples(result: Result) -> Result:
    """The result without its raw times, which are most of its size."""
    return (
        structs.replace(result, timing=structs.replace(result.timing, samples=_NO_SAMPLES)) if result.timing else result
    )


@contextmanager
def _rows(folder: Path, query: str) -> Iterator[Iterable[tuple[str, ...]]]:
    path = folder / FILE_NAME
    with _errors_named(folder):
        if not path.is_file():
            raise OpgaugeError(f"{folder}: not a run folder, since it has no {FILE_NAME}")
        with closing(sqlite3.connect(path, timeout=BUSY_WAIT_S)) as database:
            if _is_blank(database, path):
                yield []
            else:
                # Without a write-ahead log, the writer must wait until the last row has been fetched.
                yield database.execute(query).fetchall() if is_on_network(folder) else database.execute(query)


def _result(record: str, environment: str) -> Result:
    return structs.replace(_decode_result(record), environment=_described(environment))


@cache
def _described(environment: str) -> dict[str, str]:
    return msgspec.json.decode(environment, type=Environment).described


class RunWriter:
    """The only writer of a run folder. It is a context manager, and locks the folder against a second run."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        with _errors_named(folder), ExitStack() as opened:
            folder.mkdir(parents=True, exist_ok=True)
            try:
                fcntl.flock(opened.enter_context((folder / "run.lock").open("a")), fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise OpgaugeError(f"{folder}: another run is writing there; choose another --out") from None
            self._database = opened.enter_context(closing(sqlite3.connect(folder / FILE_NAME, timeout=BUSY_WAIT_S)))
            if _is_blank(self._database, folder / FILE_NAME):
                self._database.executescript(_SCHEMA)
            self._database.execute(f"PRAGMA journal_mode = {'DELETE' if is_on_network(folder) else 'WAL'}")
            # This loses nothing when the process dies, and spares a sync for each result.
            self._database.execute("PRAGMA synchronous = NORMAL")
            self._opened = opened.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        # Without the log, the file opens from a read-only folder too. If a reader is in the way, the log stays.
        with self._opened, suppress(sqlite3.Error):
            self._database.execute("PRAGMA busy_timeout = 0")
            self._database.execute("PRAGMA journal_mode = DELETE")

    def plan(self, cases: Iterable[Case], jobs: Mapping[str, Job]) -> Iterator[tuple[str, Result]]:
        """Makes these jobs, given by key, the current ones. Yields the results that they already have."""
        with _errors_named(self._folder):
            with self._database as database:
                for case in (listed := list(cases)):
                    self._store_case(case.without_code())
                self._supersede({each.name: each.digest for case in listed if (each := case.definition)})
                database.executemany(_UPSERT_JOB, itertools.starmap(_job_row, jobs.items()))
            for key, record, environment in database.execute("SELECT key, record, environment FROM results"):
                if key in jobs:
                    yield key, _result(record, environment)

    def supersede_kernels(self, is_gone: Callable[[Result], bool], sparing: Collection[str]) -> None:
        """Makes the results of kernels that are gone count as superseded, unless `sparing` names the kernel."""
        query = "SELECT kernel, key, record FROM jobs JOIN results USING (key)"
        with _errors_named(self._folder), self._database as database:
            others = ((key, record) for kernel, key, record in database.execute(query) if kernel not in sparing)
            gone = {key for key, record in others if is_gone(_decode_result(record))}
            rows = database.execute("SELECT rowid, key FROM jobs").fetchall() if gone else []
            database.executemany("DELETE FROM jobs WHERE rowid = ?", [(row,) for row, key in rows if key in gone])

    def current_keys(self) -> set[str]:
        """The keys of the results that `read_results` gives."""
        with _errors_named(self._folder):
            return {key for (key,) in self._database.execute("SELECT key FROM jobs JOIN results USING (key)")}

    def add(self, job: Job, result: Result, environment: Environment) -> None:
        key = job.key(environment)
        with _errors_named(self._folder), self._database as database:
            # A kernel that prints or compiles fails on a full disk, through no fault of its own.
            if result.status != "passed" and shutil.disk_usage(self._folder).free < LEAST_FREE_BYTES:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            database.execute(_UPSERT_JOB, _job_row(key, job))
            row = (key, _json(structs.replace(result, environment={})), job.kernel.digest, _json(environment))
            database.execute("REPLACE INTO results VALUES (?, ?, ?, ?)", row)

    def _supersede(self, digests: Mapping[str, str]) -> None:
        """An edit to a definition gives its cases new ids. The old cases go, and their results count as superseded."""
        records = self._database.execute("SELECT record FROM cases").fetchall() if digests else []
        for case in (_decode_case(record) for (record,) in records):
            if (own := case.definition) and digests.get(own.name, own.digest) != own.digest:
                self._database.execute("DELETE FROM jobs WHERE case_id = ?", (case.id,))
                self._database.execute("DELETE FROM cases WHERE id = ?", (case.id,))

    def _store_case(self, case: Case) -> None:
        """Another source may have had the same case, and its models keep their calls."""
        stored = self._database.execute("SELECT record FROM cases WHERE id = ?", (case.id,))
        (merged,) = merged_cases([*(_decode_case(record) for (record,) in stored), case])
        self._database.execute("REPLACE INTO cases VALUES (?, ?)", (case.id, _json(merged)))


def _job_row(key: str, job: Job) -> tuple[str, ...]:
    return job.case.id, job.edge or "", job.kernel.name, job.kernel.function, key


def _is_blank(database: sqlite3.Connection, path: Path) -> bool:
    """Whether nothing has been written yet. Raises for a file that this release must not touch."""
    application, version, tables = database.execute(
        "SELECT *, (SELECT count(*) FROM sqlite_master) FROM pragma_application_id, pragma_user_version"
    ).fetchone()
    if not tables:
        return True
    if application != APPLICATION_ID:
        raise OpgaugeError(f"{path}: not opgauge's database")
    if version > FORMAT_VERSION:
        raise OpgaugeError(f"{path}: format {version} needs a newer opgauge; this one reads up to {FORMAT_VERSION}")
    return False


def _json(record: object) -> str:
    return msgspec.json.encode(record).decode()


@contextmanager
def _errors_named(folder: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, sqlite3.Error, msgspec.DecodeError) as error:
        cause = error.strerror if isinstance(error, OSError) else error
        raise OpgaugeError(f"{folder}: cannot use this run folder: {cause}") from None
