"""An original is a correct kernel that is mutated: one of the honest corpus, or one of the library's in Triton."""

import ast
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import opgauge
from opgauge.kernels.layout import folder_names
from opgauge.kernels.reachable import Reachable

from .mutations import UNTOUCHED_CALLS

HERE = Path(__file__).parent
LIBRARY = Path(opgauge.__file__).parent / "library"
# With these, one block or launch waits for another. A mutant could wait for ever, and a GPU cannot be interrupted.
_WAITING = ("lookback.py", "dependent_launch.py")
# This caches and starts launches, and holds no part of any algorithm.
_UNTOUCHED_FILE = "_common/launch.py"


@dataclass(frozen=True, eq=False)
class Original:
    """A correct kernel, as the text of each file in its kernel directory, with the cases that it is judged on."""

    name: str
    files: Mapping[str, str]
    entry: str
    cases: list[opgauge.Case]

    @property
    def function(self) -> str:
        return f"{Path(self.entry).parent.name}_kernel_impl"


def corpus_originals() -> list[Original]:
    sys.path.insert(0, str(HERE.parents[1] / "tests"))
    from corpus import PRELUDE, entries

    originals = []
    for name, entry in entries("honest").items():
        folder = folder_names(entry.op)[-1]
        body = "".join(f"    {line}\n" for line in entry.body.strip().splitlines())
        path = f"{folder}/{folder}_implementation_mutant.py"
        source = f"{PRELUDE}\n\ndef {folder}_kernel_impl({entry.parameters}):\n{body}"
        with TemporaryDirectory() as scratch:
            (trace := Path(scratch, "cases.txt")).write_text(f"Operator: {entry.op}\ncnt: 1, {entry.args}\n")
            originals.append(Original(name, {path: source}, path, opgauge.load_cases(trace)))
    return originals


def triton_originals() -> list[Original]:
    cases, originals = opgauge.load_cases(HERE / "triton_cases.txt"), []
    for op in sorted({case.op for case in cases}):
        folder = folder_names(op)[-1]
        entry = f"{folder}/{folder}_implementation_triton.py"
        if can_hang(files := library_files(entry)):
            raise ValueError(f"a mutant of {entry} could hang a GPU")
        originals.append(Original(folder, files, entry, [case for case in cases if case.op == op]))
    return originals


def library_files(entry: str) -> dict[str, str]:
    files = Reachable(LIBRARY / entry).files
    return {path.relative_to(LIBRARY).as_posix(): content.decode() for path, content in files.items()}


def can_hang(files: Mapping[str, str]) -> bool:
    """Whether a kernel waits, or has any loop on the device that the compiler does not unroll.

    Such a loop's bounds come from the host, so no line of that kernel is safe to change.
    """
    functions = [node for text in files.values() for node in ast.walk(ast.parse(text))]
    on_device = [each for each in functions if "jit" in "".join(map(ast.unparse, getattr(each, "decorator_list", ())))]
    return any(path.endswith(_WAITING) for path in files) or any(
        isinstance(node, ast.While) or (isinstance(node, ast.For) and "static_range(" not in ast.unparse(node.iter))
        for function in on_device
        for node in ast.walk(function)
    )


def used_functions(original: Original) -> Iterator[tuple[str, ast.FunctionDef]]:
    """Yields the kernel's function and every function that it can call, each with its file."""
    trees = {path: ast.parse(text) for path, text in original.files.items() if path != _UNTOUCHED_FILE}
    waiting, seen = [(original.entry, original.function)], set()
    while waiting:
        path, name = place = waiting.pop()
        if place in seen or path not in trees or name in UNTOUCHED_CALLS:
            continue
        seen.add(place)
        for node in trees[path].body:
            if isinstance(node, ast.ImportFrom) and node.level and name in [each.name for each in node.names]:
                module = Path(path).parents[node.level - 1] / f"{str(node.module).replace('.', '/')}.py"
                waiting.append((module.as_posix(), name))
            elif isinstance(node, ast.FunctionDef | ast.ClassDef) and node.name == name:
                functions = [node] if isinstance(node, ast.FunctionDef) else node.body
                yield from ((path, each) for each in functions if isinstance(each, ast.FunctionDef))
                waiting += [(path, each.id) for each in ast.walk(node) if isinstance(each, ast.Name)]
