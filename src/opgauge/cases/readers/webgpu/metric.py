"""bench.json's metric expressions, such as `2 * 4 * numel(shapes.x)`. Parsed and bounded, never run."""

import ast
import math
import operator
from collections.abc import Callable, Mapping
from typing import Any

from opgauge.records.argument_text import not_allowed, parse_expression

MAX_CHARACTERS = 1000
MAX_VALUE = 1e30

_OPERATORS: dict[type[ast.operator], Callable[[float, float], float]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.Mod: math.fmod,
}
_FUNCTIONS: dict[str, Callable[..., float]] = {
    "ceil": math.ceil,
    "floor": math.floor,
    "min": min,
    "max": max,
    "pow": math.pow,
    "ceilDiv": lambda top, bottom: math.ceil(top / bottom),
}


def evaluate_metric(text: str, shapes: Mapping[str, list[int]], attrs: Mapping[str, Any]) -> float:
    """Raises ValueError, with the cause, for what it cannot work out."""

    def shape(node: ast.expr) -> list[int]:
        match node:
            case ast.Attribute(value=ast.Name(id="shapes"), attr=name):
                if name not in shapes:
                    raise ValueError(f"the case has no input or output named {name!r}")
                return shapes[name]
        raise not_allowed(node)

    def unbounded(node: ast.expr) -> float:
        match node:
            case ast.Constant(value=int(value) | float(value)):
                return value
            case ast.Attribute(value=ast.Name(id="attrs"), attr=name):
                if not isinstance(attrs.get(name), int | float):
                    raise ValueError(f"the case has no numeric attribute named {name!r}")
                return float(attrs[name])
            case ast.UnaryOp(op=ast.USub(), operand=operand):
                return -number(operand)
            case ast.BinOp(left=left, op=op, right=right) if type(op) in _OPERATORS:
                return _OPERATORS[type(op)](number(left), number(right))
            case ast.Call(func=ast.Name(id="numel"), args=[port], keywords=[]):
                return math.prod(shape(port))
            case ast.Call(func=ast.Name(id="dim"), args=[port, axis], keywords=[]):
                return shape(port)[int(number(axis))]
            case ast.Call(func=ast.Name(id=name), args=args, keywords=[]) if name in _FUNCTIONS:
                return _FUNCTIONS[name](*map(number, args))
        raise not_allowed(node)

    def number(node: ast.expr) -> float:
        value = unbounded(node)
        if not abs(value) <= MAX_VALUE:
            raise ValueError(f"a value is beyond {MAX_VALUE:g}")
        return value

    try:
        return number(parse_expression(text, limit=MAX_CHARACTERS))
    except (ValueError, ArithmeticError, IndexError, TypeError, RecursionError) as error:
        raise ValueError(f"metric {text[:80]!r}: {error}") from None
