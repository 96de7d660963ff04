"""Generators of calls of ONNX Runtime's contrib operators. Each takes a Draw, `d`."""

from functools import partial

from onnx_calls import draw, standard
from opgauge.records.arguments import CONTRIB

generates = partial(draw.generates, domain=CONTRIB)

generates("SimplifiedLayerNormalization")(standard.layer_norm)
generates("DequantizeLinear QuantizeLinear")(standard.quantise)


@generates("BiasGelu FastGelu Gelu QuickGelu")
def activation(d):
    bias = d.tensor((shape := d.shape())[-1:])
    return d.call(d.tensor(shape), B=bias, bias=d.maybe(bias), alpha=d.maybe(1.0))


@generates("SkipLayerNormalization SkipSimplifiedLayerNormalization")
def skip_norm(d):
    shape = [*d.ints(2, 1, 3), d.randint(5, 40)]
    skip, vector = d.tensor(d.one(shape, shape[1:], [1, *shape[1:]])), d.tensor(shape[2:])
    options = {"beta": d.maybe(vector), "bias": d.maybe(vector), "epsilon": d.maybe(0.1)}
    return d.call(d.tensor(shape), skip, vector, outputs=d.maybe(4), **options)


@generates("EmbedLayerNormalization")
def embed_layer_norm(d):
    ids, has_segments = d.tensor(d.ints(2, 1, 5), "i32"), d.flag()
    words, positions, segments, vector = (d.tensor([*rows, 12], "f32") for rows in ([9], [7], [2], []))
    inputs = ids, ids if has_segments else None, words, positions, segments if has_segments else None, vector, vector
    return d.call(*inputs, d.maybe(ids), d.maybe(ids), epsilon=d.maybe(0.1), outputs=d.one(2, 3))


@generates("FusedMatMul")
def fused_matmul(d):
    (m, k, n), batch = d.ints(3, 1, 9), d.shape(0, 2)
    flags = {name: d.flag() for name in ("transA", "transB", *(["transBatchA", "transBatchB"] if batch else []))}

    def operand(side, rows, columns):
        rows, columns = (columns, rows) if flags[f"trans{side}"] else (rows, columns)
        return d.tensor([rows, *batch, columns] if flags.get(f"transBatch{side}") else [*batch, rows, columns])

    return d.call(operand("A", m, k), operand("B", k, n), alpha=d.maybe(0.125, -2.0), **flags)


@generates("FusedGemm")
def fused_gemm(d):
    name, *numbers = d.one(["Relu"], ["Tanh"], ["Sigmoid"], ["Softplus"], ["LeakyRelu", 0.1], ["HardSigmoid", 0.2, 0.5])
    return standard.gemm(
        d, activation=name, **dict(zip(("activation_alpha", "activation_beta"), numbers, strict=False))
    )


@generates("FusedConv")
def fused_conv(d):
    name, *numbers = d.one(["Relu"], ["Sigmoid"], ["LeakyRelu", 0.1], ["Clip", 0.0, 6.0], ["HardSigmoid", 0.2, 0.5])
    return standard.conv(d, activation=name, activation_params=numbers or None)


