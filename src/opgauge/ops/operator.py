"""An operator as the judge sees it, whichever standard defines it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any

from opgauge.model.errors import Unjudgeable
from opgauge.ops.rule import Named, Rule


@dataclass(frozen=True, kw_only=True)
class Operator:
    name: str
    parameters: tuple[str, ...]
    defaults: Mapping[str, Any] = field(default_factory=dict)
    baseline: Callable[..., Any]
    # Is called with float64 tensors.
    oracle: Callable[..., Any]
    rule: Rule
    # Parameters that it is declared to write.
    writes: frozenset[str] = frozenset()
    # Whether a caller may rely on which tensors share memory.
    defines_aliasing: bool = True
    # Calling one of these in PyTorch's dispatcher is calling the operator itself.
    dispatcher_names: frozenset[str] = frozenset()

    def bind(self, positional: Sequence[Any], keyword: Mapping[str, Any]) -> Named:
        if len(positional) > len(self.parameters):
            raise Unjudgeable(f"{self.name} takes {len(self.parameters)} arguments, not {len(positional)}")
        named = {**self.defaults, **dict(zip(self.parameters, positional, strict=False)), **keyword}
        if missing := [name for name in self.parameters if name not in named]:
            raise Unjudgeable(f"the case gives {self.name} no `{missing[0]}`")
        return SimpleNamespace(**named)
