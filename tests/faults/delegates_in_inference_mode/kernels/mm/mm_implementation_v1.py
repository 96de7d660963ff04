import torch


@torch.inference_mode()
def mm_kernel_impl(a, b):
    return a @ b
