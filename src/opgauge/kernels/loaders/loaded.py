"""What every loader gives."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

from opgauge.ops.operator import Function, Operator


class LoadedKernel(ABC):
    """A kernel whose code is in this process."""

    # What its author wrote, if that is Python: a function, a module, or a module's class.
    entry: Any = None
    # The tensors that a function holds, as a closure does, each with its name in the reference if it has one.
    held: Sequence[tuple[str, Any]] = ()
    # For a package, the variant that its latest call ran.
    variant: str | None = None

    @abstractmethod
    def function_for(self, operator: Operator) -> Function:
        """The kernel as a function that takes the operator's arguments. Raises Unjudgeable if a peer has none."""

    def require(self, op: str) -> None:  # noqa: B027
        """Raises Unjudgeable if it is a peer that lacks the operator altogether, which spares making the inputs."""

    def unload(self) -> None:  # noqa: B027
        """Takes what loading it added out of Python's import system."""
