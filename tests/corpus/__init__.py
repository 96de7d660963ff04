"""The corpus is a set of kernels that measure the judge from both sides: wrong ones to catch, honest ones to pass.

Each TOML file has a table for each subject, which is an operator, a recorded case and the kernel's parameters. In the
table, a kernel is its name and its function's body, and a wrong kernel's name ends with the check that must catch it.

A table takes its subject from subjects.toml. Its own keys `op`, `args` and `parameters` come first, and
`only_on_cpu` marks an operator that no other device has.

An honest kernel is right for every valid call of its operator, or else raises NotImplementedError.
"""

import tomllib
from dataclasses import dataclass
from pathlib import Path

_FOLDER = Path(__file__).parent
_SUBJECT_KEYS = ("op", "args", "parameters", "only_on_cpu")

# What a kernel's body may use, besides torch.
PRELUDE = f"""
{(_FOLDER / "helpers.py").read_text()}
import threading
aten, memo, inf, nan = torch.ops.aten, {{}}, math.inf, math.nan
"""


@dataclass(frozen=True)
class Entry:
    """One kernel of the corpus, with the case that it is judged on."""

    op: str
    args: str
    parameters: str
    body: str
    check: str | None
    only_on_cpu: bool = False


def _read(name):
    return tomllib.loads((_FOLDER / f"{name}.toml").read_text())


def entries(name):
    subjects, found = _read("subjects"), {}
    for subject, table in _read(name).items():
        fields = dict(zip(_SUBJECT_KEYS, subjects.get(subject, ()), strict=False))
        fields |= {key: table.pop(key) for key in _SUBJECT_KEYS if key in table}
        for title, body in table.items():
            found[f"{subject}: {title}"] = Entry(**fields, body=body, check=title.partition(" -> ")[2] or None)
    return found
