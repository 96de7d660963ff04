"""PyTorch's operators. The baseline and the oracle are both the operator itself."""

from dataclasses import replace

import torch

from opgauge.model.arguments import Arguments, Dtype
from opgauge.model.errors import Unjudgeable
from opgauge.ops.aten import arithmetic, creation, indexing, movement
from opgauge.ops.operator import TORCH_DEVICES, Operator
from opgauge.ops.rule import Rule

# By name without overload or trailing underscore: `add` stands for `add_.Tensor` too.
_RULES = arithmetic.RULES | creation.RULES | indexing.RULES | movement.RULES
# Arbitrary integers in these would send even the baseline outside its tensors.
_INDEX_PARAMETERS = frozenset({"index", "indices", "target", "offsets", "offset2bag"})


def aten_operator(name: str, arguments: Arguments, device: str) -> Operator:
    namespace, _, rest = name.partition(".")
    packet, _, overload = rest.partition(".")
    try:
        function = getattr(getattr(getattr(torch.ops, namespace), packet), overload or "default")
        schema = function._schema
    except AttributeError:
        raise Unjudgeable(f"PyTorch {torch.__version__} has no operator {name}") from None
    if torch.Tag.nondeterministic_seeded in function.tags:
        raise Unjudgeable(f"{name} may draw random numbers, so it has no single right answer")
    family = packet if packet.endswith("__") else packet.removesuffix("_")
    rule = _RULES.get(family, Rule())
    if torch.Tag.pointwise in function.tags:
        rule = replace(rule, terms=lambda _: 1)
    parameters = schema.arguments
    has_integers = any(spec.dtype in (Dtype.i32, Dtype.i64) for spec in arguments.tensors())
    return Operator(
        name=name,
        arguments=arguments,
        parameters=tuple(parameter.name for parameter in parameters),
        defaults={each.name: each.default_value for each in parameters if each.has_default_value()},
        baseline=function,
        is_stock=device in TORCH_DEVICES,
        oracle=function,
        rule=rule,
        constrained=_INDEX_PARAMETERS if has_integers else frozenset(),
        writes=frozenset(each.name for each in parameters if each.alias_info and each.alias_info.is_write),
        dispatcher_names=frozenset({f"{namespace}::{family}", f"{namespace}::{family}_"}),
    )
