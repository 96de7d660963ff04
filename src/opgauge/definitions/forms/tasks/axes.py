"""Works out the sizes of a task's axes, and whether other sizes than a workload's are allowed.

The expressions are Python's, with `**` and its `%`. They are read from their syntax, and never run.
"""

import ast
import operator
import re
import warnings
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import lru_cache
from itertools import pairwise
from typing import Any

from opgauge.definitions.forms.tasks.schema import ConstAxis, ExprAxis, Interface, Port, VarAxis
from opgauge.records.arguments import MAX_INTEGER

MAX_CHARACTERS = 1000
_OPERATORS: dict[type[ast.AST], Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: lambda base, power: base**power if abs(power) <= 64 else float(base) ** power,
    ast.UAdd: operator.pos,
    ast.USub: operator.neg,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
}

Shapes = Mapping[str, tuple[int, ...]]


def all_sizes(interface: Interface, given: Mapping[str, int]) -> dict[str, int]:
    """The size of every axis, from those of the variable ones. Raises ValueError, with the cause."""
    sizes = {name: each.value for name, each in interface.axes.items() if isinstance(each, ConstAxis)}
    for name, axis in interface.axes.items():
        if isinstance(axis, VarAxis):
            if name not in given:
                raise ValueError(f"it gives no size for the axis `{name}`")
            sizes[name] = given[name]
    for name, axis in interface.axes.items():
        if isinstance(axis, ExprAxis):
            try:
                size = evaluate(axis.expression, sizes)
                if size < 0 or size != int(size):
                    raise ValueError(f"{size} is not a size")
            except ValueError as error:
                raise ValueError(f"the axis `{name}` is `{axis.expression[:80]}`, but {error}") from None
            sizes[name] = int(size)
    return sizes


def shape_of(port: Port, sizes: Mapping[str, int]) -> tuple[int, ...]:
    return tuple(sizes[each] if isinstance(each, str) and each in sizes else int(each) for each in port.shape or ())


def sizes_in(interface: Interface, usual: Mapping[str, int], shapes: Shapes) -> dict[str, int]:
    """The axes' sizes in a call whose inputs have these shapes. One that no shape shows keeps its `usual` size."""
    seen = {
        axis: size
        for name, shape in shapes.items()
        for axis, size in zip(interface.inputs[name].shape or (), shape, strict=False)
        if isinstance(axis, str)
    }
    return all_sizes(interface, {**usual, **seen})


def require_fit(interface: Interface, usual: Mapping[str, int], shapes: Shapes) -> None:
    """Raises ValueError unless a workload could have these shapes, as one has the `usual` sizes."""
    sizes = sizes_in(interface, usual, shapes)
    for name, shape in shapes.items():
        if shape != (declared := shape_of(interface.inputs[name], sizes)):
            raise ValueError(f"`{name}` would have the shape {list(declared)}")
    changed = {name for name in sizes if sizes[name] != usual[name]}
    if any(sizes[name] == 0 for name in changed):
        raise ValueError("no axis is empty")
    for constraint in interface.constraints or ():
        # The axes of a constraint that needs a tensor's values, or that is prose, can only keep their sizes.
        if changed & set(re.findall(r"\w+", constraint)) and not _holds(constraint, sizes):
            raise ValueError(f"`{constraint}` must hold")


def evaluate(text: str, sizes: Mapping[str, int]) -> float:
    """The value of arithmetic or a comparison. Raises ValueError, with the cause."""
    try:
        return _value(_parsed(text), sizes)
    except (SyntaxError, RecursionError, MemoryError):
        raise ValueError("that does not parse") from None
    except ArithmeticError:
        raise ValueError("that divides by zero or overflows") from None


def _holds(constraint: str, sizes: Mapping[str, int]) -> bool:
    with suppress(ValueError):
        return bool(evaluate(constraint, sizes))
    return False


@lru_cache(maxsize=1024)
def _parsed(text: str) -> ast.expr:
    if len(text) > MAX_CHARACTERS:
        raise ValueError(f"the limit is {MAX_CHARACTERS:,} characters")
    with warnings.catch_warnings(action="ignore"):
        return ast.parse(text.strip(), mode="eval").body


def _value(node: ast.expr, sizes: Mapping[str, int]) -> float:
    match node:
        case ast.Constant(value=int() | float() as value):
            pass
        case ast.Name(id=name) if name in sizes:
            value = sizes[name]
        case ast.Name(id=name):
            raise ValueError(f"no axis `{name}` comes before it")
        case ast.UnaryOp(op=op, operand=operand) if type(op) in _OPERATORS:
            value = _OPERATORS[type(op)](_value(operand, sizes))
        case ast.BinOp(left=left, op=op, right=right) if type(op) in _OPERATORS:
            value = _OPERATORS[type(op)](_value(left, sizes), _value(right, sizes))
        case ast.Compare(left=left, ops=ops, comparators=others) if all(type(op) in _OPERATORS for op in ops):
            pairs = pairwise(_value(each, sizes) for each in (left, *others))
            value = all(_OPERATORS[type(op)](*pair) for op, pair in zip(ops, pairs, strict=True))
        case _:
            raise ValueError("only numbers, axes and arithmetic are allowed")
    if type(value) is complex or not abs(value) <= MAX_INTEGER:
        raise OverflowError
    return value
