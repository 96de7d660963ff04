"""This kernel pads or crops a tensor, in one pass. `_padding/placement.py` gives the algorithm and the bytes moved."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .._common.launch import Launch, per_layout
from .._common.memory_format import memory_format
from .._common.replay import replayed
from .._common.sizes import Extents
from .._padding.placement import WORD_BYTES, Dim, placement


@per_layout
def _plan(
    source: Tensor, pad: Extents, value: complex, spelling: str, is_aligned: bool
) -> tuple[Extents, Extents, Launch | None]:
    """Plans a padding. `spelling` is only for the cache's key, which must tell -0.0 from 0."""
    if len(pad) % 2 or len(pad) > 2 * source.dim():
        raise RuntimeError(f"{list(pad)} is not a pair of paddings for each of up to {source.dim()} dimensions")
    pairs = [(0, 0)] * (source.dim() - len(pad) // 2) + list(zip(pad[-2::-2], pad[::-2], strict=True))
    dims = []
    for size, stride, (before, after) in zip(source.shape, source.stride(), pairs, strict=True):
        if size + min(before, 0) + min(after, 0) < 0:
            raise RuntimeError(f"{list(pad)} crops more than a tensor of {list(source.shape)} has")
        dims.append(Dim(size + before + after, size, before, 1, stride))
    shape = tuple(each.size for each in dims)
    if max(pad, default=0) <= 0:
        # ATen crops by cloning a view, which keeps the order of its dimensions in memory.
        out = torch.empty_like(torch.empty_strided(shape, source.stride(), device="meta"))
    else:
        out = torch.empty(shape, device="meta", memory_format=memory_format(source))
    in_memory = [dims[at] for at in sorted(range(len(dims)), key=lambda at: -out.stride()[at])]
    return shape, out.stride(), placement(out, source, in_memory, value, is_aligned) if out.numel() else None


@replayed
def constant_pad_nd_kernel_impl(self: Tensor, pad: Sequence[int], value: complex = 0) -> Tensor:
    shape, strides, launch = _plan(self, tuple(pad), value, repr(value), self.data_ptr() % WORD_BYTES == 0)
    out = torch.empty_strided(shape, strides, dtype=self.dtype, device=self.device)
    if launch:
        launch(out, self)
    return out
