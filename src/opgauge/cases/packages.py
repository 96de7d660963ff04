"""The layout of a WebGPU package in Hugging Face's format, which is both a source of cases and a kernel."""

import os
from pathlib import Path
from typing import Annotated

from msgspec import Meta, Struct, field

from opgauge.records.json_files import has_keys, parse_json, read_text, validated

BUILD = "build/webgpu"
MANIFEST, METADATA = "manifest.json", "metadata.json"
CASE_FILES = ("bench.json", "test.json")
MAX_LISTED_FILES = 1000
# A folder of packages may have one for each publisher.
_DEEPEST = 2
_MANIFEST_KEYS = frozenset({"name", "inputs", "outputs", "variants"})
_ListedPath = Annotated[str, Meta(pattern=r"^(?!.*\.\.)[\w.-]+(/[\w.-]+)*$", max_length=200)]


class _Digest(Struct):
    """The base64 SHA-256 of each of a package's other files."""

    files: Annotated[dict[_ListedPath, str], Meta(max_length=MAX_LISTED_FILES)] = {}


class _Format(Struct, rename="camel"):
    """The version of the manifest's format."""

    manifest_spec: str


class Metadata(Struct):
    """What opgauge reads of a package's metadata.json."""

    webgpu: _Format
    digest: _Digest = field(default_factory=_Digest)


class _Named(Struct):
    """The part of a manifest that names its operator."""

    name: str
    domain: str = "ai.onnx"


def package_folders(path: Path) -> list[Path]:
    """The folder with the manifest of each package that a path stands for: one package, or a folder of them."""
    if path.name == MANIFEST and path.is_file():
        return [path.parent] if _is_package(path.parent) else []
    for depth in range(_DEEPEST + 1):
        roots = sorted(path.glob("/".join(["[!.]*"] * depth))) if depth else [path]
        if found := [folder for root in roots for folder in (root / BUILD, root) if _is_package(folder)]:
            return found
    return []


def package_root(folder: Path) -> Path:
    """The package's own folder, given the one with its manifest."""
    return folder.parents[1] if folder.match(BUILD) else folder


def is_kernel_part(file: Path) -> bool:
    """Whether a file is a package's manifest or metadata, which hold no cases."""
    return file.name in (MANIFEST, METADATA) and _is_package(file.parent)


def operator_of(folder: Path) -> str:
    named = validated(_read_json(folder / MANIFEST), _Named, folder / MANIFEST)
    return f"{named.domain}.{named.name}"


def read_metadata(file: Path) -> Metadata:
    return validated(_read_json(file), Metadata, file)


def _read_json(file: Path) -> object:
    return parse_json(read_text(file), file)


def _is_package(folder: Path) -> bool:
    """Many other things have a manifest.json, so one outside build/webgpu must look like a package's."""
    if not os.path.isfile(manifest := folder / MANIFEST):  # noqa: PTH113
        return False
    return folder.absolute().match(BUILD) or has_keys(manifest, _MANIFEST_KEYS)
