"""Liger's RMS norm, as it patches Llama."""

from liger_kernel.transformers.functional import liger_rms_norm


def rms_norm_kernel_impl(x, weight, eps):
    return liger_rms_norm(x, weight, eps, casting_mode="llama", in_place=True)
