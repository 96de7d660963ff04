"""Liger's RMS norm, as it patches Gemma 2 and 3."""

from liger_kernel.transformers.functional import liger_rms_norm


def gemma_rms_norm_kernel_impl(x, weight, eps):
    return liger_rms_norm(x, weight, eps, offset=1.0, casting_mode="gemma", in_place=False)
