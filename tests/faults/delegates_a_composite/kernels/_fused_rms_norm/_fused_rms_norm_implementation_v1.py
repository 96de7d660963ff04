import torch

aten = torch.ops.aten


def _fused_rms_norm_kernel_impl(*a):
    return aten._fused_rms_norm(*a)
