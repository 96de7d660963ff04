"""Rules for ONNX's operators, by operator type."""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace

from opgauge.ops.domains import Between, Coordinates, DistinctIndex, Domain, Index, Positive, Signed
from opgauge.ops.onnx import contrib_rules, quantised_rules
from opgauge.ops.rule import LEAST_NORMALISED, Accuracy, Named, Rule
from opgauge.records.arguments import CONTRIB

_MOST_GATHERED = 2**22

_EXACT = """
    Abs BitCast Cast CastLike Ceil CenterCropPad Clip Compress Concat Constant ConstantOfShape DepthToSpace Expand
    EyeLike Flatten Floor Gather GatherElements GatherND GlobalMaxPool Hardmax Identity Max MaxPool MaxUnpool Min
    Neg OneHot Pad ReduceMax ReduceMin Relu Reshape ReverseSequence Round Scatter Sign Slice SpaceToDepth Split Squeeze
    TensorScatter ThresholdedRelu Tile TopK Transpose Trilu Unique Unsqueeze Where
"""
_SUMS = "AveragePool Col2Im Conv ConvTranspose CumSum Einsum Gemm GlobalAveragePool MatMul ReduceMean ReduceSum"
_POINTWISE = """
    Acos Acosh Add Asin Asinh Atan Atanh Celu Cos Cosh Div Elu Erf Exp Expm1 Gelu HardSigmoid HardSwish LeakyRelu Log
    Log1p Mish Mod Mul PRelu Pow Reciprocal Selu Shrink Sigmoid Sin Sinh Softplus Softsign Sqrt Sub Swish Tan Tanh
"""


def _divisor(a: Named) -> Mapping[str, Domain]:
    return {} if a.B.dtype.is_float else {"B": Positive()}


def _scatter(a: Named) -> Mapping[str, Domain]:
    """Avoids repeated indices unless there is a reduction, since their result would be undefined."""
    size = a.data.shape[a.axis]
    repeats = getattr(a, "reduction", "none") != "none"
    return {"indices": Index(size, wraps=True) if repeats else DistinctIndex(size, a.axis)}


def _coordinates(a: Named, distinct: bool) -> Mapping[str, Domain]:
    first = getattr(a, "batch_dims", 0)
    return {"indices": Coordinates(a.data.shape[first : first + a.indices.shape[-1]], distinct)}


def _classes(name: str, scores: str) -> Callable[[Named], Mapping[str, Domain]]:
    def values(a: Named) -> Mapping[str, Domain]:
        ignored = () if a.ignore_index is None else (a.ignore_index,)
        return {name: Index(getattr(a, scores).shape[1], planted=ignored), "weight": Positive(), "weights": Positive()}

    return values


def _recurrent(a: Named) -> Mapping[str, Domain]:
    """Weights as large as the inputs would make the recurrence chaotic, and no two right kernels would then agree."""
    weights = {name: Signed(max(getattr(a, name).shape[-1], 4) ** -0.5 / 2) for name in ("W", "R")}
    return {**weights, "sequence_lens": Between(1, a.X.shape[getattr(a, "layout", 0)])}


def _fixed(**domains: Domain) -> Callable[[Named], Mapping[str, Domain]]:
    return lambda _: domains


_VALUES: dict[str, Callable[[Named], Mapping[str, Domain]]] = {
    **dict.fromkeys(["Gather", "GatherElements"], lambda a: {"indices": Index(a.data.shape[a.axis], wraps=True)}),
    **dict.fromkeys(["Scatter", "ScatterElements"], _scatter),
    "GatherND": lambda a: _coordinates(a, distinct=False),
    "ScatterND": lambda a: _coordinates(a, distinct=getattr(a, "reduction", "none") == "none"),
    "OneHot": lambda a: {"indices": Index(int(a.depth.values[0]), wraps=True)} if a.depth.values else {},
    "MaxUnpool": lambda a: {"I": DistinctIndex(a.X.numel)},
    "TensorScatter": lambda a: {"write_indices": Index(a.past_cache.shape[a.axis] - a.update.shape[a.axis] + 1)},
    "NegativeLogLikelihoodLoss": _classes("target", "input"),
    "SoftmaxCrossEntropyLoss": _classes("labels", "scores"),
    "ReverseSequence": lambda a: {"sequence_lens": Between(1, a.input.shape[a.time_axis])},
    "RoiAlign": lambda a: {"batch_indices": Index(a.X.shape[0]), "rois": Between(0, min(a.X.shape[2:]) - 1)},
    "RotaryEmbedding": lambda a: {"position_ids": Index(a.cos_cache.shape[0])},
    **dict.fromkeys(["Div", "Mod"], _divisor),
    **dict.fromkeys(["Acos", "Asin", "Atanh"], _fixed(input=Between(-0.95, 0.95))),
    **dict.fromkeys(["Log", "Log1p", "Sqrt", "ReduceLogSum"], _fixed(input=Positive(), X=Positive(), data=Positive())),
    "Acosh": _fixed(input=Between(1.05, 9)),
    "Pow": lambda a: {"X": Positive()} | ({} if a.X.dtype.is_float else {"Y": Between(0, 2)}),
    "BitShift": _fixed(Y=Between(0, 7)),
    "BatchNormalization": _fixed(input_var=Positive(), var=Positive()),
    **dict.fromkeys(["RNN", "GRU", "LSTM"], _recurrent),
}


def _gathers_few(a: Named) -> bool:
    """The search estimates an output's size from the inputs' sizes, but here their ranks multiply it too."""
    return math.prod(a.data.shape) // max(a.data.shape[a.axis], 1) * math.prod(a.indices.shape) <= _MOST_GATHERED


_RULES = {
    "LayerNormalization": Rule(is_searchable=lambda a: math.prod(a.X.shape[a.axis :]) >= LEAST_NORMALISED),
    **dict.fromkeys(_EXACT.split(), Rule(accuracy=Accuracy.EXACT)),
    **dict.fromkeys(_SUMS.split(), Rule(accuracy=Accuracy.SUM)),
    **dict.fromkeys(_POINTWISE.split(), Rule(terms=lambda _: 1)),
    "Gather": Rule(accuracy=Accuracy.EXACT, is_searchable=_gathers_few),
    "Conv": Rule(accuracy=Accuracy.SUM, terms=lambda a: math.prod(a.W.shape[1:]), is_convolution=True),
    "ConvTranspose": Rule(accuracy=Accuracy.SUM, is_convolution=True),
    **{CONTRIB + name: rule for name, rule in contrib_rules.RULES.items()},
    **quantised_rules.RULES,
}


def rule_for(op_type: str) -> Rule:
    rule = replace(_RULES.get(op_type, Rule()), takes_any_strides=False)
    return replace(rule, values=_VALUES[op_type]) if op_type in _VALUES else rule
