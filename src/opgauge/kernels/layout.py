"""The layout of a kernel directory, which is BackendBench's: `relu/relu_implementation_v1.py`."""

import logging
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
        files = [path]
    else:
        files = sorted(path.glob(f"*/*{IMPLEMENTATION}*")) or sorted(path.glob(f"*{IMPLEMENTATION}*"))
    suffixes, found = list(KINDS), []
    for file in files:
        if file.suffix in suffixes and not file.name.startswith("."):
            outranking = map(file.with_suffix, suffixes[: suffixes.index(file.suffix)])
            if (owner := next((each for each in outranking if each in files), None)) is None:
                found.append(file)
            elif owner.suffix == ".py":
                log.warning("%s: not judged by itself, since %s has its name", file, owner.name)
    return found
