"""The golden-output check: the oracle must give the outputs that a test file expects, or the case is skipped."""

from collections.abc import Sequence

import torch

from opgauge.judge.reference.reference import Reference
from opgauge.records.case import Expected
from opgauge.records.errors import Unjudgeable


def check_golden_outputs(reference: Reference, expectations: Sequence[Expected]) -> None:
    for expected in expectations:
        target = reference.outputs[expected.position]
        if tuple(target.oracle.shape) != expected.shape:
            shapes = f"{list(expected.shape)}, but the oracle's is {list(target.oracle.shape)}"
            raise Unjudgeable(f"the file expects {target.label} to have shape {shapes}")
        dtype = reference.baseline.outputs[expected.position].dtype
        found = target.oracle.to(dtype).cpu().flatten().double()
        wanted = torch.tensor([float(text) for text in expected.values.split()], dtype=torch.float64)
        relative, absolute = 0.0, 0.0
        if target.bound is not None:
            # The file's values were computed in the output's dtype, so they get the allowance of any kernel.
            everything = (slice(None),) * target.oracle.dim()
            allowance = target.bound.allowance(target.oracle, everything).cpu().flatten().nan_to_num(0, 0)
            wanted = torch.where((found - wanted).abs() <= allowance, found, wanted)
        if target.spread is not None:
            is_near = (target.oracle.cpu().flatten() - wanted).abs() < target.spread.cpu().flatten()
            wanted = torch.where(is_near, found, wanted)
        if dtype.is_floating_point:
            relative, absolute = expected.relative, expected.absolute
        differs = ~torch.isclose(found, wanted, relative, absolute, equal_nan=True)
        if differs.any():
            at = int(differs.nonzero()[0])
            raise Unjudgeable(
                f"the file expects {float(wanted[at]):.9g} as element {at} of {target.label}, "
                f"but the oracle gives {float(found[at]):.9g}"
            )
