"""Questions about where a tensor's elements lie."""

from collections.abc import Sequence

import torch

# A device, and the addresses at which a storage on it starts and ends. None for a tensor that has no elements there.
Extent = tuple[torch.device, int, int] | None

# A tensor of any other type could put off its work until it is read.
PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)
# PyTorch copies a list of these with one launch, which is quicker than one for each until they are large.
_COPIED_TOGETHER = (torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.int32, torch.int64)
MOST_COPIED_TOGETHER = 2**23


def extent_of(tensor: torch.Tensor) -> Extent:
    if not (tensor.numel() and tensor.layout is torch.strided):
        return None
    storage = tensor.untyped_storage()
    return tensor.device, (start := storage.data_ptr()), start + storage.nbytes()


def overlap(one: Extent, other: Extent) -> bool:
    return one is not None and other is not None and one[1] < other[2] and other[1] < one[2] and one[0] == other[0]


def shares_memory(first: torch.Tensor, second: torch.Tensor) -> bool:
    are_dense = first.layout is torch.strided and second.layout is torch.strided
    return are_dense and first.device == second.device and overlap(extent_of(first), extent_of(second))


def owner_of(tensor: torch.Tensor, storages: Sequence[torch.Tensor]) -> int | None:
    """The position of the first storage whose memory it shares."""
    return next((at for at, each in enumerate(storages) if shares_memory(tensor, each)), None)


def view_like(storage: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    """The view of a storage that `like` is of its own."""
    view = storage.new_empty(0, dtype=like.dtype)
    return view.set_(storage.untyped_storage(), int(like.storage_offset()), like.shape, like.stride())


def distinct_elements(tensor: torch.Tensor) -> int:
    """Fewer than `numel` where elements are broadcast or overlap."""
    dims = [(size, step) for size, step in zip(tensor.shape, tensor.stride(), strict=True) if step or not size]
    count = torch.Size(size for size, _ in dims).numel()
    return count and min(count, 1 + sum((size - 1) * step for size, step in dims))


def same_strides(first: torch.Tensor, second: torch.Tensor) -> bool:
    """For tensors of one shape. The stride of a dimension that has one element says nothing."""
    steps = zip(first.shape, first.stride(), second.stride(), strict=True)
    return first.numel() == 0 or all(size == 1 or one == other for size, one, other in steps)


def span_of(tensor: torch.Tensor) -> int:
    """The elements of storage from its first element to its last, gaps included."""
    if tensor.is_contiguous():
        return tensor.numel()
    return 1 + sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))


def flat_memory(tensor: torch.Tensor) -> torch.Tensor:
    """A view of that span."""
    return tensor.as_strided((span_of(tensor),), (1,))


def copy_bits(targets: Sequence[torch.Tensor], sources: Sequence[torch.Tensor]) -> None:
    """Copies flat tensors. Each target has its source's dtype and length."""
    dtype = sources[0].dtype if len(sources) > 1 else None
    if dtype in _COPIED_TOGETHER and all(x.dtype is dtype and x.numel() <= MOST_COPIED_TOGETHER for x in sources):
        torch._foreach_copy_(list(targets), list(sources))
    else:
        for target, source in zip(targets, sources, strict=True):
            target.copy_(source)


def fits_storage(tensor: torch.Tensor) -> bool:
    needed = (tensor.storage_offset() + span_of(tensor)) * tensor.element_size()
    return tensor.numel() == 0 or bool(needed <= tensor.untyped_storage().nbytes())
