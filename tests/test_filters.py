from collections import Counter

import pytest

from opgauge import OpgaugeError, load_cases
from opgauge.cases.filters import Filters, parse_size

STARTER = load_cases()


def test_the_starter_suite():
    assert Counter(case.op.split(".")[0] for case in STARTER) == {"aten": 331, "ai": 11}
    assert len({case.op for case in STARTER}) == 10


def test_operators_and_models_match_substrings():
    assert Counter(case.op for case in load_cases(ops="Embedding, scan")) == {
        "aten.embedding.default": 11,
        "aten.embedding_dense_backward.default": 50,
        "ai.onnx.Scan": 11,
    }
    assert {model for case in load_cases(models="vovnet", ops="cat") for model in case.models} >= {
        "TorchBench/timm_vovnet"
    }
    assert load_cases(models="no such model") == []


def test_preset_and_id():
    assert [case.preset for case in load_cases(preset="stress")] == ["stress"] * 3
    assert load_cases(case=STARTER[40].id[:10]) == [STARTER[40]]


def test_topn_takes_each_operators_largest():
    largest = {case.op: case.nbytes for case in sorted(STARTER, key=lambda case: case.nbytes)}
    assert {case.op: case.nbytes for case in load_cases(topn=1)} == largest


def test_a_sample_follows_the_seed_and_not_the_order():
    sample = Filters(sample=20, seed=1).apply
    assert len(sample(STARTER)) == 20
    assert set(sample(STARTER)) == set(sample(STARTER[::-1])) != set(load_cases(sample=20, seed=2))


def test_max_bytes_counts_an_output_that_dwarfs_the_inputs():
    small = [case.args for case in load_cases(ops="embedding_dense", max_bytes="8MB")]
    assert "((T([1, 512, 768], f16), T([1, 512], i64), 512, -1, False), {})" in small
    assert "((T([1, 512, 768], f16), T([1, 512], i64), 50257, -1, False), {})" not in small


def test_sizes():
    assert [parse_size(text) for text in ("8MB", "8 mib", "1.5k", "4096")] == [8_000_000, 8 << 20, 1500, 4096]


@pytest.mark.parametrize("filters", [{"max_bytes": "lots"}, {"sample": 0}, {"topn": -1}])
def test_an_impossible_filter_raises(filters):
    with pytest.raises(OpgaugeError):
        load_cases(**filters)
