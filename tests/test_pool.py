"""The pool's bookkeeping, over more kinds of loss than real nodes could stage. test_cluster.py has those."""

import random
from collections import Counter
from contextlib import nullcontext

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import make_case

import opgauge
from opgauge.records.job import Environment, Job, Settings
from opgauge.records.kernel import Kernel
from opgauge.records.result import Outcome
from opgauge.runs import execute
from opgauge.workers.device_workers import DeviceLost, JobOutcome
from opgauge.workers.pool import Pool
from opgauge.workers.retry import Step

CASES = [make_case("aten.relu.default", f"((T([{size}], f32),), {{}})") for size in range(1, 9)]


def jobs_of(*kernels):
    options = Settings(seed=0, timing=False)
    return [Job(case=case, kernel=Kernel(name=name), settings=options) for name in kernels for case in CASES]


class FlakyDevice:
    """A stand-in for a device's workers. It defers jobs at random, and is lost by chance or to the kernel `killer`."""

    def __init__(self, name, slots=1, loss_rate=0.0, lives=999, seed=0):
        self.name, self.lives, self.tries, self.loss_rate = name, lives, Counter(), loss_rate
        self.held, self.chance, self.is_lost = [[] for _ in range(slots)], random.Random(seed), False

    def open(self):
        self.lives -= 1
        if self.lives < 0:
            raise DeviceLost("for good")
        self.held, self.is_lost = [[] for _ in self.held], False
        return Environment(device="cpu", hardware=self.name, timer="none", details={}), len(self.held)

    def judge(self, slot, job):
        self.tries[job.kernel.name] += 1
        self.held[slot].append(job)
        if job.kernel.name == "killer" or self.chance.random() < self.loss_rate:
            self.is_lost = True
        return self.finish(slot) if self.is_lost or self.chance.random() < 0.5 else []

    def judge_alone(self, slot, job):
        return [each._replace(next_step=Step.FINAL) for each in self.judge(slot, job) + self.finish(slot)]

    def finish(self, slot):
        self.stop_worker(slot, False)
        ended, self.held[slot] = self.held[slot], []
        steps = self.chance.choices([Step.FINAL, Step.RETRY_ON_EMPTY_DEVICE], [9, 1], k=len(ended))
        passed = Outcome(status="passed")
        return [JobOutcome(job, passed, job.case.args, step) for job, step in zip(ended, steps, strict=True)]

    def cancel(self, slot, ticket):
        pass

    def stop_worker(self, slot, renew):
        if self.is_lost:
            raise DeviceLost("gone")

    def close(self):
        pass


def outcomes(devices, jobs, stays_warm=False):
    pool, found = Pool(devices, stays_warm=stays_warm), []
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
def test_every_job_ends_exactly_once(slots, loss_rate, stays_warm, seed):
    devices = [
        FlakyDevice(str(at), count, loss_rate, lives=2 if at else 999, seed=seed + at) for at, count in enumerate(slots)
    ]
    jobs = jobs_of("a", "killer", "b")
    found = outcomes(devices, jobs, stays_warm)
    assert Counter(each.job for each in found) == Counter(jobs)
    assert {each.outcome.status for each in found if each.job.kernel.name == "killer"} == {"crashed"}
    assert sum(device.tries["killer"] for device in devices) <= 3 * len(CASES)
    if not loss_rate:
        assert {each.outcome.status for each in found if each.job.kernel.name != "killer"} == {"passed"}


@settings(max_examples=30)
@given(st.sampled_from([0, 0.3]), st.integers())
def test_a_cancelled_kernels_jobs_each_end_once_and_are_not_tried_again(loss_rate, seed):
    device, jobs = FlakyDevice("only", 3, loss_rate, seed=seed), jobs_of("cancelled", "spared")
    pool = Pool([device])
    pool.open()
    pool.add(jobs)
    judge = device.judge

    def cancelling(slot, job):
        if job.kernel.name == "cancelled":
            pool.cancel(job.kernel)
        return judge(slot, job)

    device.judge = cancelling
    found = [judged for judged, _ in pool.outcomes()]
    assert Counter(each.job for each in found) == Counter(jobs)
    assert all((each.outcome.message == "cancelled") == (each.job.kernel.name == "cancelled") for each in found)
    assert device.tries["cancelled"] <= 3


def test_with_no_device_left_it_says_so():
    with pytest.raises(opgauge.OpgaugeError, match="every device has been lost"):
        outcomes([FlakyDevice("only", lives=1)], jobs_of("killer"))


def test_a_run_on_unlike_devices_resumes_whichever_answered(tmp_path, monkeypatch):
    def run(*names):
        devices = [FlakyDevice(name) for name in names]
        monkeypatch.setattr(execute, "start_workers", lambda *_: nullcontext(devices))
        results = opgauge.run(CASES, kernels="aten", edge=False, out=tmp_path)
        assert results == opgauge.load_results(tmp_path)
        return results, sum(device.tries["aten"] for device in devices)

    first, _ = run("H100", "H200")
    assert {result.hardware for result in first} == {"H100", "H200"}
    assert run("H200", "H100") == (first, 0)
