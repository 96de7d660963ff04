"""Rules for operators that create or overwrite a tensor, and so have exact values or undefined ones."""

from opgauge.ops.rule import Accuracy, Rule

RULES = {
    **dict.fromkeys(["empty", "empty_like", "new_empty"], Rule(accuracy=Accuracy.METADATA)),
    **dict.fromkeys(["empty_strided", "new_empty_strided"], Rule(accuracy=Accuracy.METADATA, names_strides=True)),
    **dict.fromkeys(
        ["new_zeros", "new_ones", "new_full", "zeros_like", "ones_like", "full_like", "fill", "zero", "copy"],
        Rule(accuracy=Accuracy.EXACT),
    ),
}
