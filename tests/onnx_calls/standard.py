"""Generators of calls of the standard operators. Each takes a Draw, `d`."""

import math

from onnx_calls.draw import generates


@generates("""
    Abs Acos Acosh Asin Asinh Atan Atanh BitwiseNot Ceil Celu Cos Cosh Dropout Elu Erf Exp Floor Gelu HardSigmoid
    HardSwish Identity IsInf IsNaN LeakyRelu Log Mish Neg NonZero Not Reciprocal Relu Round Selu Shrink Sigmoid Sign Sin
    Sinh Size Softplus Softsign Sqrt Swish Tan Tanh ThresholdedRelu
""")
def unary(d):
    numbers = {name: d.maybe(0.3, 1.5) for name in ("alpha", "beta", "gamma", "lambd", "bias")}
    return d.call(d.tensor(d.shape(0)), approximate=d.maybe("none", "tanh"), detect_negative=d.flag(), **numbers)


@generates("""
    Add And BitShift BitwiseAnd BitwiseOr BitwiseXor Div Equal Greater GreaterOrEqual Less LessOrEqual Mod Mul Or Pow
    PRelu Sub Xor
""")
def binary(d):
    shapes = [shape := d.shape(0), d.broadcasting_to(shape)]
    shapes = shapes if d.op == "PRelu" else d.sample(shapes, 2)
    return d.call(*map(d.tensor, shapes), fmod=1 if "f" in d.dtype else d.flag(), direction=d.one("LEFT", "RIGHT"))


@generates("Max Mean Min Sum")
def variadic(d):
    shape = d.shape()
    return d.call(*(d.tensor(d.broadcasting_to(shape) if d.opset >= 8 else shape) for _ in range(d.randint(1, 3))))


@generates("Where")
def where(d):
    shape = d.shape()
    return d.call(*(d.tensor(d.broadcasting_to(shape), dtype) for dtype in ("b8", *[d.one("f32", "i64")] * 2)))


@generates("Clip")
def clip(d):
    limits = {"min": d.maybe(0, 1), "max": d.maybe(0, 2)}
    given = {name: each if each is None or d.opset < 11 else d.scalar(each) for name, each in limits.items()}
    return d.call(d.tensor(d.shape()), **given)


@generates("Cast")
def cast(d):
    return d.call(d.tensor(d.shape()), to=d.one(1, 6, 7, 9, 10, 11))


@generates("""
    ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum ReduceSumSquare
""")
def reduction(d):
    shape = d.shape(1, 3)
    axes = d.maybe(d.axes(len(shape)), d.axes(len(shape)))
    return d.call(d.tensor(shape), axes=axes, keepdims=d.flag(), noop_with_empty_axes=d.flag())


@generates("ArgMax ArgMin Flatten Hardmax LogSoftmax LpNormalization Softmax")
def along_an_axis(d):
    shape = d.shape(2)
    options = {"keepdims": d.flag(), "select_last_index": d.flag(), "p": d.maybe(1, 2)}
    return d.call(d.tensor(shape), axis=d.maybe(*[d.axis(len(shape))] * 2), **options)


@generates("CumProd CumSum")
def cumulative(d):
    return d.call(d.tensor(shape := d.shape()), axis=d.axis(len(shape)), exclusive=d.flag(), reverse=d.flag())


@generates("TopK")
def top_k(d):
    axis = d.axis(len(shape := d.shape()))
    k = d.randint(1, shape[axis])
    return d.call(d.tensor(shape), k=k, K=[k], axis=axis, largest=d.flag())


@generates("Unique")
def unique(d):
    shape = d.shape(1, 3)
    return d.call(d.tensor(shape), axis=d.maybe(d.axis(len(shape))), sorted=d.flag(), outputs=d.randint(1, 4))


