"""WGSL's arithmetic and built-in functions, each with the accuracy that the specification gives it.

The figures are those of its table "Accuracy of Concrete Floating Point Expressions". Where it says that a function's
accuracy is inherited from an expression, the function is that expression here.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Inexact:
    """The exact value of each element, and how far from it a shader's may be. That is not finite if it has no bound."""

    value: Tensor
    error: Tensor
    # The shader's type, which is float32 or float16.
    dtype: torch.dtype

    def __add__(self, other: "Inexact | float") -> "Inexact":
        other = self.like(other)
        return Inexact(self.value + other.value, self.error + other.error, self.dtype).within(ulps=1)

    def __mul__(self, other: "Inexact | float") -> "Inexact":
        other = self.like(other)
        error = self.value.abs() * other.error + (other.value.abs() + other.error) * self.error
        return Inexact(self.value * other.value, error, self.dtype).within(ulps=1)

    def __truediv__(self, other: "Inexact | float") -> "Inexact":
        other = self.like(other)
        value = self.value / other.value
        error = (self.error + value.abs() * other.error) / (other.value.abs() - other.error).clamp_min(0)
        return Inexact(value, error, self.dtype).within(ulps=2.5)

    def __neg__(self) -> "Inexact":
        return Inexact(-self.value, self.error, self.dtype)

    def __abs__(self) -> "Inexact":
        return Inexact(self.value.abs(), self.error, self.dtype)

    def __sub__(self, other: "Inexact | float") -> "Inexact":
        return self + -other

    def like(self, other: "Inexact | Tensor | float") -> "Inexact":
        """Returns an exact operand of this one's type."""
        if isinstance(other, Inexact):
            return other
        return exact(torch.as_tensor(other, dtype=torch.float64), self.dtype)

    def through(self, monotonic: Callable[[Tensor], Tensor]) -> "Inexact":
        """Carries the error through an exact function."""
        value = monotonic(self.value)
        below, above = ((monotonic(self.value + side * self.error) - value).abs() for side in (-1, 1))
        return Inexact(value, below.maximum(above), self.dtype)

    def within(self, *, ulps: Tensor | float = 0, absolute: Tensor | float = 0) -> "Inexact":
        """Adds an operation's own error. WGSL may round either way, so "correctly rounded" is within 1 ULP."""
        ulp = torch.finfo(self.dtype).eps * self.value.abs().log2().floor().exp2()
        return Inexact(self.value, self.error + ulps * ulp + absolute, self.dtype)

    def at_least(self, absolute: float) -> "Inexact":
        """For a function whose accuracy is the worse of an absolute error and an inherited one."""
        return Inexact(self.value, self.error.nan_to_num(0, 0).clamp_min(absolute), self.dtype)

    def by_type(self, *, f32: float, f16: float) -> float:
        return f16 if self.dtype is torch.float16 else f32


def exact(value: Tensor, dtype: torch.dtype) -> Inexact:
    return Inexact(value.double(), torch.zeros_like(value, dtype=torch.float64), dtype)


def select(condition: Tensor, if_true: Inexact, if_false: Inexact) -> Inexact:
    value, error = if_true.value.where(condition, if_false.value), if_true.error.where(condition, if_false.error)
    return Inexact(value, error, if_true.dtype)


def exp(x: Inexact, function: Callable[[Tensor], Tensor] = torch.exp) -> Inexact:
    return x.through(function).within(ulps=x.by_type(f32=3, f16=1) + 2 * x.value.abs())


def log(x: Inexact, function: Callable[[Tensor], Tensor] = torch.log) -> Inexact:
    y, is_near_one = x.through(function), (x.value >= 0.5) & (x.value <= 2)
    return select(is_near_one, y.within(absolute=x.by_type(f32=2**-21, f16=2**-7)), y.within(ulps=3))


def power(x: Inexact, y: Inexact) -> Inexact:
    return exp(y * log(x, torch.log2), torch.exp2)


def sqrt(x: Inexact) -> Inexact:
    return select(x.value == 0, x.through(lambda v: v.abs().sqrt()), x.like(1) / x.through(torch.rsqrt).within(ulps=2))


def sin(x: Inexact, function: Callable[[Tensor], Tensor] = torch.sin) -> Inexact:
    """WGSL promises this only from -pi to pi. Beyond that, a kernel must reduce its argument to get the same."""
    return Inexact(function(x.value), x.error, x.dtype).within(absolute=x.by_type(f32=2**-11, f16=2**-7))


def cos(x: Inexact) -> Inexact:
    return sin(x, torch.cos)


def atan(x: Inexact) -> Inexact:
    return x.through(torch.atan).within(ulps=x.by_type(f32=4096, f16=5))


def asin(x: Inexact) -> Inexact:
    return _atan2(x, sqrt(-x * x + 1)).at_least(x.by_type(f32=6.81e-5, f16=3.91e-3))


def acos(x: Inexact) -> Inexact:
    return _atan2(sqrt(-x * x + 1), x).at_least(x.by_type(f32=6.77e-5, f16=3.91e-3))


def sinh(x: Inexact) -> Inexact:
    return (exp(x) - exp(-x)) * 0.5


def cosh(x: Inexact) -> Inexact:
    return (exp(x) + exp(-x)) * 0.5


def tanh(x: Inexact) -> Inexact:
    y = x.through(torch.tanh)
    # Where the quotient would overflow, a kernel must clamp its argument, and so gets no more than it would there.
    reach = math.log(torch.finfo(x.dtype).max)
    clamped = x.like(x.value.clamp(-reach, reach))
    return y.within(absolute=(sinh(clamped) / cosh(clamped)).at_least(1e-5).error)


def _atan2(y: Inexact, x: Inexact) -> Inexact:
    error = (x.value.abs() * y.error + y.value.abs() * x.error) / (x.value.square() + y.value.square())
    return Inexact(torch.atan2(y.value, x.value), error, x.dtype).within(ulps=x.by_type(f32=4096, f16=5))
