"""How a package of Hugging Face's keeps each dtype in a buffer. WGSL has no integers narrower than 32 bits."""

from typing import NamedTuple


class Storage(NamedTuple):
    """One dtype in a buffer: its WGSL type, the dtype that has those bytes, and its number in ONNX."""

    scalar: str
    kept_as: str
    itemsize: int
    onnx_code: int


STORAGE = {
    "float32": Storage("f32", "float32", 4, 1),
    "float16": Storage("f16", "float16", 2, 10),
    "int32": Storage("i32", "int32", 4, 6),
    "uint32": Storage("u32", "uint32", 4, 12),
    "int64": Storage("vec2<u32>", "int64", 8, 7),
    "int8": Storage("i32", "int32", 4, 3),
    "int16": Storage("i32", "int32", 4, 5),
    "uint8": Storage("u32", "uint32", 4, 2),
    "bool": Storage("u32", "uint32", 4, 9),
}


def storage_named(name: object) -> str:
    """The dtype that goes by this name, or by this WGSL type. Raises ValueError if there is none."""
    for dtype, storage in STORAGE.items() if isinstance(name, str) else ():
        if name in (dtype, storage.scalar):
            return dtype
    raise ValueError(f"expected one of the dtypes {', '.join(STORAGE)}")
