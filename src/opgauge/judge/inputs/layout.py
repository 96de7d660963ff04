"""Questions about where a tensor's elements lie."""

import torch


def shares_memory(first: torch.Tensor, second: torch.Tensor) -> bool:
    if first.device != second.device or not all(
        each.numel() and each.layout is torch.strided for each in (first, second)
    ):
        return False
    one, other = first.untyped_storage(), second.untyped_storage()
    return one.data_ptr() < other.data_ptr() + other.nbytes() and other.data_ptr() < one.data_ptr() + one.nbytes()


def distinct_elements(tensor: torch.Tensor) -> int:
    """Fewer than `numel` where elements are broadcast or overlap."""
    dims = [(size, step) for size, step in zip(tensor.shape, tensor.stride(), strict=True) if step or not size]
    count = torch.Size(size for size, _ in dims).numel()
    return count and min(count, 1 + sum((size - 1) * step for size, step in dims))


def same_strides(first: torch.Tensor, second: torch.Tensor) -> bool:
    """For tensors of one shape. The stride of a dimension that has one element says nothing."""
    steps = zip(first.shape, first.stride(), second.stride(), strict=True)
    return first.numel() == 0 or all(size == 1 or one == other for size, one, other in steps)


def fits_storage(tensor: torch.Tensor) -> bool:
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    needed = (tensor.storage_offset() + last + 1) * tensor.element_size()
    return tensor.numel() == 0 or bool(needed <= tensor.untyped_storage().nbytes())
