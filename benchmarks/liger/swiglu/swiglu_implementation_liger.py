"""Liger's SwiGLU."""

from liger_kernel.transformers.functional import liger_swiglu


def swiglu_kernel_impl(gate, up):
    return liger_swiglu(gate, up)
