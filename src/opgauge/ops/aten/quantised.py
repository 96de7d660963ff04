"""Rules for matrix products of FP8, int8 and int4 values.

ATen has no float64 version of them. So each oracle dequantises the operands to float64, and multiplies those.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from opgauge.ops.domains import Between, Domain, Signed
from opgauge.ops.rule import Accuracy, Named, Rule
from opgauge.records.arguments import TensorSpec
from opgauge.records.errors import Unjudgeable

aten = torch.ops.aten

# A 4-bit weight q stands for (q - 8) * scale + zero.
INT4_MIDDLE = 8
# The elements that ATen's int8 product loads at once on a CPU.
VECTOR = 16
# Far from 1, so that a dropped scale shows, and close enough together that one tolerance suits every row.
_SCALES = Between(1 / 8, 1 / 2)
# An int8 weight is up to 128 times its scale.
_INT8_SCALES = Between(1 / 256, 1 / 64)


def _every_value(spec: TensorSpec) -> Domain:
    """Gives the whole range of an integer dtype, with its two ends planted."""
    dtype = getattr(torch, spec.dtype.torch_name)
    if spec.dtype.is_float or dtype is torch.bool:
        return Signed()
    limits = torch.iinfo(dtype)
    return Between(limits.min, limits.max, planted=(limits.min, limits.max))


def _scaled_values(a: Named) -> dict[str, Domain]:
    is_by_row = (a.scale_a.shape, a.scale_b.shape) == ((*a.self.shape[:1], 1), (1, *a.mat2.shape[1:]))
    if not (is_by_row or a.scale_a.numel == a.scale_b.numel == 1):
        raise Unjudgeable("only one scale for each tensor, or one for each row and column, can be judged")
    # PyTorch's devices do not agree on what the output's scale does, unless it is 1.
    if a.scale_result is not None and set(a.scale_result.values or ()) - {1}:
        raise Unjudgeable("`scale_result` can be judged only where it is 1")
    return {"scale_a": _SCALES, "scale_b": _SCALES, "scale_result": Between(1, 1)}


def _scaled_product(
    left: Tensor, right: Tensor, scale_a: Tensor, scale_b: Tensor, bias: Tensor | None = None, *_: Any, **__: Any
) -> Tensor:
    product = (left @ right) * scale_a.reshape(-1, 1) * scale_b.reshape(1, -1)
    return product if bias is None else product + bias


def _integer_product(left: Tensor, right: Tensor) -> Tensor:
    """Multiplies in float64, which is exact for these integers, since a GPU has no matrix product in int64."""
    return (left.double() @ right.double()).long()


def _int8_values(a: Named) -> dict[str, Domain]:
    return {"mat2": _every_value(a.mat2), "scales": _INT8_SCALES}


def _require_aligned_rows(a: Named) -> None:
    """On a CPU, ATen reads whole aligned vectors of bfloat16 without checking that the rows are made of them."""
    if a.self.is_cpu and a.self.dtype is torch.bfloat16:
        for each in (a.self, a.mat2):
            if each.data_ptr() % (VECTOR * each.element_size()) or any(
                size % VECTOR for size in (*each.shape[1:], *each.stride()[:1])
            ):
                raise Unjudgeable(f"on a CPU, ATen crashes unless each row is made of aligned blocks of {VECTOR}")


def _int8_product(x: Tensor, weight: Tensor, scales: Tensor) -> Tensor:
    return x @ weight.double().T * scales


def _int4_values(a: Named) -> dict[str, Domain]:
    """Refuses shapes that do not fit together, since ATen would read past the tensors' ends."""
    shape, depth = a.qScaleAndZeros.shape, math.prod(a.self.shape[1:])
    nibbles = 2 * a.mat2.numel * a.mat2.dtype.itemsize
    if len(shape) != 3 or shape[0] * a.qGroupSize != depth or shape[1] * depth != nibbles:
        raise Unjudgeable("the shapes of `self`, `mat2` and `qScaleAndZeros` do not fit together")
    return {"mat2": _every_value(a.mat2), "qScaleAndZeros": _SCALES}


def _nibbles(packed: Tensor) -> Tensor:
    octets = packed.contiguous().view(torch.uint8).flatten()
    return torch.stack([octets & 15, octets >> 4], 1).flatten()


def _pack_for_cpu(weight: Tensor, like: Tensor) -> Tensor:
    packed: Tensor = aten._convert_weight_to_int4pack_for_cpu(weight.int(), 1)
    return packed


def _pack_for_cuda(weight: Tensor, like: Tensor) -> Tensor:
    pairs = (weight[:, ::2] << 4 | weight[:, 1::2]).to(torch.uint8)
    packed: Tensor = aten._convert_weight_to_int4pack(pairs, 2 * like.shape[-1])
    return packed


Pack = Callable[[Tensor, Tensor], Tensor]


def _unpacked(packed: Tensor, rows: int, depth: int, pack: Pack) -> Tensor:
    """Returns the matrix of 4-bit weights from which `pack` would make `packed`.

    The layout is PyTorch's private matter, and on a CPU it depends on the instruction set. So this finds where each
    weight goes by packing the weights' positions, one hexadecimal digit at a time.
    """
    positions = torch.arange(rows * depth, device=packed.device)
    sources = torch.zeros_like(positions)
    for shift in range(0, (rows * depth - 1).bit_length(), 4):
        sources |= _nibbles(pack((positions >> shift & 15).view(rows, depth), packed)).long() << shift
    nibbles = _nibbles(packed)
    return torch.empty_like(nibbles).index_put_((sources,), nibbles).view(rows, depth)


def _int4_rule(pack: Pack) -> Rule:
    def product(steps_to_sum: Callable[[Tensor], Tensor]) -> Callable[..., Tensor]:
        def multiply(x: Tensor, packed: Tensor, group: int, scales_and_zeros: Tensor) -> Tensor:
            groups, rows, _ = scales_and_zeros.shape
            steps = _unpacked(packed, rows, groups * group, pack).view(rows, groups, group).double() - INT4_MIDDLE
            scales, zeros = scales_and_zeros.permute(2, 1, 0)[..., None]
            weight: Tensor = steps_to_sum(steps) * scales + zeros
            return x @ weight.flatten(1).T

        return multiply

    return Rule(
        accuracy=Accuracy.SUM,
        values=_int4_values,
        terms=_depth,
        oracle=lambda _: product(lambda steps: steps),
        magnitude=product(torch.abs),
    )


def _depth(a: Named) -> int:
    return int(a.self.shape[-1])


RULES = {
    "_scaled_mm": Rule(accuracy=Accuracy.SUM, values=_scaled_values, terms=_depth, oracle=lambda _: _scaled_product),
    "_int_mm": Rule(
        values=lambda a: {"self": _every_value(a.self), "mat2": _every_value(a.mat2)}, oracle=lambda _: _integer_product
    ),
    "_weight_int8pack_mm": Rule(
        accuracy=Accuracy.SUM,
        values=_int8_values,
        require_safe=_require_aligned_rows,
        terms=_depth,
        oracle=lambda _: _int8_product,
        magnitude=lambda x, weight, scales: _int8_product(x, weight.double().abs(), scales),
    ),
    "_weight_int4pack_mm_for_cpu": _int4_rule(_pack_for_cpu),
    "_weight_int4pack_mm": _int4_rule(_pack_for_cuda),
}
