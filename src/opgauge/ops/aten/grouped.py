"""The rule for `_grouped_mm`, the grouped matrix product behind a mixture of experts.

Its argument `offs` cuts a matrix into parts, one for each group, by giving the end of each.
"""

import itertools

import torch
from torch import Tensor

from opgauge.ops.domains import Domain, GroupEnds
from opgauge.ops.rule import Accuracy, Named, Rule

# On a GPU, a part that is not made of whole rows must be a multiple of this many bytes.
ALIGNMENT = 16


def _ends(a: Named) -> dict[str, Domain]:
    if len(a.self.shape) == 2 and len(a.mat2.shape) == 3:
        return {"offs": GroupEnds(a.self.shape[0])}
    if len(a.mat2.shape) != 2:
        return {}
    return {"offs": GroupEnds(a.mat2.shape[0 if len(a.self.shape) == 2 else 1], ALIGNMENT // a.self.dtype.itemsize)}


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
        values=_ends,
        terms=lambda a: a.self.shape[-1],
        oracle=lambda _: _group_by_group,
    )
}
