"""A pattern is the way in which a kind of operator is spread over a GPU's threads, such as one workgroup to a row.

Each has a shader in `templates/wgsl`, which is a right kernel for the simplest operator of its kind. The shader reads
the buffers `a` and `b`, writes `result`, and gets its sizes as `params`.
"""

import re
from pathlib import Path
from typing import NamedTuple


class Pattern(NamedTuple):
    """A shader and its plan. The formulas are Python, over the buffers' `shape` and `size`."""

    name: str
    operands: tuple[str, ...]
    sizes: dict[str, str]
    # The result's shape for the operator that the shader implements as it stands.
    shape: str
    workgroups: str = "(count + 255) // 256"

    @property
    def shader(self) -> str:
        return (Path(__file__).parent / "templates" / "wgsl" / f"{self.name}.wgsl").read_text()


_COUNT = {"count": "result.size"}
_IMAGE = {"height": "a.shape[-2]", "width": "a.shape[-1]"}

FILL = Pattern("fill", (), _COUNT, "[1]")
ELEMENTWISE = Pattern("elementwise", ("a",), _COUNT, "a.shape")
BROADCAST = Pattern(
    "broadcast",
    ("a", "b"),
    _COUNT | {"aCount": "a.size", "bCount": "b.size"},
    "a.shape if a.size >= b.size else b.shape",
)
GATHER = Pattern("gather", ("a",), _COUNT | {"width": "result.shape[-1]"}, "a.shape")
REDUCTION = Pattern(
    "reduction", ("a",), {"rowCount": "result.size", "width": "a.shape[-1]"}, "[*a.shape[:-1], 1]", "rowCount"
)
NORMALISATION = Pattern(
    "normalisation", ("a",), {"width": "a.shape[-1]", "rowCount": "a.size // max(width, 1)"}, "a.shape", "rowCount"
)
SCAN = Pattern(
    "scan", ("a",), {"steps": "a.shape[0]", "lanes": "a.size // max(steps, 1)"}, "a.shape", "(lanes + 255) // 256"
)
PRODUCT = Pattern(
    "product",
    ("a", "b"),
    {"m": "a.shape[-2]", "k": "a.shape[-1]", "n": "b.shape[-1]"}
    | {"aBatches": "max(a.size // max(m * k, 1), 1)", "bBatches": "max(b.size // max(k * n, 1), 1)"},
    "[*max(a.shape, b.shape, key=len)[:-2], a.shape[-2], b.shape[-1]]",
    "max(aBatches, bBatches) * ((m + 15) // 16) * ((n + 15) // 16)",
)
CONVOLUTION = Pattern(
    "convolution",
    ("a", "b"),
    _COUNT
    | _IMAGE
    | {"channels": "a.shape[1]", "filters": "b.shape[0]", "windowHeight": "b.shape[-2]", "windowWidth": "b.shape[-1]"},
    "[a.shape[0], b.shape[0], a.shape[-2] - b.shape[-2] + 1, a.shape[-1] - b.shape[-1] + 1]",
)
POOLING = Pattern(
    "pooling",
    ("a",),
    _COUNT | _IMAGE | {"down": "result.shape[-2]", "across": "result.shape[-1]"},
    "[*a.shape[:-2], a.shape[-2] // 2, a.shape[-1] // 2]",
)

_UNARY = """
    Abs Acosh? Asinh? Atanh? BitwiseNot Cast CastLike Ceil Celu Clip Cosh? Dropout Elu Erf Exp Floor (Fast|Quick)?Gelu
    Hard(Sigmoid|Swish) Identity IsInf IsNaN (Leaky|Thresholded)?Relu Log Mish Neg Not Reciprocal Round Selu Shrink
    Sigmoid Sign Sinh? Softplus Softsign Sqrt Swish Tanh? (Deq|Q)uantizeLinear BatchNormalization
"""
_BINARY = """
    Add And Bias(Add|Gelu) BitShift Bitwise(And|Or|Xor) Div Equal (Greater|Less)(OrEqual)? Max Mean Min Mod Mul Or Pow
    PRelu Sub Sum Where Xor
"""
# The first match counts. ONNX's names start with a capital, and ATen's do not.
_BY_NAME = [
    (ELEMENTWISE, "|".join(_UNARY.split())),
    (BROADCAST, "|".join(_BINARY.split())),
    (PRODUCT, r".*(MatMul|Gemm|Attention|attention).*|Einsum|(add|b|badd|addb|scaled_|grouped_)?mm|matmul|linear"),
    (CONVOLUTION, r".*Conv(Transpose|Integer)?|convolution|conv[123]d"),
    (REDUCTION, r"Reduce.*|ArgM(ax|in)|Global.*Pool|(a|arg)?(max|min)|sum|mean|prod|logsumexp|var|std|any|all"),
    (POOLING, r".*Pool|.*pool[123]d(_with_indices)?"),
    (NORMALISATION, r".*(Softmax|Hardmax|Normalization|softmax|(layer|rms|group)_norm)"),
    (SCAN, r"Scan|Cum(Sum|Prod)|cum(sum|prod)"),
    (FILL, r"Constant(OfShape)?|EyeLike|Range|new_(zeros|ones|full)|(zeros|ones|full)_like"),
]


def pattern_for(op: str, tensors: int, *, is_pointwise: bool = False) -> Pattern:
    """The pattern that suits an operator with this many tensor inputs. Any operator can be written as a gather."""
    name = op.split(".")[1].strip("_") if op.startswith("aten.") else op.rpartition(".")[2]
    named = [pattern for pattern, names in _BY_NAME if re.fullmatch(names, name)][:1]
    usual = [BROADCAST, ELEMENTWISE] if is_pointwise or named == [BROADCAST] else [GATHER]
    return next(each for each in [*named, *usual, FILL] if len(each.operands) <= tensors)
