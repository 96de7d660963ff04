"""Rules for sums of products, and for functions with a limited domain or a boundary that chance would miss."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from opgauge.ops.domains import Between, Domain, Nonzero, Positive, Signed, Tied
from opgauge.ops.rule import Accuracy, Named, Rule
from opgauge.records.arguments import TensorSpec
from opgauge.records.errors import Unjudgeable

_SUMS = """
    _adaptive_avg_pool2d _adaptive_avg_pool2d_backward addmm addmv avg_pool2d baddbmm bmm col2im
    cumsum dot im2col_backward mean mm mv reflection_pad2d_backward sum unfold_backward
    upsample_nearest2d_backward
"""


def _fixed(**domains: Domain) -> Rule:
    """A rule whose domains are the same for every call."""
    return Rule(values=lambda _: domains)


def _bends_at(
    points: Callable[[Named], tuple[float | None, ...]], accuracy: Accuracy = Accuracy.ROUNDED, takes_nan: bool = True
) -> Rule:
    """A rule for a function that changes its formula at these points.

    The points are planted in the input, and its other values are spread widely enough to pass the furthest finite one.
    """

    def values(a: Named) -> dict[str, Domain]:
        planted = tuple(point for point in points(a) if isinstance(point, int | float))
        reach = max((abs(point) for point in planted if abs(point) < 1000), default=0)
        return dict.fromkeys(
            ["self", "self_or_result"], Signed(max(reach / 2, 1), planted=planted, takes_nan=takes_nan)
        )

    return Rule(accuracy=accuracy, values=values)


def _compared(a: Named) -> dict[str, Domain]:
    if isinstance(a.other, TensorSpec):
        return {"self": Tied(), "other": Tied()}
    return {"self": Signed(planted=(a.other, a.other - 1, a.other + 1))}


def _power(a: Named) -> dict[str, Domain]:
    if not isinstance(a.exponent, TensorSpec):
        return {"self": Positive() if a.exponent % 1 else Nonzero() if a.exponent < 0 else Signed()}
    return {"self": Positive(), "exponent": Signed() if a.exponent.dtype.is_float else Between(0, 3)}


def _require_probabilities(a: Named) -> None:
    """A CPU raises for any other value, but a GPU asserts, which ruins the process."""
    if not all(((each >= 0) & (each <= 1)).all() for each in (a.self, a.target)):
        raise Unjudgeable("an input or a target is not between 0 and 1")


_POLYNOMIALS = [
    *(f"special_{shift}chebyshev_polynomial_{kind}" for shift in ("", "shifted_") for kind in "tuvw"),
    *(f"special_{name}" for name in ("hermite_polynomial_h", "hermite_polynomial_he")),
    *(f"special_{name}" for name in ("laguerre_polynomial_l", "legendre_polynomial_p")),
]
HIGHEST_DEGREE = 256
LONGEST_SERIES = 512


def _has_a_low_degree(a: Named) -> bool:
    """The baseline loops up to the degree for each element, so a huge one would take it hours."""
    return bool((torch.as_tensor(a.n).double().abs() <= HIGHEST_DEGREE).all())


def _series_from(name: str) -> Rule:
    """The baseline adds a term for each whole number from a negative argument up to zero."""
    return Rule(is_searchable=lambda a: not (torch.as_tensor(getattr(a, name)).double() < -LONGEST_SERIES).any())


def _has_a_tolerance_for_each_matrix(a: Named) -> bool:
    """One of the matrix's own shape would broadcast, and ask for a pseudo-inverse for each element."""
    tolerances = (getattr(a, name, None) for name in ("atol", "rtol", "rcond"))
    return all(each.dim() <= a.self.dim() - 2 for each in tolerances if isinstance(each, Tensor))


def _has_one_power(a: Named) -> bool:
    """For an exponent of 0.5, ATen takes a square root, which differs from C's pow on -inf and -0."""
    is_root = isinstance(a.self, Tensor) and not isinstance(a.exponent, Tensor) and abs(a.exponent) == 0.5
    if not (is_root and a.self.is_floating_point()):
        return True
    return not (a.self.isneginf() | (a.self.signbit() & (a.self == 0))).any()


def _below_the_divisor(a: Named, outputs: list[Any]) -> list[Any]:
    """The error bound grows with the dividend, and for a huge one it would let any number pass as a remainder."""
    (remainder,) = outputs
    if remainder.is_floating_point() and bool((remainder.abs() > 2 * abs(a.other)).any()):
        raise ValueError("a remainder is larger than its divisor")
    return outputs


def _has_a_finite_image(a: Named) -> bool:
    """ATen's devices differ on whether a neighbour of weight 0 is read, which turns an infinity into NaN."""
    return bool((a.self if hasattr(a, "self") else a.input).isfinite().all())


