"""This module holds the named checks, each of which compares what a kernel did with the reference."""

import itertools
import math
from collections.abc import Callable, Iterator
from contextlib import suppress
from decimal import ROUND_CEILING, Context
from functools import cached_property, partial
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from opgauge.judge.accuracy import tf32
from opgauge.judge.accuracy.baseline_tolerance import tolerating_error, tolerating_error_elsewhere
from opgauge.judge.accuracy.builtins import builtin_target
from opgauge.judge.accuracy.compare import Error, Target, all_same_bits, measure_error, same_bits, same_values
from opgauge.judge.accuracy.tiles import tiled_target
from opgauge.judge.checks.chains import DitheredRuns
from opgauge.judge.inputs.guards import are_intact
from opgauge.judge.inputs.inputs import Input
from opgauge.judge.inputs.layout import PLAIN_TYPES, distinct_elements, fits_storage, same_strides, shares_memory
from opgauge.judge.reference.chains import is_roughly_right
from opgauge.judge.reference.reference import Effects, Reference, make_reference
from opgauge.ops.rule import Accuracy, Named, Rule
from opgauge.records.errors import Unjudgeable
from opgauge.records.result import Element

# Finds one tensor among the effects of any party's call.
_Pick = Callable[[Effects], torch.Tensor]


class Wrong(Exception):
    """This is raised when a kernel fails a check. `check` is the name that the result gives."""

    def __init__(self, check: str, message: str, worst: Element | None = None) -> None:
        super().__init__(message)
        self.check = check
        self.worst = worst


