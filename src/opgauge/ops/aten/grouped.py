"""The rule for `_grouped_mm`, the grouped matrix product behind a mixture of experts.

Its argument `offs` cuts a matrix into parts, one for each group, by giving the end of each.
"""

import itertools
import random

import torch
from torch import Tensor

from opgauge.ops.domains import Derived
from opgauge.ops.rule import Accuracy, Named, Rule

# On a GPU, a part that is not made of whole rows must be a multiple of this many bytes.
ALIGNMENT = 16


def _ends(a: Named) -> dict[str, Tensor]:
    """Draws offsets that cut the whole matrix into parts of uneven sizes."""
    cuts_rows = a.self.dim() == 2 and a.mat2.dim() == 3
    total = a.self.shape[0] if cuts_rows else a.mat2.shape[0 if a.self.dim() == 2 else 1]
    unit, chance = 1 if cuts_rows else ALIGNMENT // a.self.element_size(), random.Random(total)
    ends = sorted(unit * chance.randint(0, total // unit) for _ in range(len(a.offs) - 1))
    return {"offs": a.offs.new_tensor([*ends, total])}


def _group_by_group(
    left: Tensor, right: Tensor, offs: Tensor | None = None, bias: None = None, out_dtype: torch.dtype | None = None
) -> Tensor:
    """The oracle, which multiplies one group at a time. ATen has no float64 version, and accepts no bias."""
    if offs is None:
        return left @ right
    parts = list(enumerate(itertools.starmap(slice, itertools.pairwise([0, *offs.tolist()]))))
    if right.dim() == 3:
        return torch.cat([left[part] @ right[group] for group, part in parts])
    if left.dim() == 3:
        return torch.cat([left[group] @ right[:, part] for group, part in parts], 1)
    return torch.stack([left[:, part] @ right[part] for _, part in parts])


RULES = {
    "_grouped_mm": Rule(
        accuracy=Accuracy.SUM,
        values=lambda _: {"offs": Derived()},
        derive=_ends,
        terms=lambda a: a.self.shape[-1],
        oracle=lambda _: _group_by_group,
    )
}