@generates("MatMul")
def matmul(d):
    (m, k, n), batch = d.ints(3, 1, 9), d.shape(0, 2)
    a, b = [*d.broadcasting_to(batch), m, k], [*d.broadcasting_to(batch), k, n]
    return d.call(d.tensor(d.one(a, a, [k])), d.tensor(d.one(b, b, [k])))


@generates("Gemm")
def gemm(d, **more):
    (m, k, n), flip_a, flip_b = d.ints(3, 1, 9), d.flag(), d.flag()
    c = d.tensor(d.broadcasting_to([m, n]))
    operands = d.tensor([k, m] if flip_a else [m, k]), d.tensor([n, k] if flip_b else [k, n])
    scales = {"alpha": d.maybe(0.5, -2.0), "beta": d.maybe(0.0, 0.3)}
    return d.call(*operands, c if d.opset < 11 else d.maybe(c), transA=flip_a, transB=flip_b, **scales, **more)


@generates("Einsum")
def einsum(d):
    equation = d.one("ij,jk->ik", "bij,bkj->bik", "ij->ji", "ii->i", "ij,ij", "...ij,...jk", "ij,jk,kl->il", "ij->")
    sizes, terms = dict(zip("bijkl.", d.ints(6, 1, 5), strict=True)), equation.partition("->")[0].replace("...", ".")
    return d.call(*(d.tensor(map(sizes.get, term)) for term in terms.split(",")), equation=equation)


def convolution(d, dtypes=(None, None)):
    """Returns the input, the weights and the attributes."""
    rank, group, (ins, outs) = d.randint(1, 3), d.one(1, 1, 2, 3), d.ints(2, 1, 3)
    window = d.window(rank)
    channels = [ins * group, outs] if d.op == "ConvTranspose" else [outs * group, ins]
    x = d.tensor([d.randint(1, 2), ins * group, *d.ints(rank, 5, 8)], dtypes[0])
    return x, d.tensor([*channels, *window["kernel_shape"]], dtypes[1]), window | {"group": group}


@generates("Conv")
def conv(d, **more):
    x, w, attributes = convolution(d)
    return d.call(x, w, d.maybe(d.tensor(w.shape[:1])), **attributes, **more)


@generates("ConvTranspose")
def conv_transpose(d):
    x, w, attributes = convolution(d)
    strides = attributes["strides"] or [1] * len(x.shape[2:])
    sizes = [size * stride - d.one(0, 1) for size, stride in zip(x.shape[2:], strides, strict=True)]
    extra = d.one({}, {"output_padding": list(map(d.randrange, strides))}, {"output_shape": sizes, "pads": None})
    return d.call(x, w, d.maybe(d.tensor([w.shape[1] * attributes["group"]])), **attributes | extra)


@generates("AveragePool GlobalAveragePool GlobalLpPool GlobalMaxPool LpPool MaxPool")
def pool(d):
    rank = d.randint(1, 3)
    flags = {name: d.flag() for name in ("ceil_mode", "count_include_pad", "storage_order")}
    x = d.tensor([*d.ints(2, 1, 2), *d.ints(rank, 5, 9)])
    return d.call(x, p=d.maybe(1, 3), outputs=d.maybe(2), **d.window(rank), **flags)


@generates("MaxUnpool")
def max_unpool(d):
    shape, kernel = d.ints(4, 1, 3), d.ints(2, 2, 3)
    return d.call(d.tensor(shape), d.tensor(shape, "i64"), kernel_shape=kernel, strides=d.maybe(kernel))


@generates("BatchNormalization InstanceNormalization")
def channel_norm(d):
    shape, is_training = [*d.ints(2, 2, 4), *d.ints(d.randint(1, 3), 3, 5)], d.has("training_mode") and d.flag()
    vectors = [d.tensor(shape[1:2])] * (len(d.schema.inputs) - 1)
    training = {"training_mode": 1, "outputs": 3} if is_training else {}
    return d.call(d.tensor(shape), *vectors, epsilon=d.maybe(0.1), momentum=d.maybe(0.5), **training)


