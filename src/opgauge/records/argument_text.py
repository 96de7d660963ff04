"""This module parses argument text, `((positional, ...), {keyword: value})`, and never evaluates it."""

import ast
import math
from typing import Any

from msgspec import structs

from opgauge.records.arguments import DTYPES, MAX_INTEGER, Arguments, Constant, Dtype, TensorSpec, contiguous_strides
from opgauge.records.distributions import PATTERNS, Distribution, checked_distribution

# The longest recorded text has 5,240 characters; ONNX's tests, which spell out values, reach 37,000.
MAX_CHARACTERS = 1_000_000
MAX_DEPTH = 16
MAX_RANK = 64
MAX_OFFSET = 2**16

_SHORT_DTYPES = {dtype.name: dtype for dtype in Dtype}
_NAMES: dict[str, Any] = {**_SHORT_DTYPES, "inf": math.inf, "nan": math.nan}
_CONSTANTS = frozenset(
    {"strided", "sparse_coo", "sparse_csr", "sparse_csc", "sparse_bsr", "sparse_bsc", "jagged"}
    | {"contiguous_format", "preserve_format", "channels_last", "channels_last_3d", "Generator"}
)
_TENSOR_FIELDS = ("shape", "dtype", "stride", "seed", "scale", "values", "offset", "fill", "dist")


def parse_arguments(text: str) -> Arguments:
    """Raises ValueError, with the cause, for anything but plain data."""
    match _syntax_tree(text):
        case ast.Tuple(elts=[ast.Tuple() | ast.List() as positional, ast.Dict() as keyword]):
            return Arguments(_value(positional, 0), _keywords(keyword))
        case ast.Tuple(elts=[_, ast.Dict()]):
            raise ValueError("the positional arguments must be a tuple: a single one needs a comma after it")
    raise ValueError("arguments must look like ((positional, ...), {keyword: value})")


def _syntax_tree(text: str) -> ast.expr:
    if len(text) > MAX_CHARACTERS:
        raise ValueError(f"the text has {len(text):,} characters; the limit is {MAX_CHARACTERS:,}")
    try:
        return ast.parse(text.strip(), mode="eval").body
    except SyntaxError as error:
        raise ValueError(f"cannot parse {_shorten(text)}: {error.msg}") from None
    except UnicodeEncodeError:
        raise ValueError(f"{_shorten(text)} is not valid text") from None
    except (RecursionError, MemoryError):
        raise ValueError("the text is nested too deeply") from None


def _not_allowed(node: ast.expr) -> ValueError:
    try:
        return ValueError(f"{_shorten(ast.unparse(node))} is not allowed here")
    except RecursionError:
        return ValueError("the text is nested too deeply")


def tensor_spec(
    shape: Any = None,
    dtype: Any = None,
    stride: Any = None,
    seed: Any = None,
    scale: Any = None,
    values: Any = None,
    offset: Any = 0,
    fill: Any = None,
    dist: Any = None,
) -> TensorSpec:
    """Makes a TensorSpec of values from a file. Raises ValueError, with the cause, if they describe no tensor."""
    sizes = _extents("shape", shape)
    if type(dtype) is not Dtype:
        if not isinstance(dtype, str) or dtype.lower() not in DTYPES:
            raise ValueError(f"unknown dtype {dtype!r}")
        dtype = DTYPES[dtype.lower()]
    steps = None if stride is None else _extents("stride", stride)
    if steps is not None and len(steps) != len(sizes):
        raise ValueError(f"shape {shape} has {len(sizes)} dimensions but its stride has {len(steps)}")
    if seed is not None and type(seed) is not int:
        raise ValueError(f"a seed must be an integer, not {seed!r}")
    if scale is not None and not (type(scale) in (int, float) and 0 <= scale < 1e300):
        raise ValueError(f"a scale must be a finite number that is not negative, not {scale!r}")
    if type(offset) is not int or not 0 <= offset <= MAX_OFFSET:
        raise ValueError(f"an offset must be a whole number from 0 to {MAX_OFFSET:,}, not {offset!r}")
    if fill is not None and not (isinstance(fill, str) and fill.isidentifier()):
        raise ValueError(f"a fill must be a name in quotes, not {fill!r}")
    if values is not None and (offset or fill):
        raise ValueError("a tensor with values cannot have an offset or a fill")
    spec = TensorSpec(sizes, dtype, steps, seed, None if scale is None else float(scale), None, offset, fill)
    if max(spec.numel, spec.span) > MAX_INTEGER:
        raise ValueError(f"shape {_shorten(str(shape))} has more than 2^63 elements")
    if dist is not None:
        if values is not None or offset or fill or spec.strides != contiguous_strides(sizes):
            raise ValueError("a tensor with a dist cannot have values, strides, an offset or a fill")
        return structs.replace(spec, dist=_distribution(dist, spec))
    return spec if values is None else structs.replace(spec, values=_literal(values, spec))


def integer_range(dtype: Dtype) -> range | None:
    """Returns the values that an integer or boolean dtype can hold, and None for any other dtype."""
    name, bits = dtype.torch_name, 8 * dtype.itemsize
    if name.startswith("int"):
        return range(-(2 ** (bits - 1)), 2 ** (bits - 1))
    return range(2**bits) if name.startswith("uint") else range(2) if dtype is Dtype.b8 else None


