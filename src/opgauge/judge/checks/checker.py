"""The named checks. Each compares what a kernel did with the reference."""

import itertools
import math
from collections.abc import Callable, Iterator
from functools import partial

import torch

from opgauge.judge.accuracy.baseline_tolerance import tolerating_error
from opgauge.judge.accuracy.compare import Error, Target, measure_error, same_bits
from opgauge.judge.inputs.inputs import Input
from opgauge.judge.inputs.layout import distinct_elements, fits_storage, same_strides, shares_memory
from opgauge.judge.reference.reference import Effects, Reference, output_label
from opgauge.records.result import Element


class Wrong(Exception):
    """A failed check. `check` is its name in a result."""

    def __init__(self, check: str, message: str, worst: Element | None = None) -> None:
        super().__init__(message)
        self.check = check
        self.worst = worst


class Checker:
    """Compares one call's effects with the reference. It raises Wrong at the first failure, and gathers `warnings`.

    A `strict` one makes no allowance for a baseline that misses the bound.
    """

    def __init__(self, reference: Reference, *, strict: bool = False) -> None:
        self._strict = strict
        self.warnings: dict[str, str] = {}
        self._reference = reference
        self._baseline = reference.baseline

    def check(self, kernel: Effects, *, earlier: Effects | None = None) -> None:
        self._metadata(kernel)
        if earlier is not None:
            self._fresh_outputs(kernel, earlier)
        for position, original in enumerate(self._reference.inputs.originals):
            self._argument(kernel, position, original)
        for position, target in self._reference.outputs.items():
            self._values("values", partial(self._output, position), kernel, target)
        self._aliasing(kernel)

    def _label(self, position: int) -> str:
        return output_label(position, len(self._baseline.outputs))

    def _metadata(self, kernel: Effects) -> None:
        if not 0 <= len(kernel.outputs) - len(self._baseline.outputs) <= self._reference.operator.spare_outputs:
            raise Wrong("outputs", f"{len(kernel.outputs)} outputs, expected {len(self._baseline.outputs)}")
        for position, expected in self._reference.defined_outputs.items():
            actual, label = kernel.outputs[position], self._label(position)
            if type(actual) not in (torch.Tensor, torch.nn.Parameter):
                raise Wrong("outputs", f"{label} is a {type(actual).__name__}, expected a plain tensor")
            for name in ("layout", "device", "shape", "dtype"):
                got, wanted = getattr(actual, name), getattr(expected, name)
                if got != wanted:
                    got, wanted = (list(got), list(wanted)) if name == "shape" else (got, wanted)
                    raise Wrong(name, f"{label} has {name} {got}, expected {wanted}")
            if expected.layout is not torch.strided:
                continue
            if not fits_storage(actual):
                raise Wrong("outputs", f"{label} reaches past the end of its storage")
            if not same_strides(actual, expected):
                message = f"{label} has strides {actual.stride()}, the baseline's has {expected.stride()}"
                if self._reference.operator.rule.names_strides:
                    raise Wrong("strides", message)
                self.warnings["strides"] = message

    def _argument(self, kernel: Effects, position: int, original: Input) -> None:
        actual, expected = kernel.call.tensors[position], self._baseline.call.tensors[position]
        storage, label = kernel.call.storages[position], f"argument `{original.label}`"
        if (actual.shape, actual.dtype) != (expected.shape, expected.dtype) or not same_strides(actual, expected):
            found, wanted = (
                f"{each.dtype} {list(each.shape)} with strides {each.stride()}" for each in (actual, expected)
            )
            raise Wrong("mutation", f"{label} is {found} after the call, expected {wanted}")
        if not (fits_storage(storage) and (actual.numel() == 0 or shares_memory(actual, storage))):
            raise Wrong("mutation", f"{label} no longer has the memory that it was given")
        if kernel.call.guards and not kernel.call.guards[position].is_intact():
            raise Wrong("out_of_bounds", f"memory beside {label} was written")
        target = self._reference.written.get(position)
        if target is not None:
            self._values("mutation", lambda effects: effects.call.tensors[position], kernel, target)
        if same_bits(storage, original.storage):
            return
        if position not in self._reference.changing:
            error = measure_error(actual, Target(label, original.view(original.storage), None))
            if error.element is not None:
                raise Wrong("mutation", f"{label} must not change: {_describe(error, actual)}", error.element)
        if len(storage) > distinct_elements(original.view(storage)):
            inside = torch.zeros_like(storage, dtype=torch.bool)
            original.view(inside).fill_(True)
            if not same_bits(storage[~inside], original.storage[~inside]):
                raise Wrong("out_of_bounds", f"memory between the elements of {label} was written")

    def _values(self, check: str, pick: Callable[[Effects], torch.Tensor], kernel: Effects, target: Target) -> None:
        actual = pick(kernel)
        error = measure_error(actual, target)
        if error.is_within_bound:
            return
        baseline_error = None if self._strict else tolerating_error(actual, target, map(pick, self._baseline_runs()))
        if baseline_error is None:
            raise Wrong(check, f"{target.label} is wrong: {_describe(error, actual)}", error.element)
        self.warnings["accuracy"] = (
            f"{target.label} misses the bound, but so does the baseline: the kernel's error is "
            f"{_size(error)}, the baseline's {_size(baseline_error)}"
        )

    def _baseline_runs(self) -> Iterator[Effects]:
        yield self._baseline
        while True:
            call = self._reference.inputs.copy()
            yield Effects.of(call, call.run(self._reference.operator.baseline))

    def _output(self, position: int, effects: Effects) -> torch.Tensor:
        try:
            output: torch.Tensor = effects.comparable(self._reference.operator)[position]
        except ValueError as error:
            raise Wrong("values", f"its answer is not a valid one: {error}") from None
        return output

    def _aliasing(self, kernel: Effects) -> None:
        outputs = {i: each for i, each in self._reference.defined_outputs.items() if each.layout is torch.strided}
        for position, expected in outputs.items():
            if distinct_elements(kernel.outputs[position]) < distinct_elements(expected):
                raise Wrong("aliasing", f"elements of {self._label(position)} share memory with each other")
        if not self._reference.operator.defines_aliasing:
            return
        for position, expected in outputs.items():
            actual, label = kernel.outputs[position], self._label(position)
            for index, original in enumerate(self._reference.inputs.originals):
                is_view = shares_memory(expected, self._baseline.call.storages[index])
                if shares_memory(actual, kernel.call.storages[index]) != is_view:
                    raise Wrong("aliasing", f"{label} {_must(is_view)} memory with argument `{original.label}`")
                if is_view and not (
                    same_strides(actual, expected) and actual.storage_offset() == expected.storage_offset()
                ):
                    raise Wrong("aliasing", f"{label} views other elements of `{original.label}` than it should")
        for first, second in itertools.combinations(outputs, 2):
            shared = shares_memory(outputs[first], outputs[second])
            if not shared and shares_memory(kernel.outputs[first], kernel.outputs[second]):
                raise Wrong("aliasing", f"{self._label(first)} must not share memory with {self._label(second)}")

    def _fresh_outputs(self, kernel: Effects, earlier: Effects) -> None:
        for position, before in itertools.product(self._reference.defined_outputs, repeat=2):
            now, then = kernel.outputs[position], earlier.outputs[before]
            if shares_memory(now, then) and not any(shares_memory(now, each) for each in kernel.call.storages):
                raise Wrong("aliasing", f"{self._label(position)} shares memory with an earlier call's output")


def _must(share: bool) -> str:
    return "must share" if share else "must not share"


def _size(error: Error) -> str:
    return f"{error.worst:.3g} times the allowance at worst and {error.rms:.3g} RMS"


def _describe(error: Error, actual: torch.Tensor) -> str:
    element = error.element
    assert element is not None
    if error.beyond:
        extent = f"{error.beyond:,} of {actual.numel():,} elements are beyond their allowance"
    else:
        extent = f"the RMS error is {error.rms:.3g} of the allowance, and the limit is {error.rms_limit:.3g}"
    got, wanted = (
        f"{value:.9g}" if isinstance(value, float) else value for value in (element.actual, element.expected)
    )
    times = f" (off by {error.worst:.3g} times that)" if math.isfinite(error.worst) else ""
    return (
        f"{extent}; the worst element is at index {list(element.index)}: {got}, expected {wanted}, "
        f"allowance {element.allowance:.3g}{times}"
    )