@generates("LayerNormalization RMSNormalization")
def layer_norm(d):
    axis = d.axis(len(shape := [*d.shape(0, 3), d.randint(5, 9)]))
    weight = d.tensor(shape[axis:])
    return d.call(d.tensor(shape), weight, B=d.maybe(weight), axis=axis, epsilon=d.maybe(0.1), outputs=d.maybe(3))


@generates("GroupNormalization")
def group_norm(d):
    groups = d.randint(1, 3)
    shape = [2, groups * d.randint(1, 3), *d.ints(d.randint(1, 2), 4, 6)]
    weight = d.tensor([groups if d.opset < 21 else shape[1]])
    return d.call(d.tensor(shape), weight, weight, num_groups=groups, epsilon=d.maybe(0.1))


@generates("LRN MeanVarianceNormalization")
def local_norm(d):
    numbers = {name: d.maybe(0.5, 2.0) for name in ("alpha", "beta", "bias")}
    return d.call(d.tensor(d.ints(4, 3, 6)), size=d.one(1, 3, 5), axes=d.maybe([2, 3], [1, 2, 3]), **numbers)


@generates("Concat")
def concat(d):
    axis = d.axis(len(shape := d.shape()))
    shapes = [[d.randint(0, 4) if at == axis % len(shape) else size for at, size in enumerate(shape)] for _ in "abc"]
    return d.call(*map(d.tensor, shapes[: d.randint(1, 3)]), axis=axis)


@generates("Split")
def split(d):
    axis, parts, is_listed = d.axis(len(shape := d.shape())), d.ints(d.randint(1, 3), 1, 4), d.flag()
    uneven = d.opset >= 18 and d.randrange(len(parts))
    shape[axis] = sum(parts) if is_listed else 4 * len(parts) - uneven
    sizes = {"split": parts} if is_listed else {"num_outputs": len(parts)}
    return d.call(d.tensor(shape), axis=axis, outputs=len(parts), **sizes)


@generates("Slice")
def slicing(d):
    count = len(axes := d.axes(len(shape := d.shape())))
    starts, ends = ([d.one(d.randint(-7, 7), 0, 2**62, -(2**62)) for _ in axes] for _ in "se")
    steps = d.maybe([d.one(1, 2, -1, -2) for _ in range(count)])
    return d.call(d.tensor(shape), starts=starts, ends=ends, axes=d.maybe(axes, axes), steps=steps)


@generates("Pad")
def pad(d):
    shape, mode = (
        d.ints(d.randint(1, 4), 4, 6),
        d.maybe("constant", "reflect", "edge", "wrap" if d.opset >= 19 else None),
    )
    axes = d.maybe(d.axes(len(shape))) if d.has("axes") else None
    pads = d.ints(2 * len(axes or shape), d.one(0, 0, -1), 2)
    return d.call(
        d.tensor(shape), pads=pads, mode=mode, value=d.maybe(2.0), constant_value=d.maybe(d.scalar(1)), axes=axes
    )


@generates("Squeeze")
def squeeze(d):
    axes = d.axes(len(shape := d.shape()))
    for axis in axes:
        shape[axis] = 1
    return d.call(d.tensor(shape), axes=d.maybe(axes, axes))


@generates("Unsqueeze")
def unsqueeze(d):
    shape, count = d.shape(0, 3), d.randint(1, 3)
    return d.call(d.tensor(shape), axes=d.axes(len(shape) + count, count))


@generates("Reshape")
def reshape(d):
    shape = d.shape(2)
    return d.call(d.tensor(shape), shape=d.one([-1], [0, -1], [shape[-1], -1], [1, math.prod(shape)], shape[::-1]))


@generates("Shape Tile Transpose Trilu")
def rearranging(d):
    rank = len(shape := d.shape(2))
    options = {"perm": d.maybe(d.sample(range(rank), rank)), "repeats": d.ints(rank, 1, 3), "upper": d.flag()}
    return d.call(d.tensor(shape), **options, **{name: d.maybe(d.randint(-6, 6)) for name in ("k", "start", "end")})


