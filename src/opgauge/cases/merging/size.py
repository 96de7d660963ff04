"""This module works out an output's size for the few operators whose output dwarfs their inputs."""

import math

from opgauge.records.argument_text import parse_arguments
from opgauge.records.arguments import Dtype, TensorSpec


def stated_output_bytes(op: str, args: str) -> int:
    if not op.startswith(("aten.embedding", "aten.new_")):
        return 0
    arguments = parse_arguments(args)
    match op, arguments.positional:
        case "aten.embedding.default", [TensorSpec(shape=[_, width]) as weight, TensorSpec() as indices, *_]:
            return indices.numel * width * weight.dtype.itemsize
        case "aten.embedding_dense_backward.default", [
            TensorSpec(shape=[*_, width]) as grad,
            _,
            int(rows),
            *_,
        ]:
            return rows * width * grad.dtype.itemsize
        case _, [TensorSpec() as like, [*size], *_] if op.startswith("aten.new_"):
            dtype = arguments.keyword.get("dtype")
            if all(isinstance(extent, int) for extent in size):
                return int(math.prod(size)) * (dtype if isinstance(dtype, Dtype) else like.dtype).itemsize
    return 0
