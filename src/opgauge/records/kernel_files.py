"""A kernel and its files: reading it from a kernel directory, and laying it out again somewhere else."""

import hashlib
from pathlib import Path

from msgspec import structs

from opgauge.records.job import Kernel

IMPLEMENTATION = "_implementation"
# Where files share a stem, the first of these is the kernel, and the others are its parts.
SOURCE_SUFFIXES = {"python": ".py", "cuda": ".cu", "cpp": ".cpp"}
_HEADER_SUFFIXES = (".h", ".hpp", ".cuh")


def is_compiled(kernel: Kernel) -> bool:
    return kernel.path is not None and not kernel.path.endswith(".py")


def function_name(folder: str, suffix: str) -> str:
    return f"{folder}_kernel_impl" if suffix == ".py" else folder


def folder_names(op: str) -> list[str]:
    """The names of a folder that stands for the operator. The last is the usual one."""
    name = op.removeprefix("aten.")
    return [each.replace(".", "__") for each in dict.fromkeys([name, name.removesuffix(".default")])]


def read_kernel(file: Path, *, travels: bool = False) -> Kernel:
    # It may load the helper modules and shaders near it, so an edit to one of those changes the kernel too.
    near = sorted([*file.parent.glob("[!.]*"), *file.parent.parent.glob("[!.]*")])
    helpers = tuple(
        (str(each.relative_to(file.parent.parent)), each.read_bytes())
        for each in near
        if each != file and _is_helper(each, file) and each.is_file()
    )
    kernel = kernel_of(file, file.read_bytes(), helpers)
    return kernel if travels else structs.replace(kernel, helpers=None)


def kernel_of(file: Path, source: bytes, helpers: tuple[tuple[str, bytes], ...] = ()) -> Kernel:
    digest = hashlib.sha256(source)
    for _, content in helpers:
        digest.update(hashlib.sha256(content).digest())
    return Kernel(
        name=file.stem,
        path=str(file),
        function=function_name(file.parent.name, file.suffix),
        source=source,
        digest=digest.hexdigest()[:32],
        helpers=helpers,
    )


def lay_out(kernel: Kernel, folder: Path) -> Kernel:
    """Writes one that travels as a kernel directory of its own."""
    if kernel.helpers is None or kernel.path is None:
        return kernel
    file = folder.joinpath(*Path(kernel.path).parts[-2:])
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_bytes(kernel.source)
    for path, content in kernel.helpers:
        (folder / path).write_bytes(content)
    return structs.replace(kernel, path=str(file), helpers=None)


def _is_helper(path: Path, kernel: Path) -> bool:
    if kernel.suffix != ".py":
        return path.suffix in _HEADER_SUFFIXES or path == kernel.with_suffix(".cpp")
    return path.suffix == ".wgsl" or (path.suffix == ".py" and IMPLEMENTATION not in path.name)
