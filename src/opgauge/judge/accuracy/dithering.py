"""Finds how far rounding can move the answer of a chain of operators, by running it with exaggerated rounding errors.

No formula bounds the error of an arbitrary chain, and one tiny error may flip a discrete choice, such as which expert a
token goes to. So the eager reference is run again with noise added to the result of each inexact operator, of about
seven times its usual rounding error. An element may be as far from the oracle as those runs show that it can move.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from opgauge.judge.accuracy.bound import TF32_EPS
from opgauge.judge.accuracy.compare import Error, Target, measure_error
from opgauge.judge.accuracy.tf32 import TF32_DEVICES
from opgauge.ops.dispatch import StockMode, described, family_of, tensors_in
from opgauge.ops.rule import Accuracy

# The noise, in steps of the result's dtype. Rounding itself is off by about a fifth of a step, in RMS.
STEPS = 1.5
# No kernel adds more terms than this one after another in float32.
LONGEST_SUM = 2**16
# An element may be off by this many times its own largest move, or its row's largest RMS move.
ELEMENT_FACTOR = 2
ROW_FACTOR = 4
# This share of the elements may miss the usual bound even if no run's do.
RARE_SHARE = 1e-3
# An answer counts as zero if it is below this share of how far rounding moves it.
NEGLIGIBLE = 0.01
# Exact, though no rule says so.
_EXACT = ("round", "trunc", "index_put", "scatter", "masked_scatter", "repeat_interleave", "_local_scalar_dense")
_CASTS = ("_to_copy", "copy")
_PRODUCTS = ("mm", "bmm", "baddbmm")
_SOFTMAXES = ("_softmax", "_safe_softmax", "_log_softmax")
# Continuous in their floats. Any other operator may be a choice that rounding can flip.
_CONTINUOUS_NAMES = """
    _log_softmax _log_softmax_backward_data _safe_softmax _softmax _softmax_backward_data _unsafe_view add addcdiv
    addcmul addmm amax baddbmm bmm cat clone constant_pad_nd convolution cos cumsum exp gather gelu gelu_backward index
    lerp log log1p logsumexp masked_fill mean mm mul native_layer_norm native_layer_norm_backward neg
    nll_loss_backward nll_loss_forward pow reciprocal rsqrt rsub select_backward sigmoid sigmoid_backward silu
    silu_backward sin slice_backward softplus sqrt stack sub sum tanh tanh_backward where zeros_like
