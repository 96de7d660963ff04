"""An operator as the judge sees it, whichever standard defines it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from types import FrameType, SimpleNamespace
from typing import Any

from opgauge.ops.cost import CostModel, plain_cost
from opgauge.ops.rule import Fit, Named, Rule
from opgauge.records.arguments import Arguments, TensorSpec
from opgauge.records.case import Case
from opgauge.records.errors import BrokenDefinition, Unjudgeable

Function = Callable[..., Any]

# Where PyTorch's own operators run.
TORCH_DEVICES = ("cpu", "cuda")


@dataclass(frozen=True, kw_only=True)
class Chain:
    """What sets apart an operator that is a chain of PyTorch's, as a definition's is."""

    # The recorded case that it was made for, or derived from.
    case: Case
    # Makes a user's function or module into a function of the judge's arguments, for the pass that is judged.
    adapt: Callable[[Function], Function]
    # The same for the reference, once the given compiler has had it.
    compiled: Callable[[Callable[[Function], Function]], Function]
    # Whether this frame is the reference's, so that a kernel which has it on its stack has delegated.
    is_reference: Callable[[FrameType], bool]
    # Puts an error of the reference down to its author. It is None for a call that the judge has made up.
    blame: Callable[[BaseException], BrokenDefinition] | None
    # The size of a module's parameters and buffers.
    weight_bytes: int = 0
    # Where it runs, and its outputs by name if the definition declares them, for a kernel that is handed those to fill.
    device: str = "cpu"
    outputs: Mapping[str, TensorSpec] = field(default_factory=dict)
    # Raises MisdeclaredOutputs if the reference gives other outputs, since no such kernel could then pass.
    confirm_outputs: Callable[[], object] = lambda: None


@dataclass(frozen=True, kw_only=True)
class Operator:
    """All that the judge knows about one call: how to compute it, what its arguments may hold, and what it costs."""

    name: str
    # As a kernel gets them.
    arguments: Arguments
    # As `find_operator` was given them, so that another process can find it too. A definition's own case has none.
    asked: Arguments | None = None
    parameters: tuple[str, ...]
    defaults: Mapping[str, Any] = field(default_factory=dict)
    # Each parameter's type as a PyTorch schema spells it, such as "Optional[Tensor]". The search varies only these.
    types: Mapping[str, str] = field(default_factory=dict)
    keyword_only: frozenset[str] = frozenset()
    is_pointwise: bool = False
    # Whether its tensors may have different dtypes, as ONNX's may not.
    promotes_dtypes: bool = False
    # Whether it computes a gradient, which is never an integer.
    is_backward: bool = False
    # Whether the baseline refuses arguments whose shapes do not fit together, rather than read out of bounds.
    checks_shapes: bool = False
    # Works out the shapes that follow from other arguments, for one that does not.
    fit: Fit | None = None
    # Other forms of a call for the search to try, each by a clause that describes it.
    variants: Mapping[str, Fit] = field(default_factory=dict)
    # Shows the shapes, dtypes, writes and aliasing to expect.
    baseline: Function
    # Whether the baseline is a stock implementation on the device under test. If not, it is not timed.
    is_stock: bool
    # Whether the baseline is made of PyTorch's operators, so that torch.compile can trace it.
    is_pytorch: bool = True
    # Takes over if the baseline, not being the operator's definition, refuses the case or misreads it.
    fallback: "Operator | None" = None
    # An independent implementation and its name. A case on which it is far from the oracle is not judged.
    second_opinion: tuple[str, Function] | None = None
    # Is called with float64 tensors. For a quantised output, it may give the floats that are still to be rounded.
    oracle: Function
    rule: Rule
    cost: CostModel = plain_cost
    # Built-in kernels other than the baseline, by their name in --kernels.
    peers: Mapping[str, Function] = field(default_factory=dict)
    # Parameters where arbitrary values would be invalid, so that a rule or the case must give them.
    constrained: frozenset[str] = frozenset()
    # Parameters that it is declared to write.
    writes: frozenset[str] = frozenset()
    changes_only_metadata: bool = False
    # Whether it is depends on its arguments, as with dropout, so the judge watches the generator.
    may_be_random: bool = False
    # Whether a caller may rely on which tensors share memory.
    defines_aliasing: bool = True
    # Optional outputs that this case does not ask for, and that a kernel may return anyway.
    spare_outputs: int = 0
    # Calling one of these in PyTorch's dispatcher is calling the operator itself.
    dispatcher_names: frozenset[str] = frozenset()
    # Gives the tensors whose domain is `Given`, by their labels, for a seed.
    given: Callable[[str], Mapping[str, Any]] = lambda _: {}
    # What messages call the outputs, where their positions would say little.
    output_names: tuple[str, ...] = ()
    # The names of values that are judged as further outputs, as the buffers are that a module updates.
    last_output_names: tuple[str, ...] = ()
    chain: Chain | None = None
    # Where the device's built-in functions are inexact, this gives the output by the operator's formula, and how far
    # from it they may put each element in a dtype.
    builtin_error: Callable[[Named, Any], tuple[Any, Any]] | None = None

    def output_label(self, position: int, count: int) -> str:
        if position < len(self.output_names):
            return self.output_names[position]
        returned = count - len(self.last_output_names)
        if returned <= position < count:
            return self.last_output_names[position - returned]
        return "the output" if returned == 1 else f"output {position}"

    @property
    def has_known_shapes(self) -> bool:
        """Whether a call with other shapes can be made safely: its baseline checks them, or they can be worked out."""
        return self.checks_shapes or self.fit is not None or self.is_pointwise

    def require_safe(self, positional: Sequence[Any], keyword: Mapping[str, Any]) -> None:
        """Raises Unjudgeable for a call on which its rule says that the baseline would break down."""
        if self.rule.require_safe is not None:
            self.rule.require_safe(self.bind(positional, keyword))

    def bind(self, positional: Sequence[Any], keyword: Mapping[str, Any]) -> Named:
        if len(positional) > len(self.parameters):
            raise Unjudgeable(f"{self.name} takes {len(self.parameters)} arguments, not {len(positional)}")
        named = {**self.defaults, **dict(zip(self.parameters, positional, strict=False)), **keyword}
        if missing := [name for name in self.parameters if name not in named]:
            raise Unjudgeable(f"the case gives {self.name} no `{missing[0]}`")
        return SimpleNamespace(**named)
