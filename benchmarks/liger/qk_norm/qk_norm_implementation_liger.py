"""Liger's RMS norm, once for the queries and once for the keys, as it patches Qwen3."""

from liger_kernel.transformers.functional import liger_rms_norm


def qk_norm_kernel_impl(q, k, q_weight, k_weight, eps):
    return liger_rms_norm(q, q_weight, eps, in_place=True), liger_rms_norm(k, k_weight, eps, in_place=True)
