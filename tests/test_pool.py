"""The pool's bookkeeping, over more kinds of loss than real nodes could stage. test_cluster.py has those."""

import random
from collections import Counter
from contextlib import nullcontext

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import make_case

import opgauge
from opgauge.records.job import Environment, Job, Kernel, Settings
from opgauge.records.result import Outcome
from opgauge.runs import execute
from opgauge.workers.device import DeviceLost
from opgauge.workers.pool import Pool
from opgauge.workers.supervisor import Judged

CASES = [make_case("aten.relu.default", f"((T([{size}], f32),), {{}})") for size in range(1, 9)]


def jobs_of(*kernels):
    options = Settings(seed=0, timing=False)
    return [Job(case=case, kernel=Kernel(name=name), settings=options) for name in kernels for case in CASES]


class FlakyCrew:
    """Holds jobs back as a worker does for timing, and is lost by chance or to the kernel `killer`."""

    def __init__(self, name, seats=1, loss_rate=0.0, lives=999, seed=0):
        self.name, self.lives, self.tries, self.loss_rate = name, lives, Counter(), loss_rate
        self.held, self.chance, self.is_lost = [[] for _ in range(seats)], random.Random(seed), False

    def open(self):
        self.lives -= 1
        if self.lives < 0:
            raise DeviceLost("for good")
        self.held, self.is_lost = [[] for _ in self.held], False
        return Environment(device="cpu", hardware=self.name, timer="none", details={}), len(self.held)

    def judge(self, seat, job):
        self.tries[job.kernel.name] += 1
        self.held[seat].append(job)
        if job.kernel.name == "killer" or self.chance.random() < self.loss_rate:
            self.is_lost = True
        return self.finish(seat) if self.is_lost or self.chance.random() < 0.5 else []

    def finish(self, seat):
        self.retire(seat, False)
        ended, self.held[seat] = self.held[seat], []
        return [Judged(job, Outcome(status="passed"), job.case.args, self.chance.random() < 0.1) for job in ended]

    def retire(self, seat, renew):
        if self.is_lost:
            raise DeviceLost("gone")

    def close(self):
        pass


def outcomes(crews, jobs, stays_warm=False):
    pool, found = Pool(crews, stays_warm=stays_warm), []
    pool.open()
    pool.add(jobs)
    for judged, _ in pool.outcomes():
        found.append(judged)
        if stays_warm and len(found) == len(jobs):
            pool.stop()
    return found


@settings(max_examples=60)
@given(
    st.lists(st.integers(1, 3), min_size=1, max_size=3), st.sampled_from([0, 0.05, 0.3]), st.booleans(), st.integers()
)
def test_every_job_ends_exactly_once(seats, loss_rate, stays_warm, seed):
    crews = [
        FlakyCrew(str(at), count, loss_rate, lives=2 if at else 999, seed=seed + at) for at, count in enumerate(seats)
    ]
    jobs = jobs_of("a", "killer", "b")
    found = outcomes(crews, jobs, stays_warm)
    assert Counter(each.job for each in found) == Counter(jobs)
    assert {each.outcome.status for each in found if each.job.kernel.name == "killer"} == {"crashed"}
    assert sum(crew.tries["killer"] for crew in crews) <= 3 * len(CASES)
    if not loss_rate:
        assert {each.outcome.status for each in found if each.job.kernel.name != "killer"} == {"passed"}


def test_with_no_device_left_it_says_so():
    with pytest.raises(opgauge.OpgaugeError, match="every device has been lost"):
        outcomes([FlakyCrew("only", lives=1)], jobs_of("killer"))


def test_a_run_on_unlike_devices_resumes_whichever_answered(tmp_path, monkeypatch):
    def run(*names):
        crews = [FlakyCrew(name) for name in names]
        monkeypatch.setattr(execute, "placed", lambda *_: nullcontext(crews))
        results = opgauge.run(CASES, kernels="aten", edge=False, out=tmp_path)
        assert results == opgauge.load_results(tmp_path)
        return results, sum(crew.tries["aten"] for crew in crews)

    first, _ = run("H100", "H200")
    assert {result.hardware for result in first} == {"H100", "H200"}
    assert run("H200", "H100") == (first, 0)
