"""Values and operators as Hugging Face's Jinja engine has them, which is written in JavaScript.

Every number there is a double. The engine still tells integers from floats, which shows only in how a template prints
them, so an `int` here is a double that prints without a point.
"""

import json
import math
import operator
from collections.abc import Callable
from decimal import Decimal
from typing import Any

from jinja2 import Undefined

from opgauge.expressions.limits import spend

Number = int | float


def is_number(value: Any) -> bool:
    return type(value) in (int, float)


def is_missing(value: Any) -> bool:
    return value is None or isinstance(value, Undefined)


def whole(number: Number) -> Number:
    """The nearest double, as an integer if it is one."""
    try:
        double = float(number)
    except OverflowError:
        return math.inf if number > 0 else -math.inf
    return int(double) if double.is_integer() else double


def plain(value: Any) -> Any:
    """The value as it is once it has left the engine, where 4.0 and 4 are one number."""
    if isinstance(value, list | tuple):
        spend(len(value))
        return [plain(item) for item in value]
    if isinstance(value, dict):
        spend(len(value))
        return {key: plain(item) for key, item in value.items()}
    return whole(value) if is_number(value) else value


def text(value: Any) -> str:
    """The value as `~` joins it to a string."""
    if isinstance(value, str):
        return value
    if isinstance(value, bool):
        return "true" if value else "false"
    if is_number(value):
        return _number_text(value)
    if isinstance(value, list | tuple):
        return joined(value, ",")
    raise TypeError(f"{kind(value)} cannot be used as text")


def printed(value: Any) -> str:
    """The value as `{{ }}` prints it."""
    if is_missing(value):
        return ""
    if isinstance(value, float) and value.is_integer() and abs(value) < 1e21:
        return f"{value:.1f}"
    shown = as_json(value) if isinstance(value, list | tuple | dict) else text(value)
    spend(len(shown))
    return shown


def joined(items: Any, separator: str = "") -> str:
    parts = []
    for item in items:
        parts.append("" if is_missing(item) else text(item))
        spend(len(parts[-1]) + len(separator))
    return separator.join(parts)


def as_json(value: Any) -> str:
    if isinstance(value, list | tuple):
        return f"[{joined(map(as_json, value), ', ')}]"
    if isinstance(value, dict):
        return f"{{{joined((f'{as_json(key)}: {as_json(item)}' for key, item in value.items()), ', ')}}}"
    return "null" if is_missing(value) else json.dumps(value) if isinstance(value, str) else text(value)


def kind(value: Any) -> str:
    """Names a value's type for a message, or says what was looked for if it is undefined."""
    if isinstance(value, Undefined):
        return f"an undefined value ({value._undefined_message})"
    names = {type(None): "none", bool: "a boolean", int: "a number", float: "a number", str: "a string", list: "a list"}
    return names.get(type(value), "an object")


def _number_text(number: Number) -> str:
    if not math.isfinite(number):
        return "NaN" if math.isnan(number) else "Infinity" if number > 0 else "-Infinity"
    shortest = Decimal(repr(float(number) + 0.0)).normalize()
    return f"{shortest:f}" if number == 0 or 1e-6 <= abs(number) < 1e21 else f"{shortest:e}"


def negation(value: Any) -> bool:
    """`not`, for which an empty list is true, although it is false for `if`."""
    return not isinstance(value, list | tuple | dict) and (not value or value != value)


def divide(top: Number, bottom: Number) -> float:
    return top / bottom if bottom else math.copysign(math.inf, bottom) * top


def remainder(top: Number, bottom: Number) -> float:
    return math.fmod(top, bottom) if bottom and math.isfinite(top) else math.nan


def rounded(rounding: Callable[[Number], int], number: Number) -> Number:
    return rounding(number) if math.isfinite(number) else number


def power(base: Number, exponent: Number) -> float:
    try:
        return math.pow(base, exponent)
    except OverflowError:
        return -math.inf if base < 0 and exponent % 2 == 1 else math.inf
    except ValueError:
        return math.nan if base else math.inf


def equal(left: Any, right: Any) -> bool:
    """JavaScript's `==`, for which no two lists are equal."""
    if is_missing(left) or is_missing(right):
        return is_missing(left) and is_missing(right)
    if not (isinstance(left, int | float | str) and isinstance(right, int | float | str)):
        return False
    if isinstance(left, str):
        spend(len(left) // 64)
    if isinstance(left, str) == isinstance(right, str):
        return left == right
    try:
        return float(left or 0) == float(right or 0)
    except ValueError:
        return False


def _contains(item: Any, container: Any) -> bool:
    if isinstance(container, Undefined):
        return False
    if isinstance(container, list | tuple) and not is_missing(item):
        spend(len(container) // 4)
        return any(kind(each) == kind(item) and equal(each, item) for each in container)
    if isinstance(container, str | dict) and isinstance(item, str):
        spend(len(container) // 4)
        return item in container
    raise TypeError(f"cannot look for {kind(item)} in {kind(container)}")


_ARITHMETIC: dict[str, Callable[[Any, Any], Number]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": divide,
    "//": lambda top, bottom: rounded(math.floor, divide(top, bottom)),
    "%": remainder,
    "**": power,
}
_ORDER = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}


def binary(left: Any, symbol: str, right: Any) -> Any:
    spend()
    if symbol in ("==", "!="):
        return equal(left, right) == (symbol == "==")
    if symbol in ("in", "not in"):
        return _contains(left, right) == (symbol == "in")
    if is_number(left) and is_number(right) and symbol != "~":
        if symbol in _ORDER:
            return _ORDER[symbol](left, right)
        result = _ARITHMETIC[symbol](float(left), float(right))
        return whole(result) if type(left) is type(right) is int and symbol != "/" else float(result)
    if symbol == "+" and isinstance(left, list) and isinstance(right, list):
        spend(len(left) + len(right))
        return left + right
    joins = symbol == "~" or (symbol == "+" and (isinstance(left, str) or isinstance(right, str)))
    if joins and not (is_missing(left) or is_missing(right)):
        return joined([left, right])
    raise TypeError(f"`{symbol}` cannot take {kind(left)} and {kind(right)}")


def signed(value: Any, sign: int) -> Number:
    if not isinstance(value, int | float):
        raise TypeError(f"{kind(value)} cannot have a sign")
    return sign * value
