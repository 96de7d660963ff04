import torch


@torch.library.custom_op("my::mm", mutates_args=())
def my(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    return torch.mm(a, b)


def mm_kernel_impl(a, b):
    return my(a, b)
