"""Rules, which tell the judge what it cannot work out about an operator from its schema."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

from opgauge.ops.domains import Domain
from opgauge.records.errors import Unjudgeable

# A call's arguments as attributes, under the names that the operator's schema gives them: `a.self`, `a.dim`.
Named = Any
# Gives some arguments anew from the others. A tuple is the shape of a tensor, and anything else is a value.
Fit = Callable[[Named], Mapping[str, Any]]
# What a fit raises for arguments that lack the form that it works shapes out from.
FIT_ERRORS = (Unjudgeable, IndexError, ValueError, AttributeError, TypeError, ZeroDivisionError)

# One or two elements normalise to 0 or to 1 and -1 whatever they are, so no nudge shows what rounding can do to them.
LEAST_NORMALISED = 3


class Accuracy(Enum):
    """The kind of arithmetic that an operator does, which decides how close to the oracle a kernel must be."""

    # Any floating-point arithmetic. The tolerance follows the dtype and the size of the outputs.
    ROUNDED = auto()
    # A sum of products. The operator, run on the inputs' absolute values, bounds each element's rounding error.
    SUM = auto()
    # The operator only moves or selects values, so there is no tolerance.
    EXACT = auto()
    # The values are undefined, as with `empty`, so only such things as shapes and dtypes are judged.
    METADATA = auto()


@dataclass(frozen=True, kw_only=True)
class Rule:
    """A rule says which inputs are valid for an operator, and what counts as a right answer.

    Most operators need none: the judge draws random values of both signs, and allows for rounding. `embedding`
    needs one, because its indices must name rows of its table, and because it copies those rows exactly:

        Rule(accuracy=Accuracy.EXACT, values=lambda a: {"indices": Index(a.weight.shape[0])})

    To add a rule, put it in `RULES` in one of the modules of `ops/aten/`, or in `ops/onnx/rules.py`.

    Functions in a rule get the call's arguments by name, as `a` above. `values` and `terms` run before any tensor
    exists, so each tensor is a `TensorSpec`, with a shape and a dtype. The others get real tensors.
    """

    accuracy: Accuracy = Accuracy.ROUNDED
    # Gives the domain of each tensor argument that cannot hold just any values. A key is a parameter's name, or
    # one member of a list, as in "indices[1]". It raises Unjudgeable for a case that has no valid inputs.
    values: Callable[[Named], Mapping[str, Domain]] = lambda _: {}
    # Gives the most terms that are summed into one output element, since longer sums round more. Without it, the
    # judge estimates that from the shapes.
    terms: Callable[[Named], int] | None = None
    # Whether the rows of an output differ widely in magnitude, so that each needs a tolerance of its own.
    rows_differ_in_size: bool = False
    # Whether it is a convolution, which a kernel may compute tile by tile, and on a GPU in TF32.
    is_convolution: bool = False
    # Whether the caller asks for the output's strides, so that other strides are an error and not just a warning.
    names_strides: bool = False
    # Whether edge cases may give the inputs unusual strides. ONNX has none, and some baselines read out of bounds.
    takes_any_strides: bool = True
    # If not, whether they may still have unusual strides in all but their last dimension.
    takes_outer_strides: bool = False
    # If not, the parameters to which the search may give any strides all the same.
    strided: frozenset[str] = frozenset()
    # Whether the search may give it huge values, NaN and infinity. It may not where honest kernels differ on those.
    takes_extreme_values: bool = True
    # Whether a generated call is a fair test. It is not where right kernels may disagree, or where its answer would
    # not fit in memory. None allows every call.
    is_searchable: Callable[[Named], bool] | None = None
    # Whether minus infinity in an output is a masked score. In any other reduction, NaN may stand in for it.
    gives_log_scores: bool = False
    # Whether its outputs after the first are statistics for the backward pass. With inputs of mixed dtypes, ATen's
    # devices disagree on the dtype of those, so the input's will do too.
    saves_statistics: bool = False
    # Whether those statistics come from values that a kernel may round to the input's dtype, as attention's do. The
    # search then allows them that dtype's rounding, where a recorded case would get the baseline's tolerance.
    rounds_statistics: bool = False
    # The parameters that are added to scores as a mask, and so may hold minus infinity in any case.
    masks: frozenset[str] = frozenset()
    # Raises Unjudgeable for any call, even a recorded one, that the baseline would accept and then break down on.
    require_safe: Callable[[Named], None] | None = None
    # Computes the arguments whose domain is `Derived` from the others, usually by running the forward operator.
    derive: Callable[[Named], Mapping[str, Any]] = lambda _: {}
    # Where several answers are right, as with ties in `topk`, this maps the outputs to a form that all right
    # answers share. It raises ValueError for outputs that cannot be right.
    canonical: Callable[[Named, list[Any]], list[Any]] | None = None
    # For a random operator, this gives named tensors that relate one draw to the inputs. They must be distributed as
    # the baseline's are. It raises ValueError for a draw that is impossible.
    statistics: Callable[[Named, list[Any]], Mapping[str, Any]] = lambda *_: {}
    # How many of the first outputs are judged, where the rest are an implementation's private state. None is all.
    meaningful_outputs: int | None = None
    # The parameters that a call may overwrite with anything.
    scratch: frozenset[str] = frozenset()
    # Makes the oracle from the operator, where the operator itself refuses float64 or is wrong in it.
    oracle: Callable[[Any], Callable[..., Any]] = lambda function: function
    # For a sum of products with integer operands, this stands in for the oracle on the floats' absolute values, and
    # takes the integers' absolute values itself.
    magnitude: Callable[..., Any] | None = None
