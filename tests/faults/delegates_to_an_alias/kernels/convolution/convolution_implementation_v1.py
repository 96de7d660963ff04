import torch


def convolution_kernel_impl(*a):
    return torch._convolution(*a, False, False, True, True)
