"""This module reads a case's shapes and dtypes from its canonical text, which is much quicker than parsing it."""

import re

# A quoted string is matched first, so that nothing inside one is taken for a tensor.
_TENSOR = re.compile(r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|T\(\[([\d, ]*)\], (\w+)""")


def tensors_of(args: str) -> list[tuple[list[int], str]]:
    found = _TENSOR.findall(args)
    return [([int(size) for size in shape.split(",") if size], dtype) for shape, dtype in found if dtype]
