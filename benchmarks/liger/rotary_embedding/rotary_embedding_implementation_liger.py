"""Liger's rotary embedding."""

from liger_kernel.transformers.functional import liger_rope


def rotary_embedding_kernel_impl(q, k, cos, sin):
    return liger_rope(q, k, cos, sin)
