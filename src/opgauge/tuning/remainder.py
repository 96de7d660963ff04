"""Says where a step's time goes, by PyTorch's profiler, and how far each operator is from its floor."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch._C._autograd import DeviceType
from torch._inductor import config
from torch.profiler import ProfilerActivity, profile

from opgauge.records.argument_text import parse_arguments
from opgauge.records.case import Case
from opgauge.records.result import Result
from opgauge.records.text import ends_of

OPERATORS_SHOWN = 6
# An operator with less of the step than this is not worth a kernel.
LEAST_SHARE = 0.02
# Inductor names a kernel after the operators that it fused.
_FUSED = re.compile(r"triton_[a-z]+_fused_+(.+?)_\d+")
NAME_CHARACTERS = 60

# An operator without its overload, and the shapes of its tensors. That is all that the profiler and a case both have.
_Key = tuple[str, tuple[tuple[int, ...], ...]]


class Share(NamedTuple):
    """One operator's part of a step."""

    op: str
    calls: int
    time_s: float
    floor_s: float | None


class Remainder:
    """The profile of one step. `cases` are the calls that the step is known to make."""

    def __init__(self, step: Callable[[], object], device: str, cases: Sequence[Case]) -> None:
        self._cases = {_key_of(case): case for case in cases}
        self._times: Counter[str] = Counter()
        self._calls: dict[str, Counter[Case | None]] = defaultdict(Counter)
        is_cuda, known = device == "cuda", {name for name, _ in self._cases}
        activities = [ProfilerActivity.CPU, *([ProfilerActivity.CUDA] if is_cuda else [])]
        with _without_cuda_graphs(), profile(activities=activities, record_shapes=True, acc_events=True) as profiler:
            with torch.profiler.record_function("step"):
                step()
            if is_cuda:
                torch.cuda.synchronize()
        events = profiler.events() or []
        on_host = [each for each in events if each.device_type == DeviceType.CPU]
        on_device = [each for each in events if each.device_type != DeviceType.CPU and not each.is_user_annotation]
        self.total_s = sum(each.self_device_time_total for each in on_device) / 1e6
        self.total_s = self.total_s if is_cuda else sum(each.self_cpu_time_total for each in on_host) / 1e6
        for event in on_host:
            if event.name in known and not any(each.name in known for each in _ancestors(event)):
                self._times[event.name] += (event.device_time_total if is_cuda else event.cpu_time_total) / 1e6
                self._calls[event.name][self._case_of(event)] += 1
        for event in on_device:
            if fused := _FUSED.fullmatch(event.name):
                self._times[name := f"compiled {ends_of(fused[1], NAME_CHARACTERS)}"] += event.device_time_total / 1e6
                self._calls[name][None] += 1

    @property
    def largest(self) -> list[str]:
        return [op for op, time_s in self._times.most_common(OPERATORS_SHOWN) if time_s > LEAST_SHARE * self.total_s]

    @property
    def cases(self) -> list[Case]:
        """Those whose floors `shares` needs."""
        return [case for op in self.largest if None not in self._calls[op] for case in self._calls[op] if case]

    def shares(self, results: Iterable[Result]) -> list[Share]:
        floors = {each.case_id: each.timing.floor_s for each in results if each.timing}
        return [
            Share(op.replace("::", "."), self._calls[op].total(), self._times[op], _floor(self._calls[op], floors))
            for op in self.largest
        ]

    def _case_of(self, event: Any) -> Case | None:
        listed = (
            shape
            for each in getattr(event, "structured_input_shapes", None) or event.input_shapes
            for shape in (each if each and isinstance(each[0], list) else [each])
        )
        shapes = tuple(tuple(each) for each in listed if each)
        # Compiled code passes its output too.
        return self._cases.get((event.name, shapes)) or self._cases.get((event.name, shapes[:-1]))


@contextmanager
def _without_cuda_graphs() -> Iterator[None]:
    """A graph's replay calls no operator. Unlike `config.patch`, this reaches the thread of the backward pass."""
    before, config.triton.force_cudagraphs_warmup = config.triton.force_cudagraphs_warmup, True
    try:
        yield
    finally:
        config.triton.force_cudagraphs_warmup = before


def _key_of(case: Case) -> _Key:
    shapes = tuple(each.shape for each in parse_arguments(case.args).tensors() if each.shape)
    return "::".join(case.op.split(".")[:2]), shapes


def _ancestors(event: Any) -> Iterable[Any]:
    while event := event.cpu_parent:
        yield event


def _floor(calls: Mapping[Case | None, int], floors: Mapping[str, float]) -> float | None:
    known = [floors[case.id] * count for case, count in calls.items() if case and case.id in floors]
    return sum(known) if len(known) == len(calls) else None
