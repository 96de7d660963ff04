"""Reads the solutions of flashinfer-bench and SOL-ExecBench: JSON files that hold their sources and how to run them."""

import os
from pathlib import Path, PurePosixPath
from typing import Annotated, Literal

from msgspec import Meta, Struct, field, msgpack, structs

from opgauge.kernels.snapshot import digest_of
from opgauge.records.errors import OpgaugeError
from opgauge.records.json_files import has_keys, parse_json, read_text, validated
from opgauge.records.kernel import Kernel, Kind, Snapshot
from opgauge.records.text import valid_text

_KEYS = frozenset({"name", "definition", "spec", "sources"})
# The file of a snapshot that holds its `Spec`. The sources are in a folder that has the JSON file's name.
_SPEC_FILE = "spec"
COMPILED_SUFFIXES = (".cu", ".cpp", ".cc", ".cxx", ".c")
LONGEST_PATH = 255


class CompileOptions(Struct, frozen=True, kw_only=True):
    """A compiled solution's flags, with SOL-ExecBench's defaults."""

    cflags: list[str] = []
    cuda_cflags: list[str] = field(default_factory=lambda: ["-O3", "--use_fast_math"])
    ld_flags: list[str] = []


class Spec(Struct, frozen=True, kw_only=True):
    """How a solution is built and called. flashinfer-bench gives one `language`, and SOL-ExecBench `languages`."""

    # As `file::function`.
    entry_point: str
    language: str | None = None
    languages: list[str] = []
    dependencies: list[str] = []
    # Whether the outputs follow the inputs as arguments, for it to fill.
    destination_passing_style: bool = True
    binding: Literal["torch", "tvm-ffi"] | None = None
    compile_options: CompileOptions | None = None


class _Source(Struct, frozen=True):
    """One file. Without content, it is read from beside the solution."""

    path: str
    content: str | None = None


class _Solution(Struct, frozen=True, kw_only=True):
    """What a solution's file holds."""

    name: Annotated[str, Meta(min_length=1)]
    spec: Spec
    sources: list[_Source]


class _Heading(Struct, frozen=True):
    """The part of a solution that is read even if no case is for it."""

    definition: str


def is_solution(file: Path) -> bool:
    """A file that is too damaged to tell by its content is known by its name, or by a folder's."""
    is_named = file.name.startswith("solution") or "solutions" in file.parts
    return file.suffix.lower() == ".json" and has_keys(file, _KEYS, if_damaged=is_named)


def definition_of(file: Path) -> str:
    """The name of the definition that a solution says it is for."""
    return validated(parse_json(read_text(file), file), _Heading, file).definition


def read_solution(file: Path) -> Kernel:
    if valid_text(text := str(file)) != text:
        raise OpgaugeError(f"the solution's path is not UTF-8 text; rename it: {text!r}")
    solution = validated(parse_json(read_text(file), file), _Solution, file)
    spec, sources = solution.spec, _sources(solution, file)
    path, _, function = spec.entry_point.rpartition("::")
    if not function or (entry := PurePosixPath(path)) not in sources:
        raise OpgaugeError(
            f"{file}: the entry point must be FILE::FUNCTION, for a file in `sources`, but it is {spec.entry_point!r}"
        )
    if entry.suffix not in (".py", *COMPILED_SUFFIXES):
        raise OpgaugeError(f"{file}: the entry point must be in a Python, C++ or CUDA file, but it is in {entry}")
    binds_torch = bool(spec.languages) or any(b"PYBIND11_MODULE" in each for each in sources.values())
    spec = structs.replace(
        spec,
        language=None,
        languages=[each.lower() for each in (*spec.languages, spec.language) if each],
        binding=spec.binding or ("torch" if binds_torch else "tvm-ffi"),
    )
    files = {f"{file.name}/{path}": content for path, content in sources.items()} | {_SPEC_FILE: msgpack.encode(spec)}
    snapshot = Snapshot(origin=str(file.parent), entry=f"{file.name}/{entry}", files=tuple(sorted(files.items())))
    return Kernel(
        name=solution.name,
        kind=Kind.JSON,
        function=function,
        snapshot=snapshot,
        digest=digest_of(snapshot),
        selector=str(file),
        is_solution=True,
    )


def spec_of(snapshot: Snapshot) -> Spec:
    """Its `languages` and its `binding` are filled in."""
    return msgpack.decode(dict(snapshot.files)[_SPEC_FILE], type=Spec)


def _sources(solution: _Solution, file: Path) -> dict[PurePosixPath, bytes]:
    """The paths are not trusted. None may lead out of the snapshot, or out of the solution's folder."""
    sources: dict[PurePosixPath, bytes] = {}
    for number, source in enumerate(solution.sources):
        path, place = PurePosixPath(source.path), f"{file}: the path {source.path[:80]!r} at `$.sources[{number}]`"
        is_plain = source.path.isprintable() and len(source.path.encode()) <= LONGEST_PATH
        if not (is_plain and path.parts) or path.is_absolute() or ".." in path.parts:
            raise OpgaugeError(f"{place} must be a relative one, without `..`")
        if any(path.is_relative_to(other) or other.is_relative_to(path) for other in sources):
            raise OpgaugeError(f"{place} clashes with an earlier one")
        beside = file.parent / path
        if source.content or not beside.is_file():
            if source.content is None:
                raise OpgaugeError(f"{place} has no `content`, and there is no such file beside the solution")
            sources[path] = source.content.encode()
        elif Path(os.path.realpath(beside)).is_relative_to(file.parent.resolve()):
            sources[path] = read_text(beside).encode()
        else:
            raise OpgaugeError(f"{place} is a link that leads out of the solution's folder")
    return sources
