"""The variables of one evaluation, scoped as in Hugging Face's engine and not as in Jinja.

There, a macro sees the variables of its caller, and what a loop sets is still set in its next round.
"""

from collections.abc import Iterator, Mapping
from typing import Any

from jinja2 import Undefined

from opgauge.expressions.limits import spend
from opgauge.expressions.values import kind


class Namespace(dict[str, Any]):
    """The only kind of object that a template may change."""


class Scopes:
    """A stack of scopes over the names that the caller gave, which are never changed."""

    def __init__(self, *given: Mapping[str, Any]) -> None:
        self._given = given
        self._stack: list[dict[str, Any]] = [{}]

    def load(self, name: str) -> Any:
        spend()
        for scope in (*reversed(self._stack), *self._given):
            if name in scope:
                return scope[name]
        return Undefined(f"`{name}` is not defined")

    def store(self, target: str | tuple[str, ...], value: Any) -> None:
        if isinstance(target, str):
            self._stack[-1][target] = value
        elif isinstance(value, list) and len(value) == len(target):
            self._stack[-1].update(zip(target, value, strict=True))
        else:
            raise TypeError(f"{kind(value)} cannot be unpacked into {', '.join(target)}")

    def store_member(self, name: str, key: str, value: Any) -> None:
        if not isinstance(owner := self.load(name), Namespace):
            raise TypeError(f"`{name}.{key}` cannot be set, since `{name}` is not a namespace")
        owner[key] = value

    def enter(self) -> None:
        spend(len(self._stack))
        self._stack.append({})

    def leave(self) -> None:
        self._stack.pop()

    def each(self, target: str | tuple[str, ...], items: Any) -> Iterator[Any]:
        """Yields the items, each with the loop's variables set."""
        if not isinstance(items, list | dict):
            raise TypeError(f"cannot loop over {kind(items)}")
        spend(len(items))
        items, count = list(items), len(items)
        for at, item in enumerate(items):
            spend()
            loop = {"index": at + 1, "index0": at, "revindex": count - at, "revindex0": count - at - 1, "length": count}
            loop |= {"first": at == 0, "last": at == count - 1}
            loop |= {name: items[to] for name, to in (("previtem", at - 1), ("nextitem", at + 1)) if 0 <= to < count}
            self.store("loop", loop)
            self.store(target, item)
            yield item
