"""The filters, tests and methods that a package's templates may use. Jinja's own can allocate without limit."""

import math
import re
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from jinja2 import Undefined

from opgauge.expressions.limits import spend
from opgauge.expressions.values import as_json, equal, is_number, joined, kind, printed, rounded, whole

_LEADING_NUMBER = re.compile(r"\s*[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?")
_LEADING_INTEGER = re.compile(r"\s*[-+]?\d+")


def _int(value: Any, default: Any = 0) -> Any:
    if isinstance(value, str):
        return whole(float(found[0])) if (found := _LEADING_INTEGER.match(value)) else default
    return rounded(math.floor, value)


def _float(value: Any, default: Any = 0.0) -> Any:
    if isinstance(value, str):
        return float(found[0]) if (found := _LEADING_NUMBER.match(value)) else default
    return float(value)


def _default(value: Any, otherwise: Any = "", boolean: bool = False) -> Any:
    return otherwise if isinstance(value, Undefined) or (boolean and not value) else value


def _replace(string: str, old: str, new: str, count: int | None = None) -> str:
    spend(str.count(string, old) * len(new))
    return string.replace(old, new, -1 if count is None else count)


def _indent(string: str, width: int = 4, first: bool = False, blank: bool = False) -> str:
    lines = str.split(string, "\n")
    spend(len(lines) * max(width, 0))
    return "\n".join(" " * width + line if (at or first) and (line or blank) else line for at, line in enumerate(lines))


def _attribute(item: Any, path: Any, default: Any = None) -> Any:
    for name in [] if path is None else printed(path).split("."):
        item = member(item, int(name) if name.isdecimal() else name)
    return item if default is None else _default(item, default)


def _sort(items: Any, reverse: bool = False, case_sensitive: bool = False, attribute: Any = None) -> list[Any]:
    def key(item: Any) -> Any:
        if not isinstance(value := _attribute(item, attribute), int | float | str):
            raise TypeError(f"{kind(value)} cannot be sorted")
        return apply_filter(value, "lower") if isinstance(value, str) and not case_sensitive else value

    return sorted(items, key=key, reverse=reverse)


def _dict_sort(mapping: Any, case_sensitive: bool = False, by: str = "key", reverse: bool = False) -> list[Any]:
    return _sort(_items(mapping), reverse, case_sensitive, ["key", "value"].index(by))


def _items(mapping: Any) -> list[list[Any]]:
    return [list(item) for item in dict.items(mapping)]


def _selected(wanted: bool, items: Any, name: str, test: str | None = None, *operands: Any) -> list[Any]:
    holds = bool if test is None else lambda value: TESTS[test](value, *operands)
    return [item for item in items if holds(_attribute(item, name)) == wanted]


def _affix(method: Callable[[str, Any], bool]) -> Callable[[str, Any], bool]:
    return lambda string, given: any(method(string, each) for each in ([given] if isinstance(given, str) else given))


_STRING_METHODS: dict[str, Callable[..., Any]] = {
    **{name: getattr(str, name) for name in ("upper", "lower", "strip", "lstrip", "rstrip", "split")},
    "title": lambda string: re.sub(r"\b\w", lambda first: first[0].upper(), string),
    "capitalize": lambda string: str.upper(string[:1]) + string[1:],
    "startswith": _affix(str.startswith),
    "endswith": _affix(str.endswith),
    "replace": _replace,
}
_OBJECT_METHODS: dict[str, Callable[..., Any]] = {
    "get": lambda mapping, key, default=None: dict.get(mapping, printed(key), default),
    "items": _items,
    "keys": lambda mapping: list(dict.keys(mapping)),
    "values": lambda mapping: list(dict.values(mapping)),
    "dictsort": _dict_sort,
}
FILTERS: dict[str, Callable[..., Any]] = {
    **_STRING_METHODS,
    **_OBJECT_METHODS,
    "abs": abs,
    "bool": bool,
    "default": _default,
    "first": lambda items: member(items, 0),
    "float": _float,
    "indent": _indent,
    "int": _int,
    "join": joined,
    "last": lambda items: member(items, -1),
    "length": len,
    "list": list,
    "map": lambda items, attribute, default=None: [_attribute(item, attribute, default) for item in items],
    "rejectattr": partial(_selected, False),
    "reverse": lambda items: list(items)[::-1],
    "safe": lambda value: value,
    "selectattr": partial(_selected, True),
    "sort": _sort,
    "string": printed,
    "tojson": as_json,
    "trim": str.strip,
    "unique": lambda items: list({as_json(item): item for item in items}.values()),
}
TESTS: dict[str, Callable[..., bool]] = {
    "boolean": lambda value: isinstance(value, bool),
    "callable": lambda value: callable(value) and not isinstance(value, Undefined),
    "defined": lambda value: not isinstance(value, Undefined),
    "eq": equal,
    "equalto": equal,
    "even": lambda value: math.fmod(value, 2) == 0,
    "false": lambda value: value is False,
    "integer": lambda value: type(value) is int,
    "iterable": lambda value: isinstance(value, list | str),
    "lower": lambda value: isinstance(value, str) and value == apply_filter(value, "lower"),
    "mapping": lambda value: isinstance(value, dict),
    "none": lambda value: value is None,
    "number": is_number,
    "odd": lambda value: math.fmod(value, 2) != 0,
    "sequence": lambda value: isinstance(value, list | dict | str),
    "string": lambda value: isinstance(value, str),
    "true": lambda value: value is True,
    "undefined": lambda value: isinstance(value, Undefined),
    "upper": lambda value: isinstance(value, str) and value == apply_filter(value, "upper"),
}


def apply_filter(value: Any, name: str, /, *operands: Any, **options: Any) -> Any:
    if isinstance(value, Undefined) and name not in ("default", "safe", "tojson"):
        raise TypeError(f"`{name}` cannot take {kind(value)}")
    spend(len(value) if isinstance(value, list | dict | str) and name not in ("length", "default") else 0)
    return FILTERS[name](value, *operands, **options)


def member(owner: Any, key: Any) -> Any:
    """`owner.key` or `owner[key]`. It never looks at Python's attributes, and a key comes before a method."""
    spend()
    if isinstance(key, str):
        if isinstance(owner, dict) and key in owner:
            return owner[key]
        if key == "length" and isinstance(owner, list | str):
            return len(owner)
        if key in (_OBJECT_METHODS if isinstance(owner, dict) else _STRING_METHODS if isinstance(owner, str) else ()):
            return partial(apply_filter, owner, key)
    elif isinstance(owner, list | str) and type(key) is int:
        with suppress(IndexError):
            return owner[key]
    else:
        raise TypeError(f"{kind(owner)} cannot be indexed by {'a fraction' if type(key) is float else kind(key)}")
    return owner if isinstance(owner, Undefined) else Undefined(f"there is no {str(key)[:80]!r}")


def sliced(items: Any, *bounds: Any) -> Any:
    if not isinstance(items, list | str):
        raise TypeError(f"{kind(items)} cannot be sliced")
    spend(len(items))
    return items[slice(*(None if isinstance(each, Undefined) else each for each in bounds))]
