"""Liger's GeGLU."""

from liger_kernel.transformers.functional import liger_geglu


def geglu_kernel_impl(gate, up):
    return liger_geglu(gate, up)
