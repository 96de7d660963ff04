"""`--fail-on` and `--min-coverage` make the exit status of `opgauge run` stricter."""

import pytest
from support import opgauge, relu_trace, write_kernel

from opgauge.records.policy import COMMAND, OPTIONAL_FAILURES, Policy
from opgauge.records.result import Result

BY_SIZE = """
if len(x) == 1: raise NotImplementedError
return x.relu() if len(x) == 2 else x.clamp_min(0)
"""


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """Of four cases, the kernel declines one, delegates one and passes two. Later commands resume the first."""
    folder = tmp_path_factory.mktemp("strict")
    write_kernel(folder / "kernels", BY_SIZE)
    options = ["--kernels", "kernels", "--device", "cpu", "--no-timing"]
    return lambda *more: opgauge("run", relu_trace(folder, 4), *options, *more, cwd=folder)


@pytest.mark.parametrize(
    ("flags", "sentences"),
    [
        (["--fail-on", "skipped", "--min-coverage", "50"], []),
        (["--fail-on", "Declined, SKIPPED", "--fail-on", "delegated"], ["--fail-on declined", "--fail-on delegated"]),
        (["--min-coverage", "50.1%"], ["--min-coverage 50.1%: a kernel passed 2 of the 4 cases, which is 50%."]),
        # Only the case that is declined, so nothing passes.
        (["--max-bytes", "4", "--fail-on", "declined"], ["--fail-on declined: 1 job had that status"]),
        (["--max-bytes", "4", "--min-coverage", "1"], ["--min-coverage 1%: a kernel passed 0 of the 1 case"]),
    ],
)
def test_falling_short_gives_status_1_and_the_reason(run, flags, sentences):
    done = run("--no-edge", *flags)
    assert done.returncode == (1 if sentences else 0), done.stderr
    assert done.stdout.count("Failed by") == len(sentences)
    assert [each for each in sentences if f"Failed by {each}" not in done.stdout] == []


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--fail-on", "declined,slow"], "'slow' is not one of"),
        *((["--min-coverage", each], "not a percentage from 0 to 100") for each in ("101", "-1", "nan", "most", "")),
        (["--min-coverage", "0.9"], "write 90% or 0.9%"),
        (["--min-coverage", "90", "--edge", "zeros"], "--edge judges none"),
    ],
)
def test_a_bad_value_gives_status_2_and_the_cause(run, flags, cause):
    done = run(*flags)
    assert (done.returncode, cause in done.stderr) == (2, True), done.stderr


def test_only_delegation_counts_on_a_derived_case():
    job = dict.fromkeys(["case_id", "op", "args", "kernel", "device", "hardware", "reproduce"], "")
    results = [Result(status=each, edge=edge, seed=0, **job) for edge in (None, "zeros") for each in OPTIONAL_FAILURES]
    assert [(each.status, each.edge) for each in COMMAND.also_failing_on(OPTIONAL_FAILURES).failures(results)] == [
        *((each, None) for each in OPTIONAL_FAILURES),
        ("delegated", "zeros"),
    ]


def test_a_coverage_that_is_met_exactly_is_enough():
    assert all(Policy(least_coverage=each / 10).is_enough(each / 1000) for each in range(1001))
    assert not Policy(least_coverage=100).is_enough(99_999 / 100_000)
