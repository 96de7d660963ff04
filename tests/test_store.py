"""A run folder keeps every model's calls, and works on an old SQLite and on a network file system."""

import re
import sqlite3
from contextlib import closing
from types import SimpleNamespace

import psutil
import pytest
from support import json_rows, write_trace

import opgauge as api
from opgauge.records.case import merged_cases
from opgauge.store import RunWriter, read_cases

RELU = "((T([2], f32),), {})"


def trace(folder, model, count):
    (folder / f"{model}.txt").write_text(f"Operator: aten.relu.default\ncnt: {count}, {RELU}\n")
    return folder / f"{model}.txt"


def store(folder, source):
    with RunWriter(folder) as writer:
        list(writer.plan(api.load_cases(source), {}))
    return [(case.count, dict(case.calls)) for case in read_cases(folder)]


def test_a_second_source_adds_its_models_and_the_same_one_counts_once(tmp_path):
    run, a, b = tmp_path / "run", trace(tmp_path, "a", 5), trace(tmp_path, "b", 7)
    assert store(run, a) == [(5, {"a": 5})]
    assert store(run, b) == store(run, a) == store(run, tmp_path) == [(12, {"a": 5, "b": 7})]
    assert store(run, trace(tmp_path, "a", 2)) == [(9, {"a": 2, "b": 7})]


def test_a_total_without_models_is_kept_and_not_added_to_theirs(tmp_path):
    (tmp_path / "total.csv").write_text(f'op,args,count\naten.relu,"{RELU}",100')
    both = [*api.load_cases(tmp_path / "total.csv"), *api.load_cases(trace(tmp_path, "a", 5))]
    for cases in (both, both[::-1], both * 2):
        assert [(case.count, case.calls) for case in merged_cases(cases)] == [(100, (("a", 5),))]


def test_runs_and_sources_are_explored_together(tmp_path):
    options = {"kernels": "aten", "device": "cpu", "timing": False, "edge": False, "out": tmp_path / "first"}
    for model in "ab":
        api.run(api.load_cases(trace(tmp_path, model, 5)), **options)
    scores = json_rows("scores", tmp_path / "first", "--by", "model")
    assert [(row["name"], row["passed"]) for row in scores] == [("a", 1), ("b", 1), ("all", 1)]
    store(tmp_path / "second", trace(tmp_path, "c", 1))
    sources = [tmp_path / "first", f"{tmp_path}/first/", tmp_path / "second", tmp_path / "a.txt"]
    sources.append(write_trace(tmp_path / "d.txt", "aten.relu", RELU))
    assert json_rows("sql", "SELECT count, calls FROM cases JOIN results ON id = case_id", *sources) == [
        {"count": 12, "calls": {"a": 5, "b": 5, "c": 1, "d": 1}}
    ]


def test_no_statement_needs_an_sqlite_after_3_24(tmp_path, monkeypatch):
    statements, connect = [], sqlite3.connect

    def traced(*arguments, **options):
        database = connect(*arguments, **options)
        database.set_trace_callback(statements.append)
        return database

    monkeypatch.setattr(sqlite3, "connect", traced)
    cases = api.load_cases(trace(tmp_path, "a", 1))
    results = api.run(cases, kernels="aten", device="cpu", timing=False, edge=False, out=tmp_path / "run")
    assert api.load_results(tmp_path / "run") == results
    sql = re.sub("'[^']*'", "", "\n".join(statements))
    assert "ON CONFLICT (" in sql
    assert not re.search(r"ON CONFLICT DO UPDATE|RETURNING|STRICT|sqlite_schema|->|\bOVER\b|(RIGHT|FULL) JOIN", sql)


@pytest.mark.parametrize(("inner", "outer", "mode"), [("nfs4", "ext4", "delete"), ("ext4", "lustre", "wal")])
def test_the_journal_suits_the_file_system_and_readers_can_read(tmp_path, monkeypatch, inner, outer, mode):
    mounts = {tmp_path / "mount": inner, "/": outer, tmp_path / "mount/r": "xfs"}
    table = [SimpleNamespace(mountpoint=str(point), fstype=kind) for point, kind in mounts.items()]
    monkeypatch.setattr(psutil, "disk_partitions", lambda all: table)
    (tmp_path / "mount").mkdir()
    (tmp_path / "link").symlink_to(tmp_path / "mount")
    folder, cases = tmp_path / "link/run", api.load_cases(trace(tmp_path, "a", 5))
    with RunWriter(folder) as writer, closing(sqlite3.connect(folder / "results.db")) as reader:
        list(writer.plan(cases, {}))
        assert read_cases(folder) == cases
        assert reader.execute("PRAGMA journal_mode").fetchone() == (mode,)
