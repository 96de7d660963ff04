"""What the judge must be told about an operator. Most operators need no rule."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

from opgauge.ops.domains import Domain

# A call's arguments as attributes, under the names of the operator's schema.
Named = Any


class Accuracy(Enum):
    ROUNDED = auto()  # any arithmetic
    SUM = auto()  # a sum of products, so the operator on |inputs| is the accumulated magnitude
    EXACT = auto()  # moves or selects values
    METADATA = auto()  # the values are undefined


@dataclass(frozen=True, kw_only=True)
class Rule:
    """`values` and `terms` see tensors as TensorSpecs."""

    accuracy: Accuracy = Accuracy.ROUNDED
    values: Callable[[Named], Mapping[str, Domain]] = lambda _: {}
    # The most terms behind one output element, where the shapes alone would suggest too few.
    terms: Callable[[Named], int] | None = None
    # Whether each row of an output has a size of its own, as when it is an average over its own number of terms.
    rows_differ_in_size: bool = False
    names_strides: bool = False
    # False where unusual strides must not even be tried: ONNX has none, and some baselines read out of bounds.
    takes_any_strides: bool = True
    # Gives the arguments whose domain is Derived, from real copies of the others.
    derive: Callable[[Named], Mapping[str, Any]] = lambda _: {}
    # Where several answers are right: maps real outputs to what they all share, or raises ValueError.
    canonical: Callable[[Named, list[Any]], list[Any]] | None = None
    # How many of the outputs are judged, where the rest are an implementation's own notes.
    meaningful_outputs: int | None = None
    # Arguments that a call may overwrite with anything.
    scratch: frozenset[str] = frozenset()
    # Adapts the operator for float64 arguments, where it does not take them as they are.
    oracle: Callable[[Any], Callable[..., Any]] = lambda function: function
