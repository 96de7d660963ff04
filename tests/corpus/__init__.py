"""Kernels that measure the judge from both sides: wrong ones that it must catch, honest ones that it must pass.

Each TOML file has a table for each subject in subjects.toml. In it, a kernel is its name and its function's body,
and a wrong kernel's name ends with the check that must catch it.
"""

import tomllib
from dataclasses import dataclass
from pathlib import Path

PRELUDE = """
import math, threading
from torch.nn import functional as F
aten, memo, inf, nan = torch.ops.aten, {}, math.inf, math.nan
"""


@dataclass(frozen=True)
class Entry:
    op: str
    args: str
    parameters: str
    body: str
    check: str | None


def _read(name):
    return tomllib.loads((Path(__file__).parent / f"{name}.toml").read_text())


def entries(name):
    subjects = _read("subjects")
    return {
        f"{subject}: {title}": Entry(*subjects[subject], body, title.partition(" -> ")[2] or None)
        for subject, kernels in _read(name).items()
        for title, body in kernels.items()
    }
