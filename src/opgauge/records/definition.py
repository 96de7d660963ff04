"""A definition as plain data: an operator that a user defines by a PyTorch reference."""

import re
from enum import StrEnum

from msgspec import Struct

from opgauge.records.kernel import Snapshot

# The backward pass of `swiglu` is the operator `swiglu.backward`.
BACKWARD = ".backward"
# These keywords of a case's arguments describe the call, and no kernel sees them.
# The labels of the tensors that require a gradient.
GRADIENTS = "_gradients"
# With this, a module's parameters have other values than it was built with.
PARAMETERS = "_parameters"
# The layout of the gradients that a backward pass is given, where that is not contiguous.
UPSTREAM = "_upstream"


class Form(StrEnum):
    """The way in which a definition is written, which decides its loader."""

    # A Python file with `reference` and `cases`.
    PYTHON = "python"
    KERNELBENCH = "kernelbench"
    # The JSON of flashinfer-bench and SOL-ExecBench.
    JSON = "json"
    # A callable and its example arguments, as `check` gets them.
    CALLABLE = "callable"
    # A Python file's reference, with the cases that `tune` has found in a model.
    RECORDED = "recorded"


class Definition(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """An operator's reference and cases. Its `name` has no dot, since it is in no namespace."""

    name: str
    form: Form
    # The hash of the snapshot. It is part of the id of each of its cases.
    digest: str
    # A run folder does not keep this.
    snapshot: Snapshot | None = None
    # For a KernelBench task, its level and its number in that level, where its path gives them.
    level: int | None = None
    problem: int | None = None


def definition_name(text: str) -> str:
    """The operator's name for a file's stem, or for the name that a task gives itself."""
    return re.sub(r"\W", "_", text, flags=re.ASCII)
