"""Parquet files are read however they are encoded, unless they unpack to too much."""

import subprocess
import sys

import pyarrow
import pyarrow.parquet
import pytest
from support import json_rows

from opgauge import OpgaugeError, load_cases

RELU = "((T([2], f32),), {})"
DELTA = {"use_dictionary": False, "column_encoding": "DELTA_BYTE_ARRAY"}


def write(path, options=None, **columns):
    rows = len(next(iter(columns.values())))
    table = pyarrow.table({"op": ["aten.relu"] * rows, "args": [RELU] * rows} | columns)
    pyarrow.parquet.write_table(table, path, compression="zstd", **options or {})
    return path


def repeated(value, times, kind=None):
    return pyarrow.DictionaryArray.from_arrays(pyarrow.repeat(0, times), pyarrow.array([value], kind))


def one_list(values):
    return pyarrow.ListArray.from_arrays([0, len(values)], values)


def in_chunks(value, times, kind=None):
    return pyarrow.chunked_array([pyarrow.array([value], kind)] * times)


HUGE = "x" * 2**20
PLAIN_SCHEMA = {"store_schema": False, "dictionary_pagesize_limit": 2**22}
BOMBS = {
    "dictionary": (PLAIN_SCHEMA, lambda: repeated(HUGE, 4000)),
    "categorical": ({}, lambda: repeated(HUGE, 4000)),
    "string view": (PLAIN_SCHEMA | {"store_schema": True}, lambda: in_chunks(HUGE, 600, pyarrow.string_view())),
    "fixed length": (PLAIN_SCHEMA, lambda: in_chunks(HUGE.encode(), 600, pyarrow.binary(len(HUGE)))),
    "row groups": (PLAIN_SCHEMA | {"row_group_size": 100}, lambda: repeated(HUGE, 4000)),
    "compression": ({"use_dictionary": False}, lambda: in_chunks(HUGE, 600)),
    "shared prefixes": (DELTA | {"data_page_size": 2**24}, lambda: in_chunks(HUGE, 600)),
    "strings in a list": (PLAIN_SCHEMA, lambda: one_list(repeated(HUGE, 4000))),
    "strings in a struct": (PLAIN_SCHEMA, lambda: pyarrow.StructArray.from_arrays([repeated(HUGE, 4000)], ["a"])),
    "long lists": ({}, lambda: one_list(one_list(pyarrow.repeat(True, 20_000_000)))),
}


@pytest.mark.parametrize("name", BOMBS)
def test_a_small_file_that_unpacks_to_too_much_is_refused_in_little_memory(tmp_path, name):
    options, column = BOMBS[name]
    path = write(tmp_path / "a.parquet", options, models=column())
    script = (
        "import sys, opgauge, pyarrow\n"
        "try: opgauge.load_cases(sys.argv[1])\n"
        "finally: print(pyarrow.default_memory_pool().max_memory())"
    )
    done = subprocess.run([sys.executable, "-c", script, path], capture_output=True, text=True)
    assert path.stat().st_size < 2**20
    assert "a.parquet: its cases unpack to more than the limit" in done.stderr
    assert int(done.stdout) < 256 * 2**20


@pytest.mark.parametrize("options", [{}, {"use_dictionary": False}, DELTA, {"row_group_size": 1}])
def test_every_encoding_gives_the_same_cases(tmp_path, options):
    path = write(tmp_path / "a.parquet", options, models=[["a", "b"], None, ["b", "c"]], name=[None, None, "n"])
    assert [(case.args, case.models, case.name) for case in load_cases(path)] == [(RELU, ["a", "b", "c"], "n")]


def test_a_column_that_is_not_read_does_not_count(tmp_path):
    assert len(load_cases(write(tmp_path / "a.parquet", PLAIN_SCHEMA, notes=repeated(HUGE, 4000)))) == 1


@pytest.mark.parametrize(
    ("column", "message"),
    [
        (pyarrow.array([b"a", b"b", b"\xff"]).view(pyarrow.string()), "row 3: not UTF-8"),
        (pyarrow.array([0, 2**62], pyarrow.timestamp("ms")), "row 2: a cell cannot be read"),
    ],
)
def test_a_cell_that_cannot_be_read_is_named(tmp_path, column, message):
    with pytest.raises(OpgaugeError, match=f"a.parquet, {message}"):
        load_cases(write(tmp_path / "a.parquet", model=column))


def test_a_case_is_synthetic_only_if_all_its_rows_are(tmp_path):
    other = RELU.replace("[2]", "[3]")
    path = write(tmp_path / "a.parquet", args=[RELU, RELU, other, other], is_synthetic=[True, False, True, True])
    assert [case.synthetic for case in load_cases(path, synthetic=True)] == [False, True]
    assert [case.synthetic for case in load_cases(path)] == [False]
    assert ["synthetic" in row for row in json_rows("cases", path, "--synthetic")] == [False, False]
