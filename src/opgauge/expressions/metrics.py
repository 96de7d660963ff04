"""This module evaluates the formulas in a bench.json, such as `2 * 4 * numel(shapes.x)`.

The files are not trusted. Jinja's sandbox runs each expression, which reaches only the names that it is given. An
expression has no loops and only numbers of a bounded size can be multiplied, so it takes little time and memory.
A formula must come to a number, so what JavaScript would turn into NaN or infinity is an error here.
"""

import math
import operator
from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import Any

from jinja2 import StrictUndefined, TemplateError, Undefined
from jinja2.sandbox import SandboxedEnvironment

from opgauge.expressions.functions import FUNCTIONS
from opgauge.expressions.limits import limited

MAX_CHARACTERS = 1000
MAX_VALUE = 1e30


def evaluate(text: str, names: Mapping[str, Any]) -> Any:
    """The value of an expression over `names`, which hold JSON data. Raises ValueError, with the cause."""
    if len(text) > MAX_CHARACTERS:
        raise ValueError(f"it has {len(text):,} characters; the limit is {MAX_CHARACTERS:,}")
    try:
        with limited():
            return _defined(_compiled(text)(names))
    except (RecursionError, SyntaxError, MemoryError):
        raise ValueError("it is nested too deeply") from None
    except (TemplateError, ArithmeticError, LookupError, TypeError) as error:
        raise ValueError(str(error)) from None


def as_number(value: Any) -> int | float:
    """The value itself, if it is a number within the limit. Raises ValueError if not."""
    if not isinstance(value, int | float):
        raise ValueError(f"expected a number, found {str(value)[:80]!r}")
    if not abs(value) <= MAX_VALUE:
        raise ValueError(f"a value is beyond {MAX_VALUE:g}")
    return value


def _defined(value: Any) -> Any:
    # Any use of an undefined value raises the error that names it.
    return bool(value) if isinstance(value, Undefined) else value


def _on_numbers(function: Callable[..., float]) -> Callable[..., float]:
    return lambda *operands: as_number(function(*map(as_number, operands)))


# The files are written for a JavaScript engine, where a remainder takes the dividend's sign.
_OPERATORS = {
    symbol: _on_numbers(function)
    for symbol, function in {
        "+": operator.add,
        "-": operator.sub,
        "*": operator.mul,
        "/": operator.truediv,
        "//": operator.floordiv,
        "%": math.fmod,
    }.items()
}


class _Sandbox(SandboxedEnvironment):
    """A Jinja sandbox that has our functions in place of Jinja's, and no filters, since some of those allocate."""

    intercepted_binops = frozenset({*_OPERATORS, "**"})

    def __init__(self) -> None:
        super().__init__(undefined=StrictUndefined, optimized=False)
        self.globals, self.filters = dict(FUNCTIONS), {}
        self.tests = {name: self.tests[name] for name in ("defined", "undefined", "none")}

    def call_binop(self, context: Any, operator: str, left: Any, right: Any) -> float:
        if operator not in _OPERATORS:
            raise ValueError(f"{operator} is not allowed; use pow")
        return _OPERATORS[operator](left, right)

    def getitem(self, obj: Any, argument: Any) -> Any:
        """Only keys and indices are looked up, never Python's attributes, so `attrs.values` means the key."""
        try:
            return obj[argument]
        except (LookupError, TypeError):
            return self.undefined(f"there is no {argument!r}")

    def getattr(self, obj: Any, attribute: str) -> Any:
        return self.getitem(obj, attribute)


_SANDBOX = _Sandbox()


@lru_cache(maxsize=1024)
def _compiled(text: str) -> Callable[[Mapping[str, Any]], Any]:
    return _SANDBOX.compile_expression(text, undefined_to_none=False)
