"""The digest by which run folders knew a kernel before kernels had snapshots, so that `enable` still takes those."""

import hashlib
from pathlib import Path

from opgauge.kernels.layout import HEADER_SUFFIXES, IMPLEMENTATION
from opgauge.records.kernel import Kernel


def early_digest(kernel: Kernel) -> str | None:
    """It hashed only the kernel's file and some files near it. None if the kernel can load another."""
    assert kernel.snapshot is not None
    origin = Path(kernel.snapshot.origin)
    file, contents = origin / kernel.snapshot.entry, {origin / path: each for path, each in kernel.snapshot.files}
    near = sorted([*file.parent.glob("[!.]*"), *file.parent.parent.glob("[!.]*")])
    helpers = [each for each in near if each != file and _was_hashed(each, file) and each.is_file()]
    if not contents.keys() <= {file, *helpers}:
        return None
    digest = hashlib.sha256(contents[file])
    for helper in helpers:
        digest.update(hashlib.sha256(contents[helper] if helper in contents else helper.read_bytes()).digest())
    return digest.hexdigest()[:32]


def _was_hashed(path: Path, kernel: Path) -> bool:
    if kernel.suffix != ".py":
        return path.suffix in HEADER_SUFFIXES or path == kernel.with_suffix(".cpp")
    return path.suffix == ".wgsl" or (path.suffix == ".py" and IMPLEMENTATION not in path.name)
