"""This package describes PyTorch's own operators, which are called ATen. Each is its own baseline and oracle."""

import inspect
import re
from dataclasses import replace
from functools import cache, partial
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from opgauge.ops.aten import (
    arithmetic,
    attention,
    backward,
    creation,
    grouped,
    indexing,
    movement,
    quantised,
    random,
    selection,
)
from opgauge.ops.aten.aliases import aliases_of
from opgauge.ops.aten.costs import COSTS
from opgauge.ops.aten.dropped import DROPPED
from opgauge.ops.aten.shapes import FITS, VARIANTS
from opgauge.ops.cost import plain_cost
from opgauge.ops.operator import TORCH_DEVICES, Function, Operator
from opgauge.ops.rule import Rule
from opgauge.records.arguments import Arguments, Dtype
from opgauge.records.errors import Unjudgeable

_FAMILIES = (arithmetic, attention, backward, creation, grouped, indexing, movement, quantised, random, selection)
# Rules go by the operator's name without overload or trailing underscore, so `add` stands for `add_.Tensor` too.
_RULES: dict[str, Rule] = {name: rule for family in _FAMILIES for name, rule in family.RULES.items()}
# Arbitrary integers in these parameters would send even the baseline outside its tensors.
_INDEX_PARAMETERS = frozenset({"index", "indices", "target", "offsets", "offset2bag"})
# These work on each element by itself, though PyTorch does not tag all their overloads so.
_UNTAGGED_POINTWISE = """
    __and__ __or__ __xor__ _prelu_kernel celu div elu elu_backward floor_divide gelu gelu_backward hardshrink
    hardshrink_backward hardsigmoid hardsigmoid_backward hardswish hardswish_backward hardtanh hardtanh_backward
    leaky_relu leaky_relu_backward masked_fill mish mish_backward rsub softplus softplus_backward softshrink
    softshrink_backward threshold threshold_backward
"""
# In half precision, ATen's CPU kernels return garbage for an image of over 32,767 pixels.
_UNSAFE_IN_HALF_ON_CPU = ("grid_sampler_2d", "grid_sampler_2d_backward")
# Internal and backward operators get their arguments from other operators, and check little.
_TRUSTS_ITS_CALLER = re.compile(r"^_[a-z]|^native_|^cudnn_|^mkldnn_|_backward|_forward$|unsafe|unpool")


def aten_operator(name: str, arguments: Arguments, device: str) -> Operator:
    """Looks up an operator such as "aten.add.Tensor", with its rule and its cost, or raises Unjudgeable."""
    namespace, _, rest = name.partition(".")
    packet, _, overload = rest.partition(".")
    family = packet if packet.endswith("__") else packet.removesuffix("_")
    rule = _RULES.get(family, Rule())
    cost = COSTS.get(family, plain_cost)
    operator = partial(
        Operator, name=name, arguments=arguments, is_stock=device in TORCH_DEVICES, cost=cost, fit=FITS.get(family)
    )
    if name in DROPPED:
        translated, successor = DROPPED[name]
        names = tuple(inspect.signature(translated).parameters)
        return operator(
            parameters=names,
            types={each: "List[int]" for each in names if each not in ("grad_output", "align_corners")},
            baseline=translated,
            oracle=translated,
            rule=rule,
            dispatcher_names=aliases_of(successor),
        )
    try:
        function = getattr(getattr(getattr(torch.ops, namespace), packet), overload or "default")
        parameters = function._schema.arguments
    except AttributeError:
        raise Unjudgeable(f"PyTorch {torch.__version__} has no operator {name}") from None
    has_integers = any(spec.dtype in (Dtype.i32, Dtype.i64) for spec in arguments.tensors())
    names, defaults = schema_parameters(function)
    is_pointwise = torch.Tag.pointwise in function.tags or family in _UNTAGGED_POINTWISE.split()
    outs = {each.name for each in parameters if each.is_out}
    return operator(
        parameters=names,
        defaults=defaults,
        types=_types(function),
        keyword_only=frozenset(each.name for each in parameters if each.kwarg_only),
        is_pointwise=is_pointwise,
        promotes_dtypes=True,
        is_backward="_backward" in family,
        checks_shapes=not _TRUSTS_ITS_CALLER.search(family) or _has_one_shape(_types(function)),
        variants=VARIANTS.get(family, {}),
        baseline=_in_float32(function) if device != "cuda" and family in _UNSAFE_IN_HALF_ON_CPU else function,
        oracle=rule.oracle(function),
        rule=replace(rule, terms=lambda _: 1) if is_pointwise else rule,
        constrained=_INDEX_PARAMETERS - outs if has_integers else frozenset(),
        writes=frozenset(each.name for each in parameters if each.alias_info and each.alias_info.is_write),
        changes_only_metadata=torch.Tag.inplace_view in function.tags,
        may_be_random=torch.Tag.nondeterministic_seeded in function.tags,
        dispatcher_names=aliases_of(f"{namespace}::{packet}"),
    )


def schema_parameters(function: Any) -> tuple[tuple[str, ...], dict[str, Any]]:
    """Returns the names of an operator's parameters, and the defaults of those that have one."""
    parameters = function._schema.arguments
    defaults = {each.name: each.default_value for each in parameters if each.has_default_value()}
    return tuple(each.name for each in parameters), defaults


@cache
def _types(function: Any) -> dict[str, str]:
    """`real_type` tells a dtype from a plain integer."""
    return {each.name: str(each.real_type).replace("SymInt", "int") for each in function._schema.arguments}


def _has_one_shape(types: dict[str, str]) -> bool:
    """With one tensor and no list of sizes, there is nothing for its shape to disagree with."""
    return [kind for kind in types.values() if "Tensor" in kind or "List[int]" in kind] == ["Tensor"]


def _in_float32(function: Function) -> Function:
    """Wraps the operator so that it computes in float32, as autocast runs it on a CPU."""

    def widened(*positional: Any) -> Any:
        dtype = positional[0].dtype
        wide = tree_map_only(torch.Tensor, lambda each: each.to(torch.promote_types(dtype, torch.float32)), positional)
        return tree_map_only(torch.Tensor, lambda each: each.to(dtype), function(*wide))

    return widened
