"""The layout of a kernel directory, which is BackendBench's: `relu/relu_implementation_v1.py`."""

import logging
from collections.abc import Iterable
from pathlib import Path

from opgauge.records.definition import BACKWARD
from opgauge.records.kernel import Kind

log = logging.getLogger(__name__)

IMPLEMENTATION = "_implementation"
# Where files share a stem, the first of these is the kernel, and the others are its parts.
SOURCE_SUFFIXES = {Kind.PYTHON: ".py", Kind.CUDA: ".cu", Kind.CPP: ".cpp"}
KINDS = {suffix: kind for kind, suffix in SOURCE_SUFFIXES.items()}
HEADER_SUFFIXES = (".h", ".hpp", ".cuh")


def function_name(folder: str, suffix: str) -> str:
    name = f"_{folder}" if folder[:1].isdigit() else folder
    return f"{name}_kernel_impl" if suffix == ".py" else name


def folder_names(op: str) -> list[str]:
    """The names of a folder that stands for the operator. The last is the usual one."""
    if op.endswith(BACKWARD) and op.count(".") == 1:
        # One kernel has both passes of a definition.
        return [op.replace(".", "__"), op.removesuffix(BACKWARD)]
    name = op.removeprefix("aten.")
    return [each.replace(".", "__") for each in dict.fromkeys([name, name.removesuffix(".default")])]


def kernel_files(path: Path) -> list[Path]:
    """The file of each kernel in a kernel directory, in one operator's folder, or in one file."""
    if path.is_file():
        files = _sources([path])
    else:
        files = _sources(path.glob(f"*/*{IMPLEMENTATION}*")) or _sources(path.glob(f"*{IMPLEMENTATION}*"))
    suffixes, found = list(KINDS), []
    for file in files:
        outranking = map(file.with_suffix, suffixes[: suffixes.index(file.suffix)])
        if (owner := next((each for each in outranking if each in files), None)) is None:
            found.append(file)
        elif owner.suffix == ".py":
            log.warning("%s: not judged by itself, since %s has its name", file, owner.name)
    return found


def _sources(files: Iterable[Path]) -> list[Path]:
    """Leaves out what tools put beside a kernel under its name, such as Python's bytecode and an editor's copies."""
    return sorted(file for file in files if file.suffix in KINDS and not file.name.startswith("."))
