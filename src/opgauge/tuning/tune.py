"""Tunes one step: records it, judges kernels on its calls, and keeps those that make it quicker."""

import hashlib
import inspect
import os
import sys
import warnings
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import torch
from msgspec import structs

from opgauge.definitions.sources import read_sources
from opgauge.deploy.dispatcher import loses_its_gradient
from opgauge.deploy.hosts import LIMITS
from opgauge.deploy.inductor import forget_compiled_code
from opgauge.deploy.loading import Loader
from opgauge.deploy.patterns.reference import Reference
from opgauge.deploy.session import require_disabled
from opgauge.kernels.peers import find_peer
from opgauge.kernels.selection import KernelSet
from opgauge.records.argument_text import parse_arguments
from opgauge.records.case import Case
from opgauge.records.definition import BACKWARD
from opgauge.records.errors import OpgaugeError
from opgauge.records.result import Result, raise_if_broken
from opgauge.report.progress import progress_bar
from opgauge.report.text import counted, escape_controls
from opgauge.runs.execute import Options, execute
from opgauge.runs.jobs import Scope
from opgauge.runtimes import hardware_name
from opgauge.store.tuning import Host, Tuning, read_tuning, write_tuning
from opgauge.tracing.eager import running_eagerly
from opgauge.tracing.recording import Recording
from opgauge.tuning.agreement import Agreement
from opgauge.tuning.candidates import Candidate, Entrant, find_candidates, is_fused_by_inductor
from opgauge.tuning.definitions import definitions_for, write_calls
from opgauge.tuning.overlaps import Overlaps
from opgauge.tuning.remainder import Remainder
from opgauge.tuning.state import State
from opgauge.tuning.summary import summary_text
from opgauge.tuning.survey import CompiledCalls, Found, ModuleCalls, find_patterns
from opgauge.tuning.timing import LEAST_SPEEDUP, StepTimer
from opgauge.tuning.trials import Trials
from opgauge.workers.options import DEFAULT_TIMEOUT_S, WorkerOptions

Location = str | os.PathLike[str]
# The name that the step's cases give as their model's.
MODEL = "step"


@dataclass(frozen=True, kw_only=True)
class Request:
    """What `tune` was asked for, besides the step."""

    out: Path
    kernels: Sequence[Location]
    definitions: Sequence[Location]
    device: str | None
    search: int | None
    rerun: bool


def tune(step: Callable[[], object], request: Request) -> tuple[Tuning, str]:
    """Gives what the run folder now holds, and its summary."""
    try:
        inspect.signature(getattr(step, "forward", step)).bind()
    except TypeError:
        raise OpgaugeError("the step must be a function of no arguments, such as `lambda: model(batch)`") from None
    require_disabled()
    with ExitStack() as stack:
        return _Tuner(step, request, stack).run()