"""
_CONTINUOUS = frozenset(_CONTINUOUS_NAMES.split())
_IN_TF32 = ("convolution", "convolution_backward", "_cudnn_rnn", "_cudnn_rnn_backward")


class Dithering(StockMode):
    """A dispatch mode that adds the noise. With the other `sign`, the same seed moves every value the other way."""

    def __init__(self, seed: int, sign: int) -> None:
        super().__init__()
        self._seed, self._sign = seed, sign
        self._generators: dict[torch.device, torch.Generator] = {}
        # The largest step of any matrix product's result so far.
        self._product_eps = 0.0
        self.has_seen_a_choice = False

    def handle(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        described(func).require_safe(args, kwargs)
        family = family_of(func)
        self.has_seen_a_choice = self.has_seen_a_choice or _may_choose(func, args, kwargs)
        if family in ("topk", "sort") and not kwargs.get("stable") and args[0].dim() and not func._schema.is_mutable:
            return self._with_other_ties(func, args, kwargs)
        if _is_exact(func, args, kwargs):
            return func(*args, **kwargs)
        before = args[0].clone() if func._schema.name.endswith("_") and isinstance(args[0], Tensor) else None
        result = func(*args, **kwargs)
        if family in _SOFTMAXES and args[0].numel():
            self._shift_rows(result, args[0].amax(args[1], keepdim=True), is_log=family == "_log_softmax")
        elif family == "_softmax_backward_data" and self._product_eps:
            self._shift_row_sums(result, *args[:3])
        elif family in _PRODUCTS and result.is_floating_point():
            self._product_eps = max(self._product_eps, torch.finfo(result.dtype).eps)
        inputs = list(tensors_in((args, kwargs)))
        # cuDNN's RNN returns its own weights among its outputs.
        given = {each.untyped_storage().data_ptr() for each in inputs} if before is None else set()
        for output in (each for each in tensors_in(result) if each.untyped_storage().data_ptr() not in given):
            if output.dtype.is_floating_point and output.element_size() > 1 and not _holds_integers(output):
                moved = self.nudged(output, *_noise_sizes(func, inputs, output))
                output.copy_(moved if before is None else moved.where(output != before, output))
        return result

    def nudged(self, tensor: Tensor, relative: float, absolute: float = 0.0) -> Tensor:
        """Zeros and infinities stay as they are, since masks make them."""
        wide = tensor.to(torch.promote_types(tensor.dtype, torch.float32))
        noise = torch.empty_like(wide).bernoulli_(0.5, generator=self._generator(tensor.device))
        noise.mul_(2 * self._sign).sub_(self._sign).mul_(wide.abs().nan_to_num_(0, 0).mul_(relative).add_(absolute))
        return noise.masked_fill_(wide == 0, 0).add_(wide).to(tensor.dtype)

    def _error_of(self, values: Tensor, eps: float) -> Tensor:
        """The noise alone, for values that a kernel rounds to a dtype with this step."""
        wide = values.double()
        return (self.nudged(wide, STEPS * eps) - wide).nan_to_num_(0, 0, 0)

    def _shift_rows(self, result: Tensor, largest: Tensor, *, is_log: bool) -> None:
        """A kernel may subtract a row's logsumexp in one step, and so round that to float32. Eager never does."""
        shift = self._error_of(largest, torch.finfo(torch.float32).eps)
        # That rounding can lose no more than the logarithm of the row's length.
        limit = math.log(result.numel() // largest.numel())
        shift.clamp_(-limit, limit)
        result.copy_(result + shift if is_log else result * shift.exp())

    def _shift_row_sums(self, result: Tensor, gradient: Tensor, weights: Tensor, dim: int) -> None:
        """Flash attention takes each row's weighted gradient from its rounded output, so that does not cancel."""
        squares = (gradient.double().square() * weights).sum(dim, keepdim=True)
        # A row's own may be small only because its terms have cancelled.
        size = squares.maximum(squares.nanmean()).sqrt()
        result.add_(weights * self._error_of(size, self._product_eps))

    def _with_other_ties(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """These may break a tie either way, so they get their input in another order."""
        source, operator = args[0], described(func)
        dim, device = operator.bind(args, kwargs).dim, source.device
        order = torch.arange(source.shape[dim], device=device)
        if self._seed:
            order = torch.randperm(len(order), generator=self._generator(device), device=device)
        order = order if self._sign > 0 else order.flip(0)
        values, indices = func(source.index_select(dim, order), *args[1:], **kwargs)
        return values, order[indices]

    def _generator(self, device: torch.device) -> torch.Generator:
        if device not in self._generators:
            self._generators[device] = torch.Generator(device).manual_seed(self._seed)
        return self._generators[device]


@contextmanager
def attention_in_steps() -> Iterator[None]:
    """Runs `scaled_dot_product_attention` as two products and a softmax in the inputs' dtype, to dither each."""
    backend = torch.backends.cuda
    before = backend.fp16_bf16_reduction_math_sdp_allowed()
    backend.allow_fp16_bf16_reduction_math_sdp(True)
    try:
        with sdpa_kernel(SDPBackend.MATH):
            yield
    finally:
        backend.allow_fp16_bf16_reduction_math_sdp(before)


@dataclass
class Spread:
    """How far the runs so far have moved one tensor from the oracle."""

    target: Target
    allowance: Tensor | None = None
    # The largest move of any element in each row.
    row_moves: Tensor | None = None
    # The most elements that any one run put beyond the usual bound.
    most_beyond: int = 0

    def add(self, answer: Tensor) -> None:
        oracle = self.target.oracle
        if answer.shape != oracle.shape or not answer.numel():
            return
        self.most_beyond = max(self.most_beyond, measure_error(answer, self.target).beyond)
        moves = (answer.to(oracle.dtype if self.target.bound else torch.float64) - oracle.to(_signed(oracle))).abs()
        moves = moves.nan_to_num_(0, 0).to(torch.float64 if answer.element_size() > 4 else torch.float32)
        if self.target.bound is not None:
            largest = moves.amax(-1, keepdim=True)
            self.row_moves = largest if self.row_moves is None else self.row_moves.maximum(largest)
            rows = torch.linalg.vector_norm(moves, dim=-1, keepdim=moves.dim() > 0).nan_to_num_(0, 0)
            moves = moves.mul_(ELEMENT_FACTOR).maximum(rows * (ROW_FACTOR / math.sqrt(_row_length(moves))))
        elif answer.element_size() > 1:
            # An index that can change at all can become any other.
            moves = moves.masked_fill_(moves > 0, math.inf)
        else:
            moves = moves.mul_(ELEMENT_FACTOR)
        self.allowance = moves if self.allowance is None else self.allowance.maximum(moves)

    def judged(self, actual: Tensor, usual: Error, factor: float) -> tuple[Target, Error]:
        """The target that these runs give, and the error against it. `usual` is the error against the usual bound.

        Each element of a wrong answer might be one that some run had moved, so it may not have more of them than a run.
        """
        target = self.target.scaled(factor)
        # The runs break ties at random, and so half as the oracle does. A kernel may break them all the other way.
        is_index = target.bound is None and actual.element_size() > 1
        if (
            usual.beyond
            > self.most_beyond * (2 if is_index else 1) + 2 * _row_length(actual) + RARE_SHARE * actual.numel()
        ):
            return target, usual
        target = replace(target, spread=self.allowance)
        if self.allowance is not None and self.row_moves is not None and actual.element_size() > 1:
            largest, furthest = float(target.oracle.abs().nan_to_num_(0, 0).max()), float(self.row_moves.max())
            if largest < furthest * NEGLIGIBLE:
                # All the terms cancel, so the answer is noise, and a row that had none in these runs was lucky.
                target = replace(target, spread=self.allowance.clamp_min(ROW_FACTOR * furthest))
            # Where terms cancel, a kernel may have rounded them to the output's dtype although eager does not. And a
            # tie may fall on an element of the row that no run has chosen.
            rare = (ELEMENT_FACTOR * self.row_moves).clamp_min_(largest * torch.finfo(actual.dtype).eps)
            target = replace(target, rare_error=rare.expand(actual.shape))
        return target, measure_error(actual, target)


def _signed(oracle: Tensor) -> torch.dtype:
    return oracle.dtype if oracle.is_floating_point() or oracle.is_complex() else torch.float64


def _row_length(tensor: Tensor) -> int:
    return tensor.shape[-1] if tensor.dim() else 1


def _may_choose(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    if func.is_view or (family := family_of(func)) in _CONTINUOUS:
        return False
    if family in _CASTS:
        made = args[0].dtype if family == "copy" else kwargs.get("dtype")
        return made is not None and not (made.is_floating_point and made.itemsize > 1)
    is_division = func._overloadname in ("Tensor", "Scalar") and family == "div"
    return not is_division and any(each.is_floating_point() for each in tensors_in(args))


def _holds_integers(tensor: Tensor) -> bool:
    """Positions and quantised values are exact however they were computed. Past 2 / eps, every float is whole."""
    if not torch.equal(tensor, tensor.round()):
        return False
    limits, sizes = torch.finfo(tensor.dtype), tensor.abs()
    # A mask's lowest value is exact too.
    return not ((sizes > 2 / limits.eps) & (sizes < limits.max / 2)).any()


def _is_exact(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    family = family_of(func)
    if family in _CASTS:
        source, made = (args[1], args[0].dtype) if family == "copy" else (args[0], kwargs.get("dtype"))
        return made is None or not isinstance(source, Tensor) or made.itemsize >= source.element_size()
    if (
        func.is_view
        or family in _EXACT
        or torch.Tag.inplace_view in func.tags
        or not any(True for _ in tensors_in(args))
    ):
        return True
    accuracy = described(func).rule.accuracy
    return accuracy in (Accuracy.EXACT, Accuracy.METADATA) or family.startswith("new_") or family.endswith("_like")


def _noise_sizes(func: Any, inputs: list[Tensor], output: Tensor) -> tuple[float, float]:
    """The noise for one result, as a share of each element and as a size. A sum's grows with the root of its length."""
    family, rounding = family_of(func), STEPS * torch.finfo(output.dtype).eps
    if described(func).is_pointwise or family in _CASTS:
        return rounding, 0.0
    longest = max(size for each in inputs for size in (1, *each.shape))
    terms = max(each.numel() for each in inputs) // output.numel()
    if family.startswith("convolution"):
        longest = inputs[1][0].numel() if family == "convolution" else inputs[0].numel() // inputs[0].shape[1]
    summing = math.sqrt(min(max(terms, longest), LONGEST_SUM)) * min(torch.finfo(output.dtype).eps, 2**-23)
    if family in _IN_TF32 and output.dtype is torch.float32 and output.device.type in TF32_DEVICES:
        summing += STEPS * TF32_EPS
    finite = output.nan_to_num(0, 0, 0)
    # Where terms of both signs cancel, a small element has the errors of a typical one.
    has_cancelled = finite.min() < 0 < finite.max()
    typical = float(torch.linalg.vector_norm(finite.float())) / math.sqrt(output.numel()) if has_cancelled else 0.0
    return rounding + summing, summing * typical
