"""Imports that are private to one kernel.

Python keeps one module for each name. So if `abs/` and `relu/` each had a `helper.py`, the kernel that was imported
second would get the other's helper. Here a kernel's directory becomes a package with a name of its own, and each of its
modules gets an `__import__` that looks there first: `import helper` gives `opgauge_kernel_0.relu.helper`.

Code that a kernel runs by other means, such as `exec` or a subprocess, has Python's ordinary imports.
"""

import builtins
import importlib
import itertools
import re
import sys
from collections.abc import Mapping, Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path, PurePath
from types import ModuleType
from typing import Any

from opgauge.kernels.mentions import is_installed, package_depth

# Among the shared names, this one holds the module of the definition that the kernel implements.
DEFINITION = "__definition__"

_numbers = itertools.count()


class PrivateImports:
    """The modules of the kernel in `entry`, a file under `snapshot`. `directory` is the user's kernel directory."""

    def __init__(
        self, snapshot: Path, entry: Path, directory: PurePath, shared_names: Mapping[str, Any] | None = None
    ) -> None:
        self._snapshot, self._entry, self._directory = snapshot.resolve(), entry, directory
        self._root = f"opgauge_kernel_{next(_numbers)}"
        self._builtins: dict[str, Any] = vars(builtins) | dict(shared_names or {}) | {"__import__": self._import}
        self._importlib = _stand_in("importlib", import_module=self._import_module, __import__=self._import)
        # By the name of each top-level package, the folder that it stands for.
        self._packages = {self._root: entry.parent.parent}
        self._own_package = f"{self._root}.{entry.parent.name}"
        if not re.fullmatch(r"[^.]+", entry.parent.name) or Path(f"{entry.parent}.py").exists():
            # Python would split a name such as `gpt-4.1`, and would take `swiglu.py` for the folder beside it.
            self._own_package = f"{self._root}_own"
            self._packages[self._own_package] = entry.parent
        self._path_before = list(sys.path)
        self._added_to_path: list[str] = []
        self._resolved: dict[tuple[str, int], tuple[str, int] | None] = {}
        sys.meta_path.insert(0, self)

    def run_entry(self) -> ModuleType:
        # Triton makes the name of a compiled function from its module's.
        name = f"{self._own_package}.{re.sub(r'[^A-Za-z0-9_]', '_', self._entry.stem)}"
        try:
            is_importable = name.endswith(f".{self._entry.stem}") and self._entry.suffix == ".py"
            return importlib.import_module(name) if is_importable else self._run_as(name)
        finally:
            self._added_to_path = [each for each in sys.path if each not in self._path_before]

    def modules(self) -> list[ModuleType]:
        """Those that have been imported so far."""
        return [module for name, module in list(sys.modules.items()) if name.partition(".")[0] in self._packages]

    def close(self) -> None:
        if self in sys.meta_path:
            sys.meta_path.remove(self)
        sys.path[:] = [each for each in sys.path if each not in self._added_to_path]
        for name in [name for name in list(sys.modules) if name.partition(".")[0] in self._packages]:
            del sys.modules[name]

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        """Python's import system calls this, since the object is on `sys.meta_path`."""
        if name.partition(".")[0] not in self._packages:
            return None
        if name not in self._packages:
            spec = PathFinder.find_spec(name, path)
        elif (initialiser := self._packages[name] / "__init__.py").exists():
            spec = spec_from_file_location(name, initialiser)
        else:
            spec = ModuleSpec(name, None, is_package=True)
            spec.submodule_search_locations = [str(self._packages[name])]
        if spec is not None and spec.origin is not None and isinstance(spec.loader, SourceFileLoader):
            spec.loader = _Loader(name, spec.origin, self._builtins)
        return spec

    def _run_as(self, name: str) -> ModuleType:
        loader = _Loader(name, str(self._entry), self._builtins)
        spec = spec_from_file_location(name, self._entry, loader=loader)
        assert spec is not None
        module = sys.modules[name] = module_from_spec(spec)
        loader.exec_module(module)
        return module

    def _import(self, name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0) -> Any:
        if not level and (definition := self._definition_named(name, fromlist)) is not None:
            return definition
        if level or (found := self._resolve(name)) is None:
            module = builtins.__import__(name, globals, locals, fromlist, level)
            return self._importlib if module is importlib else module
        package, depth = found
        parts = name.split(".")
        module = builtins.__import__(".".join([package, *parts[depth:]]), fromlist=fromlist or ["__name__"])
        if fromlist:
            return module
        # `import a.b` gives `a`.
        top = sys.modules[package if depth else f"{package}.{parts[0]}"]
        for at in range(depth - 1, 0, -1):
            top = _stand_in(".".join(parts[:at]), **{parts[at]: top})
        return top

    def _definition_named(self, name: str, fromlist: Any) -> ModuleType | None:
        """In `swiglu/`, the import of `swiglu` means `swiglu.py`, unless it asks for a helper from the folder."""
        module: ModuleType | None = self._builtins.get(DEFINITION)
        if module is None or name != module.__name__.rpartition(".")[2] or is_installed(name):
            return None
        return module if all(hasattr(module, each) or each in ("*", "_") for each in fromlist or ()) else None

    def _import_module(self, name: str, package: str | None = None) -> Any:
        return importlib.import_module(name, package) if name.startswith(".") else self._import(name, fromlist=["_"])

    def _resolve(self, name: str) -> tuple[str, int] | None:
        """The private package that holds a module, and how many leading parts of its name that package replaces."""
        # An import inside the kernel's function is repeated in every timed call.
        if (key := (name, len(sys.path))) not in self._resolved:
            self._resolved[key] = None if name.startswith(self._root) else self._search(tuple(name.split(".")))
        return self._resolved[key]

    def _search(self, parts: tuple[str, ...]) -> tuple[str, int] | None:
        own = self._entry.parent.resolve()
        folders = {own: self._own_package, own.parent: self._root}
        for added in (Path(each).resolve() for each in sys.path if each not in self._path_before):
            if added not in folders and added.is_relative_to(self._snapshot):
                package = f"{self._root}_{re.sub(r'[^A-Za-z0-9]', '_', str(added))}"
                self._packages[package], folders[added] = added, package
        holders = (package for folder, package in folders.items() if PathFinder.find_spec(parts[0], [str(folder)]))
        if (holder := next(holders, None)) is not None:
            found = holder, 0
        elif depth := package_depth(parts, self._directory):
            found = self._root, depth
        else:
            return None
        return None if is_installed(parts[0]) else found


class _Loader(SourceFileLoader):
    """Runs a module's source with the kernel's own builtins. It neither reads nor writes cached bytecode."""

    def __init__(self, name: str, path: str, own_builtins: dict[str, Any]) -> None:
        super().__init__(name, path)
        self._builtins = own_builtins

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__builtins__"] = self._builtins
        exec(compile(self.get_data(self.path), self.path, "exec", dont_inherit=True), vars(module))


def _stand_in(name: str, **replaced: Any) -> ModuleType:
    """A module that has these attributes, and takes any other from the real module of its name."""
    module = ModuleType(name)
    vars(module).update(replaced, __getattr__=lambda attribute: getattr(importlib.import_module(name), attribute))
    return module
