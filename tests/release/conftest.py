import sqlite3
from contextlib import closing

import pytest

import opgauge
from release.surface import RECORDED, RECORDED_HARDWARE, copy_project


@pytest.fixture(scope="package")
def warm_judge():
    with opgauge.Judge(device="cpu", workers=1, timeout=60, warm_cache=False, ray=None) as judge:
        yield judge


@pytest.fixture
def project(tmp_path, monkeypatch):
    """Makes the current folder a copy of the user's project."""
    monkeypatch.chdir(copy_project(tmp_path))
    return tmp_path


@pytest.fixture
def restore_run(project):
    """Gives a function that puts one of the release's run folders into the project."""

    def restore(name, hardware=RECORDED_HARDWARE):
        dump = (RECORDED / f"{name}.sql").read_text(encoding="utf-8")
        (project / name).mkdir()
        with closing(sqlite3.connect(project / name / "results.db")) as database:
            database.executescript(dump.replace(RECORDED_HARDWARE, hardware.replace("'", "''")))

    return restore


@pytest.fixture
def old_runs(restore_run):
    restore_run("before")
    restore_run("after")
