"""Liger's layer norm."""

from liger_kernel.transformers.functional import liger_layer_norm


def layer_norm_kernel_impl(x, weight, bias, eps):
    return liger_layer_norm(x, weight, bias, eps)
