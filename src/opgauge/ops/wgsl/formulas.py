"""Each operator's textbook formula in WGSL's built-in functions, which gives the error that a shader may have."""

import math
from collections.abc import Callable
from dataclasses import replace

import torch

from opgauge.ops.operator import Operator
from opgauge.ops.rule import Named
from opgauge.ops.wgsl import builtins as wgsl
from opgauge.ops.wgsl.builtins import Inexact, exp, log, select, sqrt, tanh

# It gets the operator's first input, and all its arguments by name.
Formula = Callable[[Inexact, Named], Inexact]

# Formula 7.1.26 of Abramowitz and Stegun's handbook, and the error that they state for it.
_ERF_STEP, _ERF_ERROR = 0.3275911, 1.5e-7
_ERF_COEFFICIENTS = (1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592)


def with_builtin_error(operator: Operator) -> Operator:
    """Returns the operator as a WGSL kernel may compute it."""
    parts = operator.name.split(".")
    formula = _FORMULAS.get((parts[1] if parts[0] == "aten" else parts[-1]).replace("_", "").lower())
    if formula is None:
        return operator

    def builtin_error(a: Named, dtype: torch.dtype) -> tuple[torch.Tensor, torch.Tensor]:
        result = formula(wgsl.exact(torch.as_tensor(getattr(a, operator.parameters[0])), dtype), a)
        return result.value, result.error

    return replace(
        operator, builtin_error=builtin_error, fallback=operator.fallback and with_builtin_error(operator.fallback)
    )


def _erf(x: Inexact) -> Inexact:
    """WGSL has no erf, so shaders use this polynomial. Its terms cancel, so even a float16 kernel needs float32."""
    size = wgsl.exact(x.value.abs(), torch.float32)
    t, total = size.like(1) / (size * _ERF_STEP + 1), size.like(0)
    for coefficient in _ERF_COEFFICIENTS:
        total = (total + coefficient) * t
    return x.through(torch.erf).within(absolute=(-total * exp(-size * size) + 1).error + _ERF_ERROR)


def _gelu(x: Inexact, *, by_tanh: bool) -> Inexact:
    bell = tanh((x + x * x * x * 0.044715) * math.sqrt(2 / math.pi)) if by_tanh else _erf(x * math.sqrt(0.5))
    return x * (bell + 1) * 0.5


def _sigmoid(x: Inexact) -> Inexact:
    return x.like(1) / (exp(-x) + 1)


def _softplus(x: Inexact) -> Inexact:
    return log(exp(-abs(x)) + 1) + x.like(x.value.clamp_min(0))


def _elu(x: Inexact, alpha: float, exponent: Inexact) -> Inexact:
    return select(x.value > 0, x, (exp(exponent) - 1) * alpha)


def _softmax(x: Inexact, a: Named, *, is_log: bool) -> Inexact:
    """The sum's own rounding is left to the usual bound."""
    axis = a.axis if hasattr(a, "axis") else a.dim
    shifted = x - x.like(x.value.amax(axis, keepdim=True))
    terms = exp(shifted)
    total = Inexact(terms.value.sum(axis, keepdim=True), terms.error.nan_to_num(0, 0).sum(axis, keepdim=True), x.dtype)
    return shifted - log(total) if is_log else terms / total


def _biased(x: Inexact, bias: torch.Tensor | None) -> Inexact:
    return x if bias is None else x + x.like(bias)


def _of_input(function: Callable[[Inexact], Inexact]) -> Formula:
    return lambda x, _: function(x)


_BUILT_IN = "acos asin atan cos cosh exp log sin sinh sqrt tanh"
# ONNX's and ATen's names are the same here, in lower case and without underscores.
_FORMULAS: dict[str, Formula] = {
    **{name: _of_input(getattr(wgsl, name)) for name in _BUILT_IN.split()},
    "acosh": lambda x, _: log(x + sqrt(x * x - 1)),
    "asinh": lambda x, _: log(x + sqrt(x * x + 1)),
    "atanh": lambda x, _: log((x + 1) / (-x + 1)) * 0.5,
    "tan": lambda x, _: wgsl.sin(x) / wgsl.cos(x),
    "pow": lambda x, a: wgsl.power(x, x.like(a.Y if hasattr(a, "Y") else a.exponent)),
    "reciprocal": lambda x, _: x.like(1) / x,
    "div": lambda x, a: x / x.like(a.B if hasattr(a, "B") else a.other),
    "erf": _of_input(_erf),
    "gelu": lambda x, a: _gelu(x, by_tanh=getattr(a, "approximate", "none") == "tanh"),
    "biasgelu": lambda x, a: _gelu(_biased(x, a.B), by_tanh=False),
    "fastgelu": lambda x, a: _gelu(_biased(x, a.bias), by_tanh=True),
    "sigmoid": _of_input(_sigmoid),
    **dict.fromkeys(["silu", "swish", "quickgelu"], lambda x, a: x * _sigmoid(x * getattr(a, "alpha", 1))),
    "softplus": _of_input(_softplus),
    "mish": lambda x, _: x * tanh(_softplus(x)),
    "elu": lambda x, a: _elu(x, a.alpha, x),
    "celu": lambda x, a: _elu(x, a.alpha, x / a.alpha),
    "selu": lambda x, a: _elu(x, getattr(a, "alpha", 1.6732632), x) * getattr(a, "gamma", 1.050701),
    "softmax": lambda x, a: _softmax(x, a, is_log=False),
    "logsoftmax": lambda x, a: _softmax(x, a, is_log=True),
}
