"""The mutation benchmark makes the changes that it promises, none that could hang a GPU, and counts its kills."""

import ast
import json
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
sys.path.insert(0, str(ROOT))

from benchmarks.mutants.mutations import KINDS, argument_mutations, mutations_of  # noqa: E402
from benchmarks.mutants.originals import HERE, can_hang, corpus_originals, library_files, triton_originals  # noqa: E402
from benchmarks.mutants.sampling import all_mutants, sample  # noqa: E402

KERNEL = """
@triton.jit
def scale(x, y, count, x_stride, BLOCK: tl.constexpr = 128):
    at = tl.arange(0, BLOCK)
    values = tl.load(x + at * x_stride, mask=at < count, other=0.0).to(tl.float32)
    values *= 0.5
    tl.store(y + at, values)
"""


def changes(source):
    return {(each.kind, each.after) for each in mutations_of(source, ast.parse(source).body[0])}


@pytest.fixture(scope="module")
def mutants():
    return all_mutants(corpus_originals()) + all_mutants(triton_originals())


@pytest.mark.parametrize(
    ("kind", "after"),
    [
        ("mask", "values = tl.load(x + at * x_stride).to(tl.float32)"),
        ("bound", "values = tl.load(x + at * x_stride, mask=at <= count, other=0.0).to(tl.float32)"),
        ("stride", "values = tl.load(x + at, mask=at < count, other=0.0).to(tl.float32)"),
        ("cast", "values = tl.load(x + at * x_stride, mask=at < count, other=0.0)"),
        ("cast", "values = tl.load(x + at * x_stride, mask=at < count, other=0.0).to(tl.float16)"),
        ("other", "values = tl.load(x + at * x_stride, mask=at < count, other=1.0).to(tl.float32)"),
        ("term", "tl.store(y, values)"),
        ("operator", "tl.store(y - at, values)"),
        ("constant", "at = tl.arange(1, BLOCK)"),
        ("statement", "pass"),
    ],
)
def test_each_kind_of_change_is_made(kind, after):
    assert (kind, after) in changes(KERNEL)


def test_an_argument_is_replaced_by_its_default_and_by_its_recorded_value():
    source = "def add(a, b, alpha=1):\n    return a + b * alpha\n"
    sums = set()
    for mutation in argument_mutations(source, ast.parse(source).body[0], {"alpha": ast.Constant(2)}):
        exec(mutation.applied_to(source), scope := {})
        sums.add(scope["add"](100, 1, alpha=7))
    assert sums == {101, 102}


def test_guards_tuning_and_while_loops_are_left_alone_and_a_range_moves_by_one():
    source = """
def kernel(x, n: tuple[int, 3]):
    if x < 2:
        raise NotImplementedError
    decline_if(n > 1)
    block = n * 4
    while x < n:
        x += 1
    for i in range(x, n, n // 2):
        pass
"""
    ends = ["x + 1, n", "x - 1, n", "x, n + 1", "x, n - 1"]
    assert changes(source) == {("bound", f"range({each}, n // 2)") for each in ends}


@pytest.mark.parametrize(
    "folder",
    [
        "ai__onnx__Scan",
        "embedding_dense_backward",
        "native_batch_norm",
        "native_layer_norm_backward",
        "sum__dim_IntList",
    ],
)
def test_a_kernel_that_waits_is_refused(folder):
    assert can_hang(library_files(f"{folder}/{folder}_implementation_triton.py"))


@pytest.mark.parametrize(
    ("loop", "expected"), [("while x", True), ("for i in range(x)", True), ("for i in tl.static_range(4)", False)]
)
def test_only_unrolled_loops_may_run_on_the_device(loop, expected):
    assert can_hang({"kernel.py": f"@triton.jit\ndef kernel(x):\n    {loop}:\n        pass"}) is expected


def test_a_sample_is_seeded_and_has_valid_mutants_of_every_kind(mutants):
    drawn = sample(mutants, 100, 0)
    assert drawn[:30] == sample(mutants[::-1], 30, 0) != sample(mutants, 30, 1)
    assert {each.mutation.kind for each in drawn} == set(KINDS)
    for each in drawn:
        assert ast.dump(ast.parse(each.files[each.path])) != ast.dump(ast.parse(each.original.files[each.path]))


def test_ids_are_distinct_and_every_equivalent_one_exists(mutants):
    ids = {each.id for each in mutants}
    assert len(ids) == len(mutants) >= 500
    assert set(tomllib.loads((HERE / "equivalent.toml").read_text())) <= ids


@pytest.mark.thorough
def test_a_run_counts_a_kill_and_resumes(tmp_path):
    out = tmp_path / "verdicts.jsonl"
    options = ["--count", "9999", "--only", "relu: clamp (constant)", "--workers", "1", "--out", out]
    command = [sys.executable, "-m", "benchmarks.mutants", "corpus", *options]
    first, second = (subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True) for _ in range(2))
    assert "1 of 1 mutants are judged" in first.stdout
    assert "Killed as: 1 wrong" in first.stdout
    assert second.stdout == first.stdout
    verdicts = [json.loads(line) for line in out.read_text().splitlines()]
    assert sorted((each["status"] or "", each["with_search"]) for each in verdicts) == [
        ("", False),
        ("", True),
        ("wrong", False),
    ]
