"""This module holds the policy on TF32, in which tensor cores multiply float32 values at 11 significant bits.

A float32 matrix product is held to float32, whatever the flags and the environment make of the baseline. A float32
convolution on a GPU may use TF32, because PyTorch does so by default.
"""

from dataclasses import replace

import torch

from opgauge.judge.accuracy.compare import Error, Target, measure_error

# The devices on which PyTorch's float32 convolution uses TF32 by default.
TF32_DEVICES = ("cuda",)
# An error that misses the float32 bound by less than this factor is too small to come from TF32.
LEAST_TF32_FACTOR = 8


def is_float32(target: Target) -> bool:
    return target.bound is not None and target.bound.dtype is torch.float32


def tf32_target(target: Target) -> Target:
    """Returns the target with the bound of a product in TF32."""
    assert target.bound is not None
    return replace(target, bound=replace(target.bound, allows_tf32=True))


def has_tf32_size(actual: torch.Tensor, target: Target, error: Error) -> bool:
    """Says whether TF32 would explain the `error` that was measured against this float32 target."""
    return error.factor > LEAST_TF32_FACTOR and measure_error(actual, tf32_target(target)).is_within_bound
