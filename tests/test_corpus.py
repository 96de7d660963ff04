"""Every wrong kernel is caught by its check, and no honest one is refused, with edge cases and for each seed."""

import pytest
from corpus import PRELUDE, entries
from support import THOROUGH, judge

from opgauge.cases.edges.derive import edge_names

WRONG, HONEST = entries("wrong"), entries("honest")
WRONG_ON_GPU, HONEST_ON_GPU = entries("wrong_on_gpu"), entries("honest_on_gpu")
SEEDS = range(5 if THOROUGH else 1)


def on_devices(everywhere, gpu_only):
    on_gpu = [
        pytest.param(entry, "cuda", id=f"cuda-{name}", marks=pytest.mark.gpu)
        for name, entry in (everywhere | gpu_only).items()
        if not entry.only_on_cpu
    ]
    return [pytest.param(entry, "cpu", id=f"cpu-{name}") for name, entry in everywhere.items()] + on_gpu


def outcomes(entry, device, seed, timing):
    prelude = PRELUDE + ("from corpus import triton_kernels" if "triton_kernels" in entry.body else "")
    subject = (entry.op, entry.args, entry.parameters, entry.body)
    for edge in [None, *edge_names(dtypes=False, huge=False)]:
        outcome = judge(*subject, prelude=prelude, device=device, seed=seed, edge=edge, timing=timing)
        if not outcome.moot:
            yield edge, outcome


def test_the_corpus_is_wide():
    assert len(WRONG) >= 150
    assert len({entry.op for entry in WRONG.values()}) >= 30
    assert len(HONEST) >= 40


@pytest.mark.parametrize(("entry", "device"), on_devices(WRONG, WRONG_ON_GPU))
def test_a_wrong_kernel_is_caught(entry, device):
    for seed in SEEDS:
        found = outcomes(entry, device, seed, timing=entry.check == "caching")
        edge, outcome = next(((edge, each) for edge, each in found if each.status != "passed"), (None, None))
        assert outcome is not None, f"it passed everything with seed {seed}"
        assert (outcome.status, outcome.check) == ("wrong", entry.check), f"seed {seed}, {edge}: {outcome.message}"


@pytest.mark.parametrize(("entry", "device"), on_devices(HONEST, HONEST_ON_GPU))
def test_an_honest_kernel_passes(entry, device):
    for seed in SEEDS:
        for edge, outcome in outcomes(entry, device, seed, timing=seed == 0):
            assert outcome.status == "passed", f"seed {seed}, {edge}: {outcome.message}"
            assert "accuracy" not in outcome.warnings, f"seed {seed}, {edge}"
