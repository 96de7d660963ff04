import random

import pytest

from opgauge import stats


@pytest.mark.parametrize(
    ("kernel", "verdict"),
    [([0.9] * 8, "faster"), ([1.1] * 8, "slower"), ([0.99, 1.01] * 4, "same"), ([0.8, 1.2] * 4, "unclear")],
)
def test_verdicts(kernel, verdict):
    assert stats.verdict(stats.speedup([1.0] * 8, kernel)) == verdict


@pytest.mark.parametrize(
    ("kernel", "verdict"),
    [
        ([0.92, 1, 1, 1.08] * 2, "same"),
        ([0.8, 1, 1, 1.08] * 2, "unclear"),
        ([0.99, 1.05, 1.05, 1.08] * 2, "unclear"),
        ([1.04] * 8, "slower"),
    ],
)
def test_a_timers_resolution_settles_only_a_speedup_that_is_near_1(kernel, verdict):
    assert stats.verdict(stats.speedup([1.0] * 8, kernel), resolution=0.1) == verdict
    assert stats.is_clear(kernel, [1.0] * 8, resolution_s=0.1) == (verdict != "unclear")


def test_the_speedup_is_the_ratio_of_medians_and_lies_in_its_interval():
    assert stats.speedup([6, 1, 6], [2, 2, 90]) == (3, 1 / 15, 3)
    assert stats.speedup([2, 9, 8], [9, 1, 8]).value == 1


@pytest.mark.parametrize(("slow", "verdict"), [(3, "same"), (6, "unclear")])
def test_a_few_slow_samples_on_each_side_do_not_keep_a_verdict_unclear(slow, verdict):
    times = [1.0] * (16 - slow) + [1.2] * slow
    assert stats.verdict(stats.speedup(times, times[::-1])) == verdict


def test_the_median_interval_matches_the_sign_tests_table():
    assert [stats.median(range(1, n + 1))[1:] for n in (8, 16, 32)] == [(1, 8), (3, 14), (9, 24)]


def test_the_interval_holds_the_truth_despite_stopping_early():
    chance, misses, trials = random.Random(0), 0, 2000
    for _ in range(trials):
        baseline, kernel = ([scale * chance.lognormvariate(0, 0.1) for _ in range(64)] for scale in (1.03, 1))
        rounds = next((look for look in stats.LOOKS if stats.is_clear(kernel[:look], baseline[:look])), 64)
        found = stats.speedup(baseline[:rounds], kernel[:rounds])
        misses += not found.low <= 1.03 <= found.high
    assert 0 < misses / trials <= 0.05


def test_without_a_baseline_the_kernels_own_spread_decides():
    assert stats.is_clear([1.0, 1.02] * 4, None)
    assert not stats.is_clear([1.0, 1.2] * 4, None)


def test_a_mean_carries_its_members_intervals():
    mean = stats.geometric_mean([stats.Estimate(2, 1, 4), stats.Estimate(8, 4, 9)])
    assert mean == pytest.approx((4, 2, 6))
