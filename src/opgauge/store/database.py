"""A run's SQLite file: one writer, any number of readers, one commit for each result."""

import fcntl
import sqlite3
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import Self

import msgspec

from opgauge.model.errors import OpgaugeError
from opgauge.model.job import Environment, Job
from opgauge.model.result import Result

FILE_NAME = "results.db"
FORMAT_VERSION = 1
APPLICATION_ID = int.from_bytes(b"opga")
BUSY_WAIT_S = 30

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
_decode_result = msgspec.json.Decoder(Result).decode


def read_results(folder: Path, *, superseded: bool = False) -> list[Result]:
    """The result of each job as it was last asked for, or every result that the folder holds."""
    path = folder / FILE_NAME
    query = "results ORDER BY rowid" if superseded else "jobs JOIN results USING (key) ORDER BY jobs.rowid"
    with _errors_named(folder):
        if not path.is_file():
            raise OpgaugeError(f"{folder}: not a run folder, since it has no {FILE_NAME}")
        with closing(sqlite3.connect(path, timeout=BUSY_WAIT_S)) as database:
            if _is_blank(database, path):
                return []
            rows = database.execute(f"SELECT record FROM {query}").fetchall()
        return [result for (record,) in rows if not (result := _decode_result(record)).moot]


class RunWriter:
    """A context manager that holds the folder against a second run."""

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
            self._database.execute("PRAGMA journal_mode = WAL")
            # With a write-ahead log, this loses nothing when the process dies, and spares a sync a result.
            self._database.execute("PRAGMA synchronous = NORMAL")
            self._opened = opened.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        # Without the log the file opens from a read-only folder too. A reader may be in the way; no harm.
        with self._opened, suppress(sqlite3.Error):
            self._database.execute("PRAGMA busy_timeout = 0")
            self._database.execute("PRAGMA journal_mode = DELETE")

    def plan(self, jobs: Mapping[str, Job]) -> dict[str, Result]:
        """Makes these jobs, given by key, the current ones. Returns the results that they already have."""
        cases = {job.case.id: job.case for job in jobs.values()}
        with _errors_named(self._folder), self._database as database:
            database.executemany("REPLACE INTO cases VALUES (?, ?)", [(id, _json(case)) for id, case in cases.items()])
            database.executemany(
                "INSERT INTO jobs VALUES (?, ?, ?, ?, ?) ON CONFLICT DO UPDATE SET key = excluded.key",
                [(job.case.id, job.edge or "", job.kernel.name, job.kernel.function, key) for key, job in jobs.items()],
            )
            rows = database.execute("SELECT key, record FROM results")
            return {key: _decode_result(record) for key, record in rows if key in jobs}

    def add(self, key: str, job: Job, result: Result, environment: Environment) -> None:
        with _errors_named(self._folder), self._database as database:
            row = (key, _json(result), job.kernel.digest, _json(environment))
            database.execute("REPLACE INTO results VALUES (?, ?, ?, ?)", row)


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
