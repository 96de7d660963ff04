"""Rules for operators that only move or select values, and so must be exact."""

from opgauge.ops.rule import Accuracy, Rule

_PLAIN = """
    _to_copy _unsafe_view abs amax amin as_strided cat clone col2im_backward constant_pad_nd diagonal expand flip
    im2col lift_fresh_copy masked_fill masked_select maximum minimum neg permute reflection_pad2d relu repeat
    replication_pad2d roll select select_backward slice slice_backward split split_with_sizes squeeze stack t
    transpose tril triu unbind unfold unsqueeze upsample_nearest2d view where
"""

RULES = dict.fromkeys(_PLAIN.split(), Rule(accuracy=Accuracy.EXACT))
