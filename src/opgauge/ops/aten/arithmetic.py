"""Sums of products, and functions that are defined for positive numbers only."""

from opgauge.ops.domains import Positive
from opgauge.ops.rule import Accuracy, Rule

_SUMS = "addmm avg_pool2d avg_pool2d_backward baddbmm bmm col2im cumsum mean mm sum unfold_backward"

RULES = {
    **dict.fromkeys(_SUMS.split(), Rule(accuracy=Accuracy.SUM)),
    "convolution": Rule(accuracy=Accuracy.SUM, terms=lambda a: a.weight.numel // max(a.weight.shape[0], 1)),
    "convolution_backward": Rule(accuracy=Accuracy.SUM),
    **dict.fromkeys(["log", "log2", "log10", "rsqrt", "sqrt"], Rule(values=lambda _: {"self": Positive()})),
    "native_batch_norm": Rule(values=lambda _: {"running_var": Positive()}),
    "native_batch_norm_backward": Rule(values=lambda _: {"running_var": Positive(), "save_invstd": Positive()}),
}