@generates("Expand")
def expand(d):
    shape = d.shape()
    return d.call(d.tensor(d.broadcasting_to(shape)), shape=[d.one(size, 1) for size in shape])


@generates("DepthToSpace SpaceToDepth")
def blocks(d):
    size, (c, h, w) = d.randint(1, 3), d.ints(3, 1, 3)
    shape = [2, c * size**2, h, w] if d.op == "DepthToSpace" else [2, c, h * size, w * size]
    return d.call(d.tensor(shape), blocksize=size, mode=d.maybe("DCR", "CRD"))


@generates("EyeLike")
def eye_like(d):
    return d.call(d.tensor(d.shape(2, 2)), k=d.maybe(-1, 2), dtype=d.maybe(1, 7))


@generates("Range")
def arange(d):
    return d.call(*map(d.scalar, d.one((0, 9, 2), (7, -3, -3), (4, 4, 1), (5, 1, 1))))


@generates("Compress")
def compress(d):
    axis = d.maybe(d.axis(len(shape := d.shape())))
    return d.call(d.tensor(shape), d.tensor([d.randint(1, shape[axis or 0])], "b8"), axis=axis)


@generates("Gather")
def gather(d):
    return d.call(d.tensor(shape := d.shape()), d.tensor(d.shape(0, 2), d.one("i32", "i64")), axis=d.axis(len(shape)))


@generates("GatherElements Scatter ScatterElements")
def elements(d):
    axis, picked = d.axis(len(shape := d.shape())), [d.randint(1, size) for size in shape]
    reduction = d.maybe("add", "mul", *(["max", "min"] if d.opset >= 18 else []))
    return d.call(d.tensor(shape), d.tensor(picked, "i64"), updates=d.tensor(picked), axis=axis, reduction=reduction)


@generates("GatherND ScatterND")
def by_coordinates(d):
    shape, batch = d.ints(d.randint(2, 4), 3, 5), d.one(0, 1) if d.has("batch_dims") else 0
    depth, count = d.randint(1, len(shape) - batch), d.randint(1, 3)
    reduction = d.maybe("add", "mul", *(["max", "min"] if d.opset >= 18 else []))
    indices, updates = d.tensor([*shape[:batch], count, depth], "i64"), d.tensor([count, *shape[depth:]])
    return d.call(d.tensor(shape), indices, updates=updates, batch_dims=batch, reduction=reduction)


@generates("OneHot")
def one_hot(d):
    inputs = d.tensor(shape := d.shape(1, 3), "i64"), d.scalar(d.randint(1, 5), "i64"), d.tensor([2], "f32")
    return d.call(*inputs, axis=d.maybe(d.axis(len(shape) + 1)))


@generates("ReverseSequence")
def reverse_sequence(d):
    shape, batch = d.shape(2), d.one(0, 1)
    return d.call(d.tensor(shape), d.tensor([shape[batch]], "i64"), batch_axis=batch, time_axis=1 - batch)


