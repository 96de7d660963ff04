"""This module writes a package's metadata.json. Hugging Face's loader refuses a file that differs from its digest."""

import base64
import codecs
import hashlib
import json
import re
from pathlib import Path
from typing import Any

from opgauge.cases.packages import CASE_FILES, MANIFEST, METADATA
from opgauge.kernels.webgpu.finding import read_package
from opgauge.kernels.webgpu.manifest import SPEC
from opgauge.kernels.webgpu.package import Package
from opgauge.records.errors import OpgaugeError
from opgauge.records.json_files import parse_json, read_text

_TEMPLATE_PATH = re.compile(r"(?!.*\.\.)([\w.-]+/)*[\w.-]+\.wgsl(\.jinja)?", re.ASCII)


def metadata_for(folder: Path) -> dict[str, Any]:
    """The metadata of the package whose manifest is in this folder. It keeps other keys, such as `license`."""
    snapshot, file = read_package(folder), folder / METADATA
    package = Package(snapshot)
    if not isinstance(old := parse_json(read_text(file), file) if file.exists() else {}, dict):
        raise OpgaugeError(f"{file}: expected an object; delete the file to start it anew")
    cases = {name: (folder / name).read_bytes() for name in CASE_FILES if (folder / name).is_file()}
    variants = {
        variant.id: sorted({name for step in variant.shader_passes() for name in package.files_of(step.shader)})
        for variant in package.manifest.variants
    }
    templates = {name for names in variants.values() for name in names}
    files = {name: content for name, content in snapshot.files if name in (MANIFEST, *templates)}
    for name in templates:
        if name not in files or not _TEMPLATE_PATH.fullmatch(name):
            raise OpgaugeError(f"{folder / name}: Hugging Face's loader needs a plain name such as tile.wgsl.jinja")
    digests = {name: _digest(folder / name, content) for name, content in sorted((files | cases).items())}
    return old | {
        "name": package.manifest.op,
        "version": old.get("version", 1),
        "backend": {"type": "webgpu"},
        "digest": {"algorithm": "sha256", "files": digests},
        "webgpu": {"manifestSpec": SPEC, "variants": variants},
    }


def write_metadata(folder: Path) -> Path:
    try:
        (folder / METADATA).write_text(f"{json.dumps(metadata_for(folder), indent=2)}\n", newline="\n")
    except OSError as error:
        raise OpgaugeError(f"{error.filename}: {error.strerror}") from None
    return folder / METADATA


def _digest(file: Path, content: bytes) -> str:
    if content.startswith(codecs.BOM_UTF8):
        # A browser drops the mark before the loader hashes the text, so no digest would be right for both.
        raise OpgaugeError(f"{file}: it starts with a byte order mark; save it as UTF-8 without one")
    return base64.b64encode(hashlib.sha256(content).digest()).decode()