@generates("MatMulNBits")
def matmul_nbits(d):
    k, n, bits, block = d.one(16, 40, 64, 96), d.randint(1, 9), d.one(2, 4, 4, 8), d.one(16, 32, 64)
    blocks = -(-k // block)
    packed, unpacked = d.tensor([n, -(-blocks * bits // 8)], "u8"), d.tensor([n, blocks])
    return d.call(
        d.tensor([*d.shape(1, 2), k]),
        d.tensor([n, blocks, block * bits // 8], "u8"),
        d.tensor(d.one([n, blocks], [n * blocks])),
        d.maybe(packed, unpacked if bits == 4 else None),
        bias=d.maybe(d.tensor([n])),
        K=k,
        N=n,
        bits=bits,
        block_size=block,
        accuracy_level=d.maybe(1, 4),
    )


@generates("GatherBlockQuantized")
def gather_block_quantized(d):
    bits, block, blocks = d.one(4, 8), d.one(16, 32), d.randint(1, 3)
    data, scales = d.tensor([7, blocks * block * bits // 8], "u8"), d.tensor([7, blocks], d.one("f32", "f16"))
    zeros = d.maybe(d.tensor([7, -(-blocks * bits // 8)], "u8"))
    return d.call(data, d.tensor(d.shape(1, 2), "i64"), scales, zeros, bits=bits, block_size=block)


@generates("DynamicQuantizeMatMul MatMulIntegerToFloat")
def integer_matmul(d):
    (m, k, n), weights = d.ints(3, 1, 20), d.one("u8", "i8")
    (a_scale, a_zero), (b_scale, b_zero) = d.quantisation("u8"), d.quantisation(weights, d.maybe(n))
    return d.call(
        d.tensor([*d.shape(0, 1), m, k], "f32" if d.op == "DynamicQuantizeMatMul" else "u8"),
        d.tensor([k, n], weights),
        a_scale=a_scale,
        b_scale=b_scale,
        a_zero_point=d.maybe(a_zero),
        b_zero_point=d.maybe(b_zero),
        bias=d.maybe(d.tensor([n], "f32")),
    )


@generates("QGemm")
def quantised_gemm(d):
    (m, k, n), flip_a, flip_b, weights = d.ints(3, 1, 20), d.flag(), d.flag(), d.one("u8", "i8")
    a = d.tensor([k, m] if flip_a else [m, k], "u8"), *d.quantisation("u8")
    b = d.tensor([n, k] if flip_b else [k, n], weights), *d.quantisation(weights, d.maybe(n))
    c, y = d.maybe(d.tensor(d.broadcasting_to([m, n]), "i32")), d.one((), d.quantisation("u8", scale=0.2))
    return d.call(*a, *b, c, *y, transA=flip_a, transB=flip_b, alpha=d.maybe(0.5))


@generates("QLinearAdd QLinearMul")
def quantised_binary(d):
    shape, dtype = d.shape(), d.one("u8", "i8")
    a, b = ((d.tensor(each, dtype), *d.quantisation(dtype)) for each in (shape, d.broadcasting_to(shape)))
    return d.call(*a, *b, *d.quantisation(dtype, scale=0.04))


@generates("QLinearAveragePool QLinearGlobalAveragePool QLinearLeakyRelu QLinearSigmoid QLinearSoftmax")
def quantised_unary(d):
    dtype = d.one("u8", "i8")
    inputs = d.tensor(d.ints(4, 3, 6), dtype), *d.quantisation(dtype), *d.quantisation(dtype, scale=0.01)
    if d.op == "QLinearSoftmax":
        # ONNX Runtime's quantiser always gives probabilities these, and its kernel relies on that.
        inputs = *inputs[:3], d.scalar(1 / 256, "f32"), d.scalar(0 if dtype == "u8" else -128, dtype)
    flags = {name: d.flag() for name in ("channels_last", "count_include_pad", "ceil_mode")}
    return d.call(*inputs, alpha=d.maybe(0.3), axis=d.maybe(1, 2), opset=d.one(11, 13), **flags, **d.window(2))


@generates("QLinearConcat")
def quantised_concat(d):
    shape, dtype = d.shape(), d.one("u8", "i8")
    parts = [each for _ in range(d.randint(2, 3)) for each in (d.tensor(shape, dtype), *d.quantisation(dtype))]
    return d.call(*d.quantisation(dtype), *parts, axis=d.axis(len(shape)))


@generates("DynamicQuantizeLSTM")
def quantised_lstm(d):
    (steps, batch, width, hidden), ways, dtype = d.ints(4, 2, 5), d.one(1, 2), d.one("u8", "i8")
    state = d.tensor([ways, batch, hidden])
    return d.call(
        d.tensor([steps, batch, width]),
        *(d.tensor([ways, size, 4 * hidden], dtype) for size in (width, hidden)),
        *(d.maybe(d.tensor([ways, 8 * hidden])), None, d.maybe(state), d.maybe(state), None),
        *(*d.quantisation(dtype, ways, 0.005), *d.quantisation(dtype, ways, 0.005)),
        hidden_size=hidden,
        direction="bidirectional" if ways == 2 else d.maybe("reverse"),
        outputs=3,
    )


@generates("RotaryEmbedding")
def rotary_embedding(d):
    (batch, heads, tokens), rotated = d.ints(3, 1, 3), d.maybe(4)
    x, cache = (
        d.tensor(d.one([batch, heads, tokens, 8], [batch, tokens, heads * 8])),
        d.tensor([9, (rotated or 8) // 2]),
    )
    options = {"num_heads": heads if rotated else d.maybe(heads), "rotary_embedding_dim": rotated}
    return d.call(x, d.tensor(d.one([1], [batch, tokens]), "i64"), cache, cache, interleaved=d.flag(), **options)


def _softmax_options(d):
    return {"unidirectional": d.flag(), "scale": d.maybe(0.25), "mask_filter_value": d.maybe(None, -3.0)}


@generates("Attention QAttention")
def attention(d):
    (batch, heads, tokens), past, is_quantised = d.ints(3, 1, 3), d.maybe(2), d.op == "QAttention"
    keys, floats = tokens + (past or 0), "f32" if is_quantised else d.dtype
    (x_scale, x_zero), (w_scale, w_zero) = d.quantisation("u8"), d.quantisation("i8", d.maybe(12 * heads), 0.005)
    return d.call(
        d.tensor([batch, tokens, 10], "u8" if is_quantised else None),
        d.tensor([10, 12 * heads], "i8" if is_quantised else None),
        d.tensor([12 * heads], floats),
        input_scale=x_scale,
        weight_scale=w_scale,
        input_zero_point=x_zero,
        weight_zero_point=w_zero,
        mask_index=d.maybe(
            *(d.tensor(each, "i32") for each in ([batch], [2 * batch], [batch, keys], [batch, tokens, keys]))
        ),
        past=past and d.tensor([2, batch, heads, past, 4], floats),
        attention_bias=None if past else d.maybe(d.tensor([d.one(1, batch), heads, tokens, keys], floats)),
        num_heads=heads,
        outputs=past,
        **_softmax_options(d),
    )


@generates("MultiHeadAttention")
def multi_head_attention(d):
    (batch, heads, tokens), past = d.ints(3, 1, 3), d.maybe(None, 3)
    new = tokens if past else d.one(tokens, 5)
    keys, cache = new + (past or 0), past and d.tensor([batch, heads, past, 4])
    key = d.tensor([batch, new, heads * 4] if past or d.flag() else [batch, heads, new, 4])
    return d.call(
        *(
            d.tensor([batch, tokens, heads * 4]),
            key,
            key,
            d.maybe(d.tensor([12 * heads])) if len(key.shape) == 3 else None,
        ),
        d.maybe(d.tensor([batch], "i32"), d.tensor([batch, keys], "i32")),
        *(d.maybe(d.tensor([d.one(1, batch), d.one(1, heads), tokens, keys])), cache, cache),
        num_heads=heads,
        outputs=past,
        **_softmax_options(d) | ({} if new == tokens else {"unidirectional": 0}),
    )


@generates("GroupQueryAttention")
def group_query_attention(d):
    (kv_heads, group), tokens, past = d.ints(2, 1, 3), d.one(1, 1, 4), d.one(0, 3, 6)
    # ONNX Runtime takes several new tokens after cached ones only for a single sequence.
    batch, heads, total = 1 if past and tokens > 1 else d.randint(1, 3), kv_heads * group, past + tokens
    lengths = [total - 1, *d.ints(batch - 1, 0, total - 1)]
    widths = d.one([heads, kv_heads, kv_heads], [heads + 2 * kv_heads, None, None])
    cache, angles = d.tensor([batch, kv_heads, d.one(past, 12), 16]), d.maybe(d.tensor([12, 8]))
    return d.call(
        *(width and d.tensor([batch, tokens, 16 * width]) for width in widths),
        *(cache, cache, d.tensor([batch], "i32", d.maybe(lengths)), d.scalar(total, "i32"), angles, angles),
        position_ids=angles and d.maybe(None, d.tensor([batch, tokens], "i64")),
        attention_bias=d.maybe(None, d.tensor([d.one(1, batch), d.one(1, heads), tokens, total])),
        head_sink=d.maybe(None, d.tensor([heads])),
        num_heads=heads,
        kv_num_heads=kv_heads,
        do_rotary=angles and 1,
        rotary_interleaved=d.flag(),
        scale=d.maybe(0.1),
        softcap=d.maybe(2.0),
        local_window_size=d.maybe(-1, 2),
        smooth_softmax=d.maybe(0, 1),
        outputs=3,
    )
