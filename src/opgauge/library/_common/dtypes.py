"""These helpers choose and check the dtypes in which the normalizing and reducing kernels work."""

import torch
from torch import Tensor

_WORKED_IN_FLOAT32 = frozenset({torch.float16, torch.bfloat16, torch.float32})


def require_float32_sums(*tensors: Tensor | None) -> None:
    """Declines any tensor whose values a float32 accumulator cannot hold."""
    for tensor in tensors:
        if tensor is not None and tensor.dtype not in _WORKED_IN_FLOAT32:
            raise NotImplementedError(f"sums are kept in float32, which cannot hold {tensor.dtype}")


def promoted(tensor: Tensor, *others: Tensor) -> torch.dtype:
    """Returns the dtype of arithmetic on tensors of those three dtypes, without a call to PyTorch's dispatcher."""
    return tensor.dtype if all(each.dtype is tensor.dtype for each in others) else torch.float32


def widened(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def statistics_dtype(source: Tensor, *parameters: Tensor | None) -> torch.dtype:
    """Returns the dtype of a saved mean. ATen uses at least float32 on a GPU, and the parameters' on a CPU."""
    if source.is_cuda:
        return torch.promote_types(source.dtype, torch.float32)
    return next((each for each in parameters if each is not None), source).dtype


def dense(vector: Tensor | None) -> Tensor | None:
    """Makes an optional parameter contiguous."""
    return None if vector is None else vector.contiguous()
