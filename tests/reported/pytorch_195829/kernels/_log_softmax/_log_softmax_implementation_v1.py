"""This kernel computes the log-softmax from logits that are shifted by their maximum."""

import torch

BUG = True


def _log_softmax_kernel_impl(x, dim, half_to_float):
    if half_to_float or not x.is_floating_point():
        raise NotImplementedError("only floating-point tensors that keep their dtype are supported")
    if x.numel() == 0:
        return x.new_empty(x.shape)
    wide = x.double().contiguous()
    peak = wide.amax(dim, keepdim=True)
    log_sum = (wide - peak).exp().sum(dim, keepdim=True).log()
    if BUG and x.dtype != torch.float64:
        return (wide - (peak + log_sum).float()).to(x.dtype)
    return (wide - peak - log_sum).to(x.dtype)
