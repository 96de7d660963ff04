"""The calls on which the oracle and ONNX Runtime are known to disagree, each with what the specification says.

A condition gets the node's attributes by name, with their defaults, and the first input as `x`.
"""

from types import SimpleNamespace

from opgauge.ops.onnx.node import Node
from opgauge.records.arguments import Dtype

POOLS = "AveragePool LpPool MaxPool QLinearAveragePool"


def _is_same(a):
    return a.auto_pad.startswith("SAME")


def _is_dilated(a):
    return any(each > 1 for each in getattr(a, "dilations", None) or ())


def _skips_pixels(a):
    """Whether the windows of SAME end before the image does."""
    sizes = a.x.shape[1:-1] if getattr(a, "channels_last", 0) else a.x.shape[2:]
    windows = zip(sizes, a.kernel_shape, a.strides or (), strict=False)
    return any((size - 1) // stride * stride + taps < size for size, taps, stride in windows)


def _crops_to_the_same_size(a):
    if getattr(a, "coordinate_transformation_mode", "") != "tf_crop_and_resize":
        return False
    ratios = [wanted / size for wanted, size in zip(a.sizes.values[::-1], a.x.shape[::-1], strict=False)]
    choose = {"not_larger": min, "not_smaller": max}.get(getattr(a, "keep_aspect_ratio_policy", ""))
    return choose(ratios) == 1 if choose else set(ratios) == {1}


SETTLED = {
    "differs": [
        (
            POOLS,
            lambda a: _is_same(a) and _is_dilated(a),
            "SAME gives ceil(size / stride) outputs. ONNX Runtime pads as if the window were not dilated.",
        ),
        (
            POOLS,
            lambda a: _is_same(a) and _skips_pixels(a),
            "SAME's formula gives a negative padding, whose meaning is not specified. ONNX Runtime crops the image.",
        ),
        (
            POOLS,
            lambda a: a.auto_pad == "VALID" and getattr(a, "ceil_mode", 0),
            "VALID gives the same size with and without `ceil_mode`. ONNX Runtime adds a partial window.",
        ),
        (
            "QLinearAveragePool",
            lambda a: a.ceil_mode and a.count_include_pad,
            "What `ceil_mode` adds is no padding. ONNX Runtime counts it here, but not in AveragePool.",
        ),
        (
            "ConvTranspose",
            _is_same,
            "SAME gives size * stride outputs. ONNX Runtime gives fewer if the window is shorter than the stride.",
        ),
        (
            "Attention",
            lambda a: a.is_causal and a.past_key and a.K.shape[-2] != a.x.shape[-2],
            "Query i sees the keys up to i + the cached ones. ONNX Runtime lets a lone query see every key.",
        ),
        ("NonZero", lambda a: a.x.shape == (), "A scalar gives the shape (0, N). ONNX Runtime gives (1, N)."),
        (
            "Resize",
            lambda a: a.opset == 10 and a.mode == "nearest" and min(a.scales.values) < 1,
            "Opset 10 does not say which pixel is nearest. When it shrinks, ONNX Runtime rounds up.",
        ),
        (
            "Resize",
            _crops_to_the_same_size,
            "The region is stretched to the output's size. If that is the input's, ONNX Runtime copies the input.",
        ),
        (
            "Resize Upsample",
            lambda a: a.mode != "nearest" and not a.x.dtype.is_float,
            "The rounding of interpolated integers is not specified. ONNX Runtime truncates.",
        ),
    ],
    "no oracle": [
        (
            "ReduceLogSum ReduceLogSumExp",
            lambda a: not a.x.dtype.is_float,
            "The rounding of a logarithm to an integer is not specified.",
        ),
        (
            "Resize",
            lambda a: (
                a.opset == 11
                and "for_nn" in a.coordinate_transformation_mode
                and (a.mode, a.nearest_mode) != ("nearest", "floor")
            ),
            "Only opset 11 has this mode. The oracle covers it only with `nearest` and `floor`, as TensorFlow uses it.",
        ),
    ],
    "imprecise": [
        (
            "Attention FastGelu Gelu GroupNormalization Shrink",
            lambda a: a.x.dtype is Dtype.f64,
            "ONNX Runtime rounds a step or a constant to float32.",
        ),
        ("GridSample Resize RoiAlign", lambda _: True, "ONNX Runtime computes its coordinates in float32."),
        ("DFT STFT", lambda _: True, "ONNX Runtime's fast transform rounds more than a plain sum."),
        (
            "BiasGelu FastGelu FusedConv FusedGemm GRU Gelu LRN LSTM Mish QuickGelu RNN Sigmoid Swish Tanh",
            lambda a: a.x.dtype is not Dtype.f16,
            "ONNX Runtime approximates erf, tanh, the sigmoid or a power, or rounds a sum before its activation.",
        ),
    ],
}


def settlement(op, arguments, verdict):
    """Returns what explains this verdict on this call, or None."""
    node = Node(op, arguments)
    named = node.defaults | node.attributes | dict(zip(node.parameters, node.inputs, strict=False))
    a = SimpleNamespace(**{"opset": node.schema.since_version, **named, "x": node.inputs[0]})
    found = (text for ops, applies, text in SETTLED.get(verdict, ()) if node.op_type in ops.split() and applies(a))
    return next(found, None)
