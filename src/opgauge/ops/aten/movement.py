"""Operators that move or select values, and so must be exact."""

from opgauge.ops.domains import Signed
from opgauge.ops.rule import Accuracy, Rule

_PLAIN = """
    _to_copy _unsafe_view abs cat ceil clamp clamp_max clamp_min clone constant_pad_nd flip floor hardtanh
    im2col lift_fresh_copy masked_fill max maximum min minimum neg reflection_pad2d relu repeat roll round
    select_backward slice_backward split split_with_sizes stack tril triu unbind unsqueeze
    upsample_nearest2d where
"""

RULES = {
    **dict.fromkeys(_PLAIN.split(), Rule(accuracy=Accuracy.EXACT)),
    "threshold_backward": Rule(accuracy=Accuracy.EXACT, values=lambda a: {"self": Signed(planted=(a.threshold,))}),
    "hardtanh_backward": Rule(
        accuracy=Accuracy.EXACT, values=lambda a: {"self": Signed(planted=(a.min_val, a.max_val))}
    ),
}
