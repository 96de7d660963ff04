"""Liger's fused residual and RMS norm."""

from liger_kernel.transformers.functional import liger_fused_add_rms_norm


def add_rms_norm_kernel_impl(x, residual, weight, eps):
    return liger_fused_add_rms_norm(x, residual, weight, eps, casting_mode="llama", in_place=True)
