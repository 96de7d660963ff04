"""Operators that make a tensor, and take no more than a dtype and a device from their input."""

from functools import partial

from opgauge.ops.rule import Accuracy, Rule

_rule = partial(Rule, read_bytes=lambda _: {"self": 0})

RULES = {
    "new_empty": _rule(accuracy=Accuracy.METADATA),
    "empty_like": _rule(accuracy=Accuracy.METADATA),
    "new_empty_strided": _rule(accuracy=Accuracy.METADATA, names_strides=True),
    **dict.fromkeys(
        ["new_zeros", "new_ones", "new_full", "zeros_like", "ones_like", "full_like", "fill", "zero", "copy"],
        _rule(accuracy=Accuracy.EXACT),
    ),
}
