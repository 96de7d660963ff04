"""Copies of the attributes of modules and classes, from which a kernel's patches are found.

Thousands of attributes are looked at around every call of a kernel, and they nearly never change. Up to Python 3.12
each dictionary has a version that any change to it raises (PEP 509), so an unchanged one need not be copied or read.
"""

import ctypes
import gc
import operator
import sys
from collections.abc import Iterable
from types import MappingProxyType, ModuleType
from typing import Any

# The version follows the object's header and its number of items.
_VERSION_OFFSET = object.__basicsize__ + ctypes.sizeof(ctypes.c_ssize_t)
HAS_VERSIONS = sys.implementation.name == "cpython" and sys.version_info < (3, 13)
_value_of = operator.attrgetter("value")


class Namespace:
    """The attributes that `owner` had when this was made, which are kept in `stock`."""

    def __init__(self, owner: Any) -> None:
        self.owner = owner
        attributes = vars(owner)
        # A class shows its dictionary through a new read-only view each time, and can never be given another.
        self._is_class = isinstance(attributes, MappingProxyType)
        self._live: dict[str, Any] = gc.get_referents(attributes)[0] if self._is_class else attributes
        has_version = HAS_VERSIONS and type(self._live) is dict
        self.version = ctypes.c_uint64.from_address(id(self._live) + _VERSION_OFFSET) if has_version else None
        self.copied_version = None if self.version is None else self.version.value
        # Whether the version alone shows a change. Any object but a class or a module can be given another dictionary.
        self.is_versioned = has_version and (self._is_class or isinstance(owner, ModuleType))
        self.stock = self._live.copy()

    def is_unchanged(self) -> bool:
        """True only if every attribute is the same object as before. One that was put back may count as changed."""
        if not (self._is_class or vars(self.owner) is self._live):
            return False
        if self.version is not None:
            return bool(self.version.value == self.copied_version)
        return len(self._live) == len(self.stock) and all(map(operator.is_, self._live.values(), self.stock.values()))

    def renewed(self) -> "Namespace":
        """The attributes as they are now."""
        return self if self.is_unchanged() else Namespace(self.owner)


class Namespaces:
    """Many namespaces, whose versions are all read at once."""

    def __init__(self, namespaces: Iterable[Namespace] = ()) -> None:
        self.all = list(namespaces)
        self._versions = [each.version for each in self.all if each.is_versioned]
        self._copied_versions = [each.copied_version for each in self.all if each.is_versioned]
        self._others = [each for each in self.all if not each.is_versioned]

    def changed(self) -> list[Namespace]:
        is_any_changed = list(map(_value_of, self._versions)) != self._copied_versions
        return [each for each in (self.all if is_any_changed else self._others) if not each.is_unchanged()]

    def renewed(self) -> "Namespaces":
        return Namespaces(each.renewed() for each in self.all) if self.changed() else self