def _distribution(given: Any, spec: TensorSpec) -> Distribution:
    name, *numbers = checked_distribution(given)
    if (name != "normal" and spec.scale is not None) or (name in PATTERNS and spec.seed is not None):
        raise ValueError(f"a tensor with the dist {name!r} cannot have a {'seed' if spec.scale is None else 'scale'}")
    if name == "cycle":
        return (name, *_held(numbers, spec.dtype))
    if integer_range(spec.dtype):
        if name in ("normal", "uniform"):
            raise ValueError(f"the dist {name!r} is for floats; use 'randint'")
        ends = numbers if name == "linspace" else [numbers[0] if name == "randint" else 0, numbers[-1] - 1]
        _held(list(map(int, ends)), spec.dtype)
    return (name, *numbers)


def _literal(values: Any, spec: TensorSpec) -> tuple[int | float, ...]:
    if spec.strides != contiguous_strides(spec.shape) or spec.seed is not None or spec.scale is not None:
        raise ValueError("a tensor with values cannot have strides, a seed or a scale")
    if type(values) is not list or not all(type(value) in (int, float, bool) for value in values):
        raise ValueError("a tensor's values must be a flat list of numbers")
    if len(values) != spec.numel:
        raise ValueError(f"shape {list(spec.shape)} needs {spec.numel:,} values, not {len(values):,}")
    return _held(values, spec.dtype)


def _held(values: list[Any], dtype: Dtype) -> tuple[int | float, ...]:
    """Returns the values as the dtype's kind of number. Raises ValueError if it cannot hold one."""
    if (limits := integer_range(dtype)) is None:
        if any(type(value) is int and abs(value) > 1e308 for value in values):
            raise ValueError(f"a value is too large for {dtype.torch_name}")
        return tuple(map(float, values))
    for value in values:
        if not (limits.start <= value < limits.stop and value == int(value)):
            raise ValueError(f"{dtype.torch_name} cannot hold the value {value}")
    return tuple(map(int, values))


def _extents(field: str, values: Any) -> tuple[int, ...]:
    if type(values) is not list:
        raise ValueError(f"a tensor's {field} must be a list, not {values!r}")
    if len(values) > MAX_RANK:
        raise ValueError(f"a tensor has {len(values)} dimensions; the limit is {MAX_RANK}")
    for value in values:
        if type(value) is not int or not 0 <= value <= MAX_INTEGER:
            raise ValueError(f"a tensor's {field} must hold whole numbers from 0 to 2^63, not {value!r}")
    return tuple(values)


def _keywords(node: ast.Dict) -> dict[str, Any]:
    keywords: dict[str, Any] = {}
    for key, value in zip(node.keys, node.values, strict=True):
        if not (isinstance(key, ast.Constant) and isinstance(key.value, str)):
            raise ValueError("a keyword's name must be a quoted string")
        if key.value in keywords:
            raise ValueError(f"keyword {key.value!r} is given twice")
        keywords[key.value] = _value(value, 1)
    return keywords


def _value(node: ast.expr, depth: int) -> Any:
    if depth > MAX_DEPTH:
        raise ValueError(f"lists are nested more than {MAX_DEPTH} deep")
    # The commonest kinds get plain tests, which are several times faster than `match`.
    if type(node) is ast.Constant:
        value = node.value
        if type(value) in (int, bool, float) or value is None:
            return value
        if type(value) is str:
            return _SHORT_DTYPES.get(value, value)
    elif type(node) is ast.List or type(node) is ast.Tuple:
        return [_value(item, depth + 1) for item in node.elts]
    elif type(node) is ast.Name:
        if node.id.lower() in _NAMES:
            return _NAMES[node.id.lower()]
        raise ValueError(f"unknown dtype or name {_shorten(node.id)}")
    match node:
        case ast.Call(func=ast.Name(id="T")):
            return _tensor(node, depth + 1)
        case ast.UnaryOp(op=ast.USub(), operand=operand):
            number = _value(operand, depth + 1)
            if type(number) in (int, float):
                return -number
        case ast.Attribute(value=ast.Name(id="torch" | "th"), attr=name):
            if name in DTYPES:
                return DTYPES[name]
            if name in _CONSTANTS:
                return Constant(name)
            if name in ("inf", "nan"):
                return _NAMES[name]
    raise _not_allowed(node)


def _tensor(call: ast.Call, depth: int) -> TensorSpec:
    if len(call.args) > 3:
        raise ValueError("T takes a shape, a dtype and at most a stride")
    fields = {name: _value(item, depth) for name, item in zip(_TENSOR_FIELDS, call.args, strict=False)}
    for keyword in call.keywords:
        if keyword.arg not in _TENSOR_FIELDS or keyword.arg in fields:
            raise ValueError(f"T has an unknown or repeated field {keyword.arg!r}")
        fields[keyword.arg] = _value(keyword.value, depth)
    if "dtype" not in fields:
        raise ValueError("T needs a shape and a dtype, as in T([2, 3], f16)")
    return tensor_spec(**fields)


def _shorten(text: str) -> str:
    return repr(text if len(text) <= 80 else f"{text[:50]} ... {text[-25:]}")
