"""What choosing gives, and installing takes."""

from collections.abc import Sequence
from typing import NamedTuple

from opgauge.records.case import Case
from opgauge.records.kernel import Kernel
from opgauge.store.tuning import Choice, Host


class Placement(NamedTuple):
    """A kernel, and the arguments of the cases that it gets. A definition's also has those cases, and its hosts."""

    op: str
    kernel: Kernel
    cases: Sequence[str]
    defined: Sequence[Case] = ()
    hosts: Sequence[Host] = ()

    @classmethod
    def of(cls, choice: Choice, kernel: Kernel, cases: Sequence[Case]) -> "Placement":
        """`cases` includes those of the choice's definition, if it has one."""
        own = [each for each in cases if each.definition and each.op == choice.op and each.args in choice.cases]
        return cls(choice.op, kernel, choice.cases, list({each.args: each for each in own}.values()), choice.hosts)