@generates("Resize Upsample")
def resize(d):
    shape, is_old = [*d.ints(2, 1, 2), *d.ints(2, 3, 7)], d.opset < 11
    mode = d.maybe("nearest", "linear", "linear" if is_old else "cubic")
    scales = [1.0, 1.0, *(d.one(1.0, 1.5, 2.0, 3.0, *([0.5, 0.75] if d.op == "Resize" else [])) for _ in "hw")]
    sizes = None if is_old else d.maybe([*shape[:2], *d.ints(2, 1, 11)])
    transforms = ["half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric", "tf_crop_and_resize"]
    transforms += ["tf_half_pixel_for_nn"] * (d.opset == 11) + ["half_pixel_symmetric"] * (d.opset >= 19)
    transform, nothing = d.maybe(*transforms), d.tensor([0], "f32") if d.opset == 11 else None
    is_cropped, first = transform == "tf_crop_and_resize" and sizes, d.one(0, 2) if d.has("axes") else 0
    return d.call(
        d.tensor(shape),
        roi=[*[0.0, 0.0, 0.25, -0.125][first:], *[1.0, 1.0, 0.875, 0.75][first:]] if is_cropped else nothing,
        scales=nothing if sizes else scales[first:],
        sizes=sizes and sizes[first:],
        axes=[2, 3] if first else None,
        mode=mode,
        coordinate_transformation_mode=transform if is_cropped or transform != "tf_crop_and_resize" else None,
        nearest_mode=d.maybe("round_prefer_ceil", "floor", "ceil"),
        cubic_coeff_a=d.maybe(-0.5),
        exclude_outside=d.flag() if mode == "cubic" else None,
        extrapolation_value=d.maybe(5.0),
        antialias=d.maybe(0, 1) if mode in ("linear", "cubic") else None,
        keep_aspect_ratio_policy=d.maybe("not_larger", "not_smaller") if sizes and first else None,
    )


@generates("GridSample")
def grid_sample(d):
    mode = d.maybe("nearest", *(["bilinear", "bicubic"] if d.opset < 20 else ["linear", "cubic"]))
    x, grid = d.tensor([1, 2, *d.ints(2, 3, 5)]), d.tensor([1, *d.ints(2, 1, 4), 2], scale=0.8)
    return d.call(x, grid, mode=mode, padding_mode=d.maybe("border", "reflection"), align_corners=d.flag())


@generates("RoiAlign")
def roi_align(d):
    inputs = d.tensor([2, 2, 8, 8]), d.tensor([2, 4]), d.tensor([2], "i64")
    options = {"mode": d.maybe("max"), "coordinate_transformation_mode": d.maybe("half_pixel", "output_half_pixel")}
    return d.call(*inputs, output_height=2, sampling_ratio=d.maybe(2), spatial_scale=d.maybe(0.5), **options)


@generates("GRU LSTM RNN")
def recurrent(d):
    gates, direction = {"RNN": 1, "GRU": 3, "LSTM": 4}[d.op], d.maybe("forward", "reverse", "bidirectional")
    (steps, batch, width, hidden), ways = d.ints(4, 1, 4), 1 + (direction == "bidirectional")
    state, names = d.tensor([ways, batch, hidden]), {"RNN": 1, "GRU": 2, "LSTM": 3}[d.op] * ways
    activations = [d.one("Relu", "Tanh", "Sigmoid", "Softsign") for _ in range(names)]
    return d.call(
        d.tensor([steps, batch, width]),
        *(d.tensor([ways, gates * hidden, size]) for size in (width, hidden)),
        B=d.maybe(d.tensor([ways, 2 * gates * hidden])),
        sequence_lens=d.maybe(d.tensor([batch], "i32", d.ints(batch, 1, steps))),
        initial_h=d.maybe(state),
        initial_c=d.maybe(state),
        P=d.maybe(d.tensor([ways, 3 * hidden])),
        hidden_size=hidden,
        direction=direction,
        activations=d.maybe(None, activations),
        clip=d.maybe(None, 0.5),
        input_forget=d.maybe(0, 1),
        linear_before_reset=d.flag(),
        outputs=d.randint(1, 3),
    )


@generates("NegativeLogLikelihoodLoss SoftmaxCrossEntropyLoss")
def loss(d):
    shape = [d.randint(6, 9), d.randint(3, 5), *d.shape(0, 2)]
    inputs = d.tensor(shape), d.tensor([shape[0], *shape[2:]], "i64"), d.maybe(d.tensor(shape[1:2]))
    return d.call(*inputs, reduction=d.maybe("none", "sum"), ignore_index=d.maybe(1, -100), outputs=d.maybe(2))