def _shift(a: Named) -> dict[str, Domain]:
    return {"other": Between(0, _bits(a) - 1)}


def _bits(a: Named) -> int:
    """The width of the narrower operand of a shift."""
    return 8 * min(int(each.dtype.itemsize) for each in (a.self, a.other) if hasattr(each, "dtype"))


def _shifts_within_width(a: Named) -> bool:
    """ATen defines any other shift, but C, CUDA and Triton do not."""
    distances = torch.as_tensor(a.other)
    return bool(((distances >= 0) & (distances < _bits(a))).all())


_INTERPOLATIONS = ("upsample_linear1d", "upsample_bilinear2d", "upsample_trilinear3d", "upsample_bicubic2d")
SHIFTS = ("bitwise_left_shift", "bitwise_right_shift", "__lshift__", "__rshift__", "__ilshift__", "__irshift__")
_PROBABILITY = Between(0, 1, planted=(0, 1))

RULES = {
    **dict.fromkeys(_SUMS.split(), Rule(accuracy=Accuracy.SUM)),
    "convolution": Rule(
        accuracy=Accuracy.SUM, terms=lambda a: a.weight.numel // max(a.weight.shape[0], 1), is_convolution=True
    ),
    "convolution_backward": Rule(accuracy=Accuracy.SUM, is_convolution=True),
    **dict.fromkeys(["log", "log2", "log10", "log1p", "rsqrt", "sqrt"], _fixed(self=Positive())),
    "reciprocal": _fixed(self=Nonzero()),
    **dict.fromkeys(["div", "floor_divide"], _fixed(other=Nonzero())),
    **dict.fromkeys(["fmod", "remainder"], replace(_fixed(other=Nonzero()), canonical=_below_the_divisor)),
    **dict.fromkeys(_POLYNOMIALS, Rule(is_searchable=_has_a_low_degree)),
    **dict.fromkeys(_INTERPOLATIONS, Rule(is_searchable=_has_a_finite_image)),
    **dict.fromkeys(SHIFTS, Rule(values=_shift, is_searchable=_shifts_within_width)),
    "binary_cross_entropy": replace(
        _fixed(self=_PROBABILITY, target=_PROBABILITY), require_safe=_require_probabilities
    ),
    # At 0 and 1 the gradient is 10^12, which would hide the errors of all other elements.
    "binary_cross_entropy_backward": _fixed(self=Between(2**-6, 1 - 2**-6), target=_PROBABILITY),
    **dict.fromkeys(["polygamma", "special_polygamma"], _series_from("self")),
    "special_zeta": _series_from("other"),
    "linalg_pinv": Rule(is_searchable=_has_a_tolerance_for_each_matrix),
    "pow": Rule(values=_power, is_searchable=_has_one_power),
    **dict.fromkeys(["logsumexp", "_logcumsumexp", "logcumsumexp"], Rule(gives_log_scores=True)),
    **dict.fromkeys(["grid_sampler_2d", "grid_sampler_2d_backward"], _fixed(grid=Between(-1.1, 1.1))),
    **dict.fromkeys(["eq", "ne", "lt", "le", "gt", "ge"], Rule(values=_compared)),
    **dict.fromkeys(["isinf", "isnan"], _fixed(self=Signed(planted=(math.inf, math.nan, -math.inf)))),
    # One true element among many, so that all of them have to be read.
    "any": _fixed(self=Between(0, 0, planted=(1,))),
    "round": _bends_at(lambda _: (0.5, 1.5, -2.5)),
    **dict.fromkeys(["floor", "ceil", "sgn", "sign"], _bends_at(lambda _: (0, -1), Accuracy.EXACT)),
    "leaky_relu_backward": _bends_at(lambda _: (0,)),
    **dict.fromkeys(["hardswish", "hardsigmoid", "hardsigmoid_backward"], _bends_at(lambda _: (-3, 3))),
    "hardtanh": _bends_at(lambda a: (a.min_val, a.max_val), Accuracy.EXACT),
    # On a CPU, ATen's vector loop and the scalar loop after it put a NaN on different sides of the bend.
    "elu_backward": _bends_at(lambda _: (0,), takes_nan=False),
    "hardswish_backward": _bends_at(lambda _: (-3, 3), takes_nan=False),
    "hardtanh_backward": _bends_at(lambda a: (a.min_val, a.max_val), Accuracy.EXACT, takes_nan=False),
    **dict.fromkeys(["threshold", "threshold_backward"], _bends_at(lambda a: (a.threshold,), Accuracy.EXACT)),
    **dict.fromkeys(
        ["clamp", "clamp_min", "clamp_max"],
        _bends_at(lambda a: (getattr(a, "min", None), getattr(a, "max", None)), Accuracy.EXACT),
    ),
}
