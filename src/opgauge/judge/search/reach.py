"""How large the calls of a search may get."""

import os
from dataclasses import dataclass

from opgauge.records.kernel import Kernel


@dataclass(frozen=True)
class Reach:
    """The limits on a generated call's sizes."""

    longest: int
    # Other sizes give way to a long one until no tensor has more elements than this.
    elements: int


# This keeps a call to milliseconds.
USUAL = Reach(longest=66_001, elements=300_000)
# Triton's interpreter takes milliseconds for each program, so the usual sizes would time an honest kernel out.
INTERPRETED = Reach(longest=1025, elements=5000)


def reach_for(kernel: Kernel) -> Reach:
    return INTERPRETED if kernel.mentions_triton and os.environ.get("TRITON_INTERPRET", "0") != "0" else USUAL
