"""`check`, which judges one callable against another on example arguments."""

import hashlib
import logging
import os
import sys
import tempfile
import threading
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from typing import Any

import torch

from opgauge.definitions.draws import seeds_kept
from opgauge.definitions.lister import describe
from opgauge.definitions.listing import Listed, cases_of
from opgauge.definitions.loaded import Example
from opgauge.definitions.modules import weights_of
from opgauge.judge.candidate.in_process import InProcessCandidate
from opgauge.judge.definitions import Definitions
from opgauge.judge.progress import Progress
from opgauge.judge.trial import Trial
from opgauge.kernels.loaders.pickled import NotPortable, kept_live, pickled
from opgauge.ops.dispatch import tensors_in
from opgauge.records.case import Case
from opgauge.records.definition import Definition, Form, definition_name
from opgauge.records.errors import OpgaugeError
from opgauge.records.kernel import Kernel, Kind, Snapshot
from opgauge.runs.jobs import Scope, plan_jobs, result_of
from opgauge.runtimes import open_runtime
from opgauge.runtimes.backend_flags import BackendFlags
from opgauge.warm import Judge, Submission
from opgauge.workers.device_workers import JobOutcome

log = logging.getLogger(__name__)

# More would compile a Triton kernel's variants sooner, but each holds a context on the user's GPU.
WORKERS = {"cpu": 1, "cuda": 4}

_lock = threading.Lock()
# The judge of the last call, by all that its workers took from this process when they started.
_warm: dict[object, Judge] = {}


def check(kernel: Callable[..., Any], reference: Callable[..., Any], example: Example) -> Submission:
    """Judges in a worker, so that a crash or a hang ends only that. What cannot be sent there is judged here."""
    for role, given in (("kernel", kernel), ("reference", reference)):
        if not callable(given):
            raise TypeError(f"the {role} must be callable, not {type(given).__name__}")
    tensors = list(tensors_in((example.positional, dict(example.keyword))))
    if not tensors:
        raise OpgaugeError("check needs example arguments, with a tensor among them: check(kernel, reference, x)")
    try:
        listed = describe(example, reference)
    except (TypeError, ValueError) as error:
        raise OpgaugeError(f"the example arguments cannot be a case: {error}") from None
    device = "cuda" if any(each.is_cuda for each in tensors) else "cpu"
    defining = reference, example.positional, dict(example.keyword)
    weights = weights_of(reference) if isinstance(reference, torch.nn.Module) else []
    try:
        own, defined = pickled(kernel, {each.tensor.data_ptr(): each.name for each in weights}), pickled(defining)
        return _in_a_worker(_kernel(kernel, own), _cases(reference, defined, listed), device)
    except NotPortable as error:
        log.info("judging in this process, since the kernel or the reference cannot leave it (%s)", error)
    with kept_live(kernel) as own, kept_live(defining) as defined:
        return _in_this_process(_kernel(kernel, own), _cases(reference, defined, listed), device)


def _in_a_worker(kernel: Kernel, cases: list[Case], device: str) -> Submission:
    submission = _judge(device)._submit({case.op: [kernel] for case in cases}, cases, Scope(), fail_fast=False)
    try:
        messages = [each.message for each in submission.results()]
    except OpgaugeError as error:
        if NotPortable.__name__ not in str(error):
            raise
        messages = [str(error)]
    if refusal := next((each for each in messages if NotPortable.__name__ in each), None):
        raise NotPortable(refusal)
    return submission


def _judge(device: str) -> Judge:
    variables = sorted(each for each in os.environ.items() if each[0] != "PYTEST_CURRENT_TEST")
    with _lock:
        if (key := repr((device, variables, sys.path, Path.cwd(), os.getpid()))) not in _warm:
            # An earlier judge closes itself once its submissions are gone.
            _warm.clear()
            _warm[key] = Judge(device=device, workers=WORKERS[device])
        return _warm[key]


def _in_this_process(kernel: Kernel, cases: list[Case], device: str) -> Submission:
    jobs = plan_jobs(cases, {case.op: [kernel] for case in cases}, Scope())
    submission = Submission(None, jobs, fail_fast=False)
    with BackendFlags().applied(), seeds_kept(), torch.inference_mode(False), tempfile.TemporaryDirectory() as scratch:
        runtime = open_runtime(device)
        definitions, environment = Definitions(runtime, Path(scratch)), runtime.environment()
        with closing(InProcessCandidate(kernel, runtime, Path(scratch))) as candidate:
            for job in jobs:
                announced = [job.case.args]
                trial = Trial(job, candidate, runtime, Progress(runtime, announce=announced.append), definitions)
                outcome = trial.judge()
                if trial.was_interrupted:
                    raise KeyboardInterrupt
                submission._add(job, result_of(JobOutcome(job, outcome, announced[-1]), environment))
    submission.results()
    return submission


def _kernel(kernel: object, snapshot: Snapshot) -> Kernel:
    return Kernel(name=_name(kernel, "candidate"), kind=Kind.CALLABLE, snapshot=snapshot, digest=_digest(snapshot))


def _cases(reference: object, snapshot: Snapshot, listed: Listed) -> list[Case]:
    name = definition_name(_name(reference, "reference"))
    return cases_of(
        Definition(name=name, form=Form.CALLABLE, digest=_digest(snapshot), snapshot=snapshot), [listed], ""
    )


def _name(value: object, otherwise: str) -> str:
    name = type(value).__name__ if isinstance(value, torch.nn.Module) else getattr(value, "__name__", "")
    return name if str(name).isidentifier() and name != "apply" else otherwise


def _digest(snapshot: Snapshot) -> str:
    return hashlib.sha256(snapshot.files[0][1]).hexdigest()[:32]
