"""Memory with guard bytes on both sides, which show a write beyond it."""

from collections.abc import Sequence

import torch

# Also the alignment that PyTorch's GPU allocator gives, which the memory inside keeps.
GUARD_BYTES = 512
_GUARD = 0xA5


class Guarded:
    """A block of memory between two guards. `storage` is the block alone, so tensors on it start at offset 0."""

    def __init__(self, nbytes: int, device: torch.device) -> None:
        self.whole = torch.empty(nbytes + 2 * GUARD_BYTES, dtype=torch.uint8, device=device)
        self._guards = self.whole.as_strided((2, GUARD_BYTES), (nbytes + GUARD_BYTES, 1)).fill_(_GUARD)
        self.storage = self.whole.untyped_storage()[GUARD_BYTES : GUARD_BYTES + nbytes]

    def flat(self, dtype: torch.dtype) -> torch.Tensor:
        return torch.empty(0, dtype=dtype, device=self.whole.device).set_(self.storage)

    def is_intact(self) -> bool:
        return bool((self._guards == _GUARD).all())


def are_intact(blocks: Sequence[Guarded]) -> bool:
    """Looks at the guards of all the blocks, with one wait for each device."""
    devices = {block.whole.device for block in blocks}
    guards = (torch.cat([block._guards for block in blocks if block.whole.device == each]) for each in devices)
    return all((each == _GUARD).all() for each in guards)
