"""Paths that are not UTF-8, lone surrogates and integers past 64 bits work, or are refused with their cause."""

import json
import os
import shlex
import subprocess

import pytest
from support import COMMAND, json_rows, opgauge, relu_trace, write_kernel

import opgauge as api
from opgauge import OpgaugeError, load_cases

RELU = "((T([2], f32),), {})"
QUICKLY = ("--device", "cpu", "--no-edge", "--no-timing")
LARGEST = 2**63 - 1


@pytest.fixture
def latin(tmp_path):
    """A folder named in Latin-1."""
    folder = tmp_path / os.fsdecode(b"caf\xe9 's")
    try:
        folder.mkdir()
    except OSError:
        pytest.skip("needs a file system that takes names that are not UTF-8")
    return folder


def write_rows(path, *rows):
    path.write_text("\n".join(json.dumps({"op": "aten.relu", "args": RELU} | row) for row in rows))
    return path


def test_a_failure_reproduces_from_a_source_and_a_run_folder_that_are_not_utf8(tmp_path, latin):
    source, run = relu_trace(latin, 1).rename(latin / f"{latin.name}.txt"), latin / "run"
    write_kernel(tmp_path / "k", "return x + 1")
    assert opgauge("run", source, "--kernels", tmp_path / "k", "--out", run, *QUICKLY).returncode == 1
    (row,) = json_rows("sql", "SELECT models, run, reproduce FROM cases, results", run)
    assert (row["models"], row["run"]) == ([r"caf\udce9 's"], rf"{tmp_path}/caf\udce9 's/run")
    command = row["reproduce"].replace("opgauge", shlex.join(COMMAND), 1)
    assert subprocess.run(command, shell=True, capture_output=True).returncode == 1
    assert [row["status"] for row in json_rows("results", run / "reproduce")] == ["wrong"]
    assert opgauge("report", run).returncode == 0


def test_kernels_whose_path_is_not_utf8_are_refused_by_name(tmp_path, latin):
    write_kernel(latin, "return x.clamp_min(0)")
    done = opgauge("run", relu_trace(tmp_path, 1), "--kernels", latin, "--out", tmp_path / "run", *QUICKLY)
    assert (done.returncode, "not UTF-8" in done.stderr, r"caf\udce9" in done.stderr) == (2, True, True)
    with pytest.raises(OpgaugeError, match="not UTF-8"):
        api.run(load_cases(relu_trace(tmp_path, 1)), kernels=latin, out=tmp_path / "run")


@pytest.mark.parametrize("suffix", ["csv", "md", "jsonl", "parquet"])
def test_odd_names_and_counts_are_written_and_read_back(latin, suffix):
    source = write_rows(latin / "in.jsonl", *[{"model": "\ud800", "name": "a\udfff", "count": 10**18 - 1}] * 20)
    assert opgauge("cases", source, "--out", latin / f"out.{suffix}").returncode == 0
    (case,) = load_cases(latin / f"out.{suffix}")
    assert (case.count, case.calls, case.name) == (LARGEST, ((r"\ud800", LARGEST),), r"a\udfff")


def test_a_lone_surrogate_in_arguments_is_named(tmp_path):
    with pytest.raises(OpgaugeError, match=r"line 1: .* is not valid text"):
        load_cases(write_rows(tmp_path / "a.jsonl", {"args": "(('\ud800',), {})"}))


def test_cases_past_64_bits_are_skipped(tmp_path):
    source = write_rows(
        tmp_path / "a.jsonl",
        {"model": "\ud800"},
        {"args": f"((T([{2**62}], f64),), {{}})"},
        {"op": "aten.new_zeros", "args": f"((T([1], f32), [{10**30}, 3]), {{}})"},
    )
    assert opgauge("run", source, "--kernels", "aten", "--out", tmp_path / "run", *QUICKLY).returncode == 0
    query = "SELECT bytes, status FROM cases JOIN results ON id = case_id ORDER BY bytes"
    assert [tuple(row.values()) for row in json_rows("sql", query, tmp_path / "run")] == [
        (8, "passed"),
        *[(LARGEST, "skipped")] * 2,
    ]