class _Tuner:
    """The phases of one tuning. Whatever ends it, `stack` leaves the model and PyTorch as they were."""

    def __init__(self, step: Callable[[], object], request: Request, stack: ExitStack) -> None:
        self._step, self._request, self._stack = step, request, stack
        if peer := next(filter(find_peer, request.kernels), None):
            raise OpgaugeError(f"{peer} is a peer to compare with, and cannot be enabled")
        if request.device not in (None, "cpu", "cuda"):
            raise OpgaugeError(f"a step can be tuned on cpu or on cuda, not on {request.device}")
        # Bad input is refused before the step runs.
        self._scope, self._earlier = Scope(search=request.search), read_tuning(request.out)
        self._definitions = definitions_for(request.definitions)
        own = (os.path.abspath(each) for each in request.kernels if each != "library")  # noqa: PTH100
        self._sources = ["library", *dict.fromkeys(own)]
        KernelSet(*self._sources)
        self._modules, self._overlaps = ModuleCalls(), Overlaps()
        self._hosts: dict[tuple[str, str], list[Host]] = {}

    def run(self) -> tuple[Tuning, str]:
        _tell("recording the step")
        state, eager_cases = self._record()
        loader = self._stack.enter_context(closing(Loader(self._device)))
        patterns = self._find_patterns(loader)
        _tell("warming the step up")
        timer, compiled = StepTimer(self._step, self._device), CompiledCalls(self._device, list(patterns))
        with compiled.installed():
            step_s = timer.warmed_up()
        fused_cases = self._cases_of(patterns, compiled)
        aten_cases = compiled.cases(MODEL) if compiled.graphs else eager_cases
        candidates, refused = self._candidates([*aten_cases, *fused_cases], step_s, is_compiled=bool(compiled.graphs))

        @cache
        def agreement() -> Agreement:
            with compiled.installed():
                also_eagerly = bool(compiled.graphs) and not state.is_random
                uses_tf32 = _uses_tf32(self._device, eager_cases)
                return Agreement(self._step, state, uses_tf32=uses_tf32, also_eagerly=also_eagerly)

        trials = Trials(timer, agreement, loader, compiled.installed, self._overlaps)
        tuning = self._try(trials, candidates, _fingerprint(eager_cases, compiled.graphs), step_s)
        _tell("profiling the step")
        with (trials.best if tuning.choices else compiled.installed)():
            remainder = Remainder(self._step, self._device, [*eager_cases, *aten_cases])
        shares = remainder.shares(self._judge(remainder.cases, ["aten"], Scope(edge=False)))
        return tuning, summary_text(tuning, self._overlaps, refused, shares, remainder.total_s, self._request.out)

    def _record(self) -> tuple[State, list[Case]]:
        """Runs the step twice, since the first run makes an optimiser's state. Checks start from after that."""
        original = State()
        self._stack.callback(forget_compiled_code)
        self._stack.callback(original.forget_optimisers)
        self._stack.callback(original.restore)
        self._stack.enter_context(warnings.catch_warnings())
        # Those hooks are ours, so the user can do nothing about the warning.
        warnings.filterwarnings("ignore", ".*when there are global hooks on modules")
        with running_eagerly(), original.noting():
            self._step()
        state = State()
        with Recording(MODEL) as recording, state.noting(), self._modules.noting():
            self._step()
        if not (cases := recording.cases):
            raise OpgaugeError("the step calls no PyTorch operator in this thread, so there is nothing to tune")
        self._device = self._request.device or ("cuda" if "cuda" in state.devices else "cpu")
        # Each trial of a compiled step compiles it once more.
        self._stack.enter_context(torch._dynamo.config.patch(LIMITS))
        return state, cases

    def _find_patterns(self, loader: Loader) -> dict[Reference, Found]:
        """Gives the step's calls of each definition that has a kernel."""
        own = [Case(id="", op=each.name, args="", count=0, nbytes=0, definition=each) for each in self._definitions]
        served = {each.op for each in self._entrants(own)}
        if not (references := [loader.reference(each) for each in self._definitions if each.name in served]):
            return {}
        _tell(f"looking for {counted(len(references), 'definition')} in the step")
        return find_patterns(self._step, references, self._modules, self._overlaps)

    def _cases_of(self, patterns: Mapping[Reference, Found], compiled: CompiledCalls) -> list[Case]:
        files = []
        for reference, found in patterns.items():
            calls = {(own := compiled.as_compiled(reference, each)).args: own for each in found.calls.values()}
            files.append(write_calls(self._request.out, reference, list(calls.values()), MODEL))
            for args, kinds in found.hosts.items():
                self._hosts[reference.name, args] = sorted(map(self._modules.host, kinds), key=lambda each: each.name)
        return read_sources(files) if files else []

    def _entrants(self, cases: Sequence[Case]) -> list[Entrant]:
        """Each kernel has the name that a run of all the sources gives it."""
        ops = {each.op for each in cases if each.definition or each.op.startswith("aten.")}
        ops = {
            op
            for op in ops
            if not op.endswith(BACKWARD) and not (op.startswith("aten.") and loses_its_gradient(op, self._device))
        }
        sources = {
            kernel.path: source
            for source in self._sources
            for kernels in KernelSet(source, cases=cases).assign(ops).values()
            for kernel in kernels
        }
        assigned = KernelSet(*self._sources, cases=cases).assign(sorted(ops), self._device)
        return [
            Entrant(op, kernel, sources[kernel.path])
            for op, kernels in assigned.items()
            for kernel in kernels
            # On a CPU, the library has only references that are written to be read.
            if self._device != "cpu" or sources[kernel.path] != "library"
        ]

    def _candidates(
        self, cases: Sequence[Case], step_s: float, *, is_compiled: bool
    ) -> tuple[list[Candidate], list[tuple[Entrant, str]]]:
        entrants = self._entrants(cases)
        fused = [each for each in entrants if is_compiled and is_fused_by_inductor(each)]
        entrants = [each for each in entrants if each not in fused]
        ops = {op for each in entrants for op in (each.op, each.op + BACKWARD)}
        cases = [each for each in cases if each.op in ops]
        _tell(f"judging {counted(len(entrants), 'kernel')} on {counted(len(cases), 'case')}")
        results = self._judge(cases, list(dict.fromkeys(each.source for each in entrants)), self._scope)
        candidates, refused = find_candidates(entrants, cases, results, self._hosts, counts_host=not is_compiled)
        large = [each for each in candidates if each.saving_s >= (LEAST_SPEEDUP - 1) * step_s]
        tried = {(each.choice.op, each.choice.kernel) for each in large} | {(e.op, e.kernel.name) for e, _ in refused}
        small = [each for each in entrants if (each.op, each.kernel.name) not in tried]
        refused += [(each, "it would save too little to measure") for each in small]
        return large, [*refused, *((each, "torch.compile fuses this operator with its neighbours") for each in fused)]

    def _judge(self, cases: Sequence[Case], kernels: Sequence[str], scope: Scope) -> list[Result]:
        if not cases:
            return []
        if self._device == "cuda":
            # The workers need the memory that the step is not using now.
            torch.cuda.empty_cache()
        workers = WorkerOptions(device=self._device, workers=None, timeout=DEFAULT_TIMEOUT_S, warm_cache=False)
        options = Options(
            kernels=kernels, out=self._request.out, scope=scope, worker_options=workers, rerun=self._request.rerun
        )
        with progress_bar() as progress:
            results = execute(cases, options, progress).results
        raise_if_broken(results)
        return results

    def _try(self, trials: Trials, candidates: Sequence[Candidate], step: str, step_s: float) -> Tuning:
        """The file is written after each trial, so that another call can resume."""
        hardware, folder = hardware_name(self._device), self._request.out
        tuning = Tuning(device=self._device, hardware=hardware, torch=str(torch.__version__), step=step)
        earlier = self._earlier if self._earlier and not self._request.rerun else tuning
        is_same = structs.replace(earlier, trials=(), stock_s=None, tuned_s=None, choices=()) == tuning
        for trial in trials.run(candidates, earlier.trials if is_same else (), _announce):
            tuning = structs.replace(tuning, trials=(*tuning.trials, trial))
            if not (is_same and earlier.trials[: len(tuning.trials)] == tuning.trials):
                write_tuning(folder, tuning)
        tuning = structs.replace(tuning, stock_s=step_s)
        if trials.kept:
            _tell("timing all that was kept beside stock PyTorch")
            stock_s, tuned_s, is_quicker = trials.confirm()
            choices = tuple(each.choice for each in trials.kept) if is_quicker else ()
            tuning = structs.replace(tuning, stock_s=stock_s, tuned_s=tuned_s if choices else None, choices=choices)
        write_tuning(folder, tuning)
        return tuning


def _fingerprint(cases: Sequence[Case], graphs: int) -> str:
    """Tells this step from another. It leaves out the calls' numbers, since an optimiser's change with each step."""
    calls: Counter[str] = Counter()
    for case in cases:
        calls[f"{case.op} {list(parse_arguments(case.args).tensors())}"] += case.count
    return hashlib.sha256(repr((graphs, sorted(calls.items()))).encode()).hexdigest()[:16]


def _uses_tf32(device: str, cases: Sequence[Case]) -> bool:
    def has(*words: str) -> bool:
        return any(word in case.op for case in cases for word in words)

    backends = torch.backends
    in_products = backends.cuda.matmul.fp32_precision == "tf32" and has("mm")
    return device == "cuda" and (in_products or (backends.cudnn.conv.fp32_precision == "tf32" and has("convolution")))  # type: ignore[attr-defined]


def _announce(candidate: Candidate, number: int, total: int) -> None:
    _tell(f"trying {candidate.choice.kernel} on {counted(candidate.choice.calls, 'call')} ({number} of {total})")


def _tell(phase: str) -> None:
    print(escape_controls(f"opgauge: {phase}"), file=sys.stderr, flush=True)