class Checker:
    """A checker compares one call's effects with the reference. It raises Wrong at the first failure.

    `tolerance` scales the allowance for floating-point error. A `strict` checker has no baseline-relative tolerance.
    """

    def __init__(self, reference: Reference, *, strict: bool = False, tolerance: float = 1.0) -> None:
        # What is worth saying of a pass, by kind.
        self.warnings: dict[str, str] = {}
        # The errors of the tensors that passed by the baseline-relative tolerance alone, by their labels.
        self.to_probe: dict[str, Error] = {}
        self._strict, self._tolerance = strict, tolerance
        self._reference = reference
        self._baseline = reference.baseline

    def check(self, kernel: Effects, *, earlier: Effects | None = None) -> None:
        self._metadata(kernel)
        if earlier is not None:
            self._fresh_outputs(kernel, earlier)
        is_tidy = self._is_tidy(kernel)
        for position, original in enumerate(self._reference.inputs.originals):
            self._argument(kernel, position, original, is_tidy=is_tidy)
        for position, target in self._reference.outputs.items():
            self._values("values", partial(self._output, position), kernel, target)
        if self._reference.is_random:
            self._possible_draw(kernel)
        self._aliasing(kernel)

    def check_tensor(self, kernel: Effects, label: str) -> None:
        """Checks the values of only the output or the written argument that has this label."""
        self._metadata(kernel)
        for position, target in self._reference.outputs.items():
            if target.label == label:
                self._values("values", partial(self._output, position), kernel, target)
        for position, target in self._reference.written.items():
            if target.label == label:
                self._values("mutation", partial(_argument_tensor, position), kernel, target)

    def accept_under_tolerance(self, label: str, error: Error) -> bool:
        """Says whether the tolerance covers an error that is beyond the usual bound, and warns if it does."""
        if error.factor > max(self._tolerance, 1):
            return False
        self.warnings["tolerance"] = (
            f"{label} passes only under --tolerance {self._tolerance:g}: it needs {_rounded_up(error.factor):g}"
        )
        return True

    def _label(self, position: int) -> str:
        return self._reference.operator.output_label(position, len(self._baseline.outputs))

    def _metadata(self, kernel: Effects) -> None:
        if not 0 <= len(kernel.outputs) - len(self._baseline.outputs) <= self._reference.operator.spare_outputs:
            raise Wrong("outputs", f"{len(kernel.outputs)} outputs, expected {len(self._baseline.outputs)}")
        for position, expected in self._reference.defined_outputs.items():
            actual, label = kernel.outputs[position], self._label(position)
            if actual is None and self._reference.operator.output_names:
                raise Wrong("outputs", f"{label} is missing: the kernel's output has no backward pass that gives it")
            if type(actual) not in PLAIN_TYPES:
                raise Wrong("outputs", f"{label} is a {type(actual).__name__}, expected a plain tensor")
            for name in ("layout", "device", "shape", "dtype"):
                got, wanted = getattr(actual, name), getattr(expected, name)
                if got != wanted and got is not self._reference.other_dtypes.get(position):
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

    def _is_tidy(self, kernel: Effects) -> bool:
        """Whether every guard is intact, and every input that must not change is as it was.

        Each wait for a shared device costs a turn of every worker, so arguments are looked at singly only if not.
        """
        pairs = self._reference.inputs.beside_originals(kernel.call, self._reference.changing)
        return pairs is not None and all_same_bits(pairs) and are_intact(kernel.call.guards)

    def _argument(self, kernel: Effects, position: int, original: Input, *, is_tidy: bool) -> None:
        actual, expected = kernel.call.tensors[position], self._baseline.call.tensors[position]
        storage, label = kernel.call.storages[position], f"argument `{original.label}`"
        if (actual.shape, actual.dtype) != (expected.shape, expected.dtype) or not same_strides(actual, expected):
            found, wanted = (
                f"{each.dtype} {list(each.shape)} with strides {each.stride()}" for each in (actual, expected)
            )
            raise Wrong("mutation", f"{label} is {found} after the call, expected {wanted}")
        if not (fits_storage(storage) and (actual.numel() == 0 or shares_memory(actual, storage))):
            raise Wrong("mutation", f"{label} no longer has the memory that it was given")
        if not is_tidy and kernel.call.guards and not kernel.call.guards[position].is_intact():
            raise Wrong("out_of_bounds", f"memory beside {label} was written")
        target = self._reference.written.get(position)
        if target is not None:
            self._values("mutation", partial(_argument_tensor, position), kernel, target)
        if position in self._reference.changing:
            if len(storage) <= distinct_elements(original.view(storage)):
                return
        elif is_tidy:
            return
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

    def _values(self, check: str, pick: _Pick, kernel: Effects, target: Target) -> None:
        # A larger tolerance is tried last, so that a pass can say whether it was needed.
        actual, target = pick(kernel), target.scaled(min(self._tolerance, 1))
        error = measure_error(actual, target)
        if error.is_within_bound:
            return
        loosest, least = target, error
        if self._reference.operator.chain is not None:
            loosest, least = self._as_a_chain(actual, target, error, pick(self._baseline))
            if least.is_within_bound:
                return
        nearest = builtin_target(actual, target, self._reference.operator, self._baseline.call)
        if nearest is not None and measure_error(actual, nearest).is_within_bound:
            self.warnings["builtins"] = f"{target.label} is only as accurate as WGSL's built-in functions need to be"
            return
        for kind, loosest, warning in self._convolution_targets(actual, target, pick):
            least = measure_error(actual, loosest)
            if least.is_within_bound:
                self.warnings[kind] = f"{target.label} {warning}"
                return
        if self._reference.operator.chain is None and self._is_like_the_baseline(actual, target, error, pick):
            if not same_values(actual, pick(self._baseline)):
                self.to_probe[target.label] = least
        elif not self.accept_under_tolerance(target.label, least):
            advice = self._advice(actual, loosest, least)
            raise Wrong(check, f"{target.label} is wrong: {_describe(least, actual)}{advice}", least.element)

    def _as_a_chain(
        self, actual: torch.Tensor, target: Target, error: Error, eager: torch.Tensor
    ) -> tuple[Target, Error]:
        """Allows for all that rounding can do in a chain of operators, and warns where that is very much."""
        loosest, least = target, Error()
        if not same_values(actual, eager):
            loosest, least = self._dithered.judged(actual, target.label, error, min(self._tolerance, 1))
        if least.is_within_bound and not is_roughly_right(eager, target):
            self.warnings["accuracy"] = f"{target.label} is far from the oracle, but so is the eager reference's"
        return loosest, least

    @cached_property
    def _dithered(self) -> DitheredRuns:
        return DitheredRuns(self._reference)

    def _convolution_targets(
        self, actual: torch.Tensor, target: Target, pick: _Pick
    ) -> Iterator[tuple[str, Target, str]]:
        """Yields ever looser targets for what stock convolutions do too, each with a warning's kind and text."""
        operator, inputs = self._reference.operator, self._reference.inputs
        if not operator.rule.is_convolution:
            return

        def ask_oracle(change: Callable[[torch.Tensor], torch.Tensor]) -> torch.Tensor:
            call = inputs.wide_copy()
            positional, keyword = tree_map_only(torch.Tensor, change, (call.positional, call.keyword))
            return pick(Effects.of(call, operator.oracle(*positional, **keyword)))

        tiled = tiled_target(actual, target, self._baseline.call.tensors, ask_oracle)
        yield "tiles", tiled, "is right only up to what tiled algorithms and padding do to non-finite or large values"
        if tf32.is_float32(target) and actual.device.type in tf32.TF32_DEVICES:
            yield "tf32", tf32.tf32_target(tiled), "has the precision of TF32, PyTorch's default for a convolution"

    def _is_like_the_baseline(self, actual: torch.Tensor, target: Target, error: Error, pick: _Pick) -> bool:
        """Applies the baseline-relative tolerance, and warns if the kernel passes by it."""
        if self._strict:
            return False
        baseline_error = tolerating_error(actual, target, map(pick, self._baseline_runs()))
        if baseline_error is None:
            draws = self._other_draws(target.label, pick)
            baseline_error = tolerating_error_elsewhere(error, pick(self._baseline), target, draws)
        if baseline_error is None or self._is_held_to_float32(target):
            return False
        self.warnings["accuracy"] = (
            f"{target.label} misses the bound, but so does the baseline: the kernel's error is "
            f"{_size(error)}, the baseline's {_size(baseline_error)}"
        )
        return True

    def _is_held_to_float32(self, target: Target) -> bool:
        """The bound covers a float32 matrix product in any order, so a baseline that misses it is not in float32."""
        rule = self._reference.operator.rule
        return rule.accuracy is Accuracy.SUM and not rule.is_convolution and self._multiplies_in_float32(target)

    def _multiplies_in_float32(self, target: Target) -> bool:
        operator, call = self._reference.operator, self._baseline.call
        floats = {each.dtype for each in call.tensors if each.is_floating_point()}
        if not tf32.is_float32(target) or floats != {torch.float32}:
            return False
        return operator.cost(operator.bind(call.positional, call.keyword), self._baseline.outputs).matrix_flops > 0

    def _advice(self, actual: torch.Tensor, target: Target, error: Error) -> str:
        """Says what would let an approximate answer pass. One that is as far off as the values are large gets none."""
        if target.bound is None or not error.factor < target.bound.signal:
            return ""
        advice = f"; this call would pass with --tolerance {_rounded_up(error.factor * target.bound.factor):g}"
        if self._multiplies_in_float32(target) and tf32.has_tf32_size(actual, target, error):
            return f"; the error has the size of TF32, which tl.dot uses unless input_precision='ieee'{advice}"
        return advice

    def _possible_draw(self, kernel: Effects) -> None:
        operator, call = self._reference.operator, self._reference.inputs.copy()
        draw_statistics(operator.rule, operator.bind(call.positional, call.keyword), kernel.outputs)

    def _baseline_runs(self) -> Iterator[Effects]:
        yield self._baseline
        while True:
            call = self._reference.inputs.copy()
            yield Effects.of(call, call.run(self._reference.operator.baseline))

    def _other_draws(self, label: str, pick: _Pick) -> Iterator[tuple[torch.Tensor, Target]]:
        """Yields the baseline's answer and its target, each time for other values."""
        with suppress(Unjudgeable):
            for turn in itertools.count():
                other = make_reference(self._reference.operator, self._reference.inputs.renewed(turn))
                [target] = (each for each in (*other.outputs.values(), *other.written.values()) if each.label == label)
                yield pick(other.baseline), target.scaled(min(self._tolerance, 1))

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


def draw_statistics(rule: Rule, arguments: Named, outputs: list[Any]) -> dict[str, torch.Tensor]:
    """Returns the rule's statistics of a random operator's draw, or raises Wrong for one that is impossible."""
    try:
        return dict(rule.statistics(arguments, outputs))
    except ValueError as error:
        raise Wrong("distribution", f"its draw is impossible: {error}") from None


def _argument_tensor(position: int, effects: Effects) -> torch.Tensor:
    return effects.call.tensors[position]


def _rounded_up(factor: float) -> float:
    return float(Context(prec=2, rounding=ROUND_CEILING).create_decimal(factor))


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