@generates("Attention")
def attention(d):
    (batch, kv_heads, group), (queries, keys), past = d.ints(3, 1, 2), d.ints(2, 1, 4), d.maybe(3)
    ports = [(kv_heads * group, queries), (kv_heads, keys), (kv_heads, keys)]
    is_flat, cache = d.flag(), past and d.tensor([batch, kv_heads, past, 4])
    return d.call(
        *(d.tensor([batch, tokens, heads * 4] if is_flat else [batch, heads, tokens, 4]) for heads, tokens in ports),
        *(d.maybe(d.tensor([queries, keys + (past or 0)])), cache, cache),
        **({"q_num_heads": kv_heads * group, "kv_num_heads": kv_heads} if is_flat else {}),
        is_causal=d.flag(),
        scale=d.maybe(0.25),
        softcap=d.maybe(2.0),
        outputs=past,
    )


@generates("RotaryEmbedding")
def rotary_embedding(d):
    (batch, heads, tokens), rotated, has_ids = d.ints(3, 1, 3), d.maybe(4), d.flag()
    x = d.tensor(d.one([batch, heads, tokens, 8], [batch, tokens, heads * 8]))
    cache = d.tensor([*([9] if has_ids else [batch, tokens]), (rotated or 8) // 2])
    ids = d.tensor([batch, tokens], "i64") if has_ids else None
    return d.call(x, cache, cache, ids, interleaved=d.flag(), num_heads=heads, rotary_embedding_dim=rotated)


@generates("DFT")
def fourier(d):
    parts, inverse = d.one(1, 2), d.flag()
    options = {"inverse": inverse, "onesided": d.flag() if parts == 1 and not inverse else None}
    return d.call(d.tensor([2, *d.ints(2, 2, 8), parts]), dft_length=d.maybe(4, 9), axis=d.maybe(1, 2), **options)


@generates("STFT")
def short_time_fourier(d):
    length = d.one(4, 6, 8)
    frame = d.one({"window": d.tensor([length])}, {}) | {"frame_length": length, "frame_step": d.randint(1, 4)}
    return d.call(d.tensor([2, 21, 1]), onesided=d.flag(), **frame)


@generates("DequantizeLinear QuantizeLinear")
def quantise(d):
    dtype, axis = d.one("u8", "i8"), d.axis(len(shape := d.shape(2)))
    scale, zero = d.quantisation(dtype, d.maybe(shape[axis]) if d.has("axis") else None)
    x = d.tensor(shape, "f32" if d.op == "QuantizeLinear" else dtype)
    return d.call(x, scale, d.maybe(zero, zero), axis=axis if scale.shape else None)


@generates("DynamicQuantizeLinear")
def dynamic_quantise(d):
    return d.call(d.tensor(d.shape()))


@generates("MatMulInteger QLinearMatMul")
def quantised_matmul(d):
    (m, k, n), (first, second) = d.ints(3, 1, 20), d.one(("u8", "u8"), ("u8", "i8"), ("i8", "i8"))
    a = d.tensor([*d.shape(0, 1), m, k], first), *d.quantisation(first)
    b = d.tensor([k, n], second), *d.quantisation(second, d.maybe(n))
    if d.op == "MatMulInteger":
        return d.call(a[0], b[0], d.maybe(a[2]), d.maybe(b[2]))
    return d.call(*a, *b, *d.quantisation(first, scale=0.2))


@generates("ConvInteger QLinearConv")
def quantised_conv(d):
    first, second = d.one(("u8", "u8"), ("u8", "i8"), ("i8", "i8"))
    x, w, attributes = convolution(d, (first, second))
    of_x, of_w = d.quantisation(first), d.quantisation(second, d.maybe(w.shape[0]))
    if d.op == "ConvInteger":
        return d.call(x, w, d.maybe(of_x[1]), d.maybe(of_w[1]), **attributes)
    bias = d.maybe(d.tensor(w.shape[:1], "i32"))
    return d.call(x, *of_x, w, *of_w, *d.quantisation(first, scale=0.2), bias, **attributes)
