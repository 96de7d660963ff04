"""A family stands for several variants of a manifest. Each of its cases fills the `{placeholders}` of its templates."""

import itertools
import json
import re
from collections.abc import Iterator
from typing import Any

import msgspec
from msgspec import Struct

MAX_VARIANTS = 2000
MAX_EXPANDED_CHARACTERS = 2**24
_PLACEHOLDER = re.compile(r"\{([A-Za-z_]\w*)\}")
_Values = dict[str, Any]


class _Family(Struct, forbid_unknown_fields=True):
    """With `axes`, the cases are the cells of a table, and `cases` only overrides the values of some."""

    variants: list[dict[str, Any]]
    cases: list[_Values] = []
    axes: dict[str, list[_Values]] = {}
    exclude: list[dict[str, str]] = []
    description: str = ""


def expanded(members: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """The variants, with each family replaced by its own. Raises ValueError, with the cause."""
    variants: list[dict[str, Any]] = []
    filler = _Filler()
    for at, member in enumerate(members):
        try:
            own = filler.variants(member) if member.keys() & {"cases", "axes", "exclude"} else iter([member])
            variants += itertools.islice(own, MAX_VARIANTS + 1)
        except ValueError as error:
            raise ValueError(f"the family at `$.variants[{at}]`: {error}") from None
        if len(variants) > MAX_VARIANTS:
            raise ValueError(f"it has more than {MAX_VARIANTS:,} variants, which is the limit")
    return variants


def _cases(family: _Family) -> Iterator[_Values]:
    if not family.axes:
        yield from family.cases
        return
    keys = {axis: [row.get("$key") for row in rows] for axis, rows in family.axes.items()}
    if len(keys) != 2 or not all(isinstance(key, str) for own in keys.values() for key in own):
        raise ValueError("`axes` must have two axes, and each of their entries a `$key`")
    if max(map(len, keys.values())) > MAX_VARIANTS:
        raise ValueError(f"an axis has more than {MAX_VARIANTS:,} entries, which is the limit")

    def cell(selector: _Values) -> tuple[Any, ...]:
        if not all(selector.get(axis) in own for axis, own in keys.items()):
            raise ValueError(f"{json.dumps(selector)[:200]} does not name a `$key` of each axis")
        return tuple(selector[axis] for axis in keys)

    excluded, overrides = set(map(cell, family.exclude)), {cell(case): case for case in family.cases}
    for first, second in itertools.product(*family.axes.values()):
        if (at := (first["$key"], second["$key"])) not in excluded:
            yield first | second | {name: value for name, value in overrides.get(at, {}).items() if name not in keys}


class _Filler:
    """Fills placeholders, and counts what it makes, since a small family can stand for a huge manifest."""

    def __init__(self) -> None:
        self._characters = 0

    def variants(self, member: dict[str, Any]) -> Iterator[dict[str, Any]]:
        family = msgspec.convert(member, _Family)
        if not family.variants or not (family.cases or family.axes):
            raise ValueError("it needs `variants`, and either `cases` or `axes`")
        return (self._filled(template, case) for case in _cases(family) for template in family.variants)

    def _filled(self, template: Any, case: _Values) -> Any:
        """A placeholder that is a whole string takes any value: a list is spliced into a list, and null drops a key."""

        def whole(item: Any) -> Any:
            found = _PLACEHOLDER.fullmatch(item) if isinstance(item, str) else None
            return case.get(found[1], ...) if found else ...

        self._count("  ")
        if (value := whole(template)) is not ...:
            self._count(json.dumps(value))
            return value
        if isinstance(template, str):
            return _PLACEHOLDER.sub(lambda found: self._inline(found[1], case), self._count(template))
        if isinstance(template, list):
            filled = [(self._filled(item, case), isinstance(whole(item), list)) for item in template]
            return [each for item, is_spliced in filled for each in (item if is_spliced else [item])]
        if isinstance(template, dict):
            kept = {key: item for key, item in template.items() if whole(item) is not None}
            return {str(self._filled(key, case)): self._filled(item, case) for key, item in kept.items()}
        return template

    def _inline(self, name: str, case: _Values) -> str:
        if name not in case:
            raise ValueError(f"a case has no value for {{{name}}}")
        if not isinstance(value := case[name], str | int | float):
            raise ValueError(f"{{{name}}} is a list, an object or null, so it must be the whole of its string")
        return self._count(value if isinstance(value, str) else json.dumps(value).removesuffix(".0"))

    def _count(self, text: str) -> str:
        self._characters += len(text)
        if self._characters > MAX_EXPANDED_CHARACTERS:
            raise ValueError(f"it expands to more than {MAX_EXPANDED_CHARACTERS:,} characters, which is the limit")
        return text
