"""This module holds a package against its metadata.json, which has the format's version and a digest of each file."""

import base64
import hashlib
import logging
from collections.abc import Mapping
from pathlib import Path

from opgauge.cases.packages import METADATA, read_metadata
from opgauge.kernels.webgpu.manifest import SPEC
from opgauge.records.errors import OpgaugeError

log = logging.getLogger(__name__)

FILES_NAMED = 5


def check_metadata(folder: Path, judged: Mapping[str, bytes]) -> None:
    """Refuses another version of the format. A digest that differs is only a notice, since authors edit packages."""
    if not (folder / METADATA).exists():
        log.warning("%s: it has no %s, so its digests were not checked", folder, METADATA)
        return
    metadata = read_metadata(folder / METADATA)
    if (spec := metadata.webgpu.manifest_spec) != SPEC:
        raise OpgaugeError(f"{folder / METADATA}: its manifestSpec is {spec!r}, and opgauge reads only {SPEC!r}")
    listed = metadata.digest.files
    absent = [name for name in listed if not (folder / name).is_file()]
    changed = [name for name in listed if name not in absent and _digest(folder / name) != listed[name]]
    troubles = {
        "the digest does not match for": changed,
        "there is no digest for": [name for name in judged if name not in listed],
        "there is a digest but no file for": absent,
    }
    for trouble, names in troubles.items():
        if names:
            more = f" and {len(names) - FILES_NAMED:,} more" if len(names) > FILES_NAMED else ""
            log.warning("%s: %s %s%s", folder / METADATA, trouble, ", ".join(names[:FILES_NAMED]), more)


def _digest(file: Path) -> str:
    with file.open("rb") as content:
        return base64.b64encode(hashlib.file_digest(content, "sha256").digest()).decode()
