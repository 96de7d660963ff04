"""Makes a kernel from its files, and writes its snapshot out again where it is to run."""

import fcntl
import hashlib
import os
import re
from pathlib import Path, PurePath

from msgspec import msgpack

from opgauge.kernels.layout import KINDS, function_name
from opgauge.kernels.reachable import NATIVE_SUFFIXES, Reachable
from opgauge.records.errors import OpgaugeError
from opgauge.records.kernel import DEVICES, Kernel, Kind, Snapshot


def read_kernel(file: Path) -> Kernel:
    """The kernel in a file of a kernel directory, with all that it can load."""
    return _kernel(read_snapshot(file))


def read_snapshot(file: Path) -> Snapshot:
    try:
        found = Reachable(file)
    except OSError as error:
        raise OpgaugeError(f"{error.filename}: {error.strerror}") from None
    origin = os.path.commonpath([file.parent.parent, *found.files, *found.folders])
    files = {str(path.relative_to(origin)): content for path, content in found.files.items()}
    files |= {f"{folder.relative_to(origin)}/": b"" for folder in found.folders}
    return Snapshot(origin=origin, entry=str(file.relative_to(origin)), files=tuple(sorted(files.items())))


def kernel_from_source(entry: str, source: bytes) -> Kernel:
    """A kernel of one file that is on no disk. `entry` is the place that it would have in a kernel directory."""
    return _kernel(Snapshot(origin="", entry=entry, files=((entry, source),)))


def _kernel(snapshot: Snapshot) -> Kernel:
    entry = PurePath(snapshot.entry)
    kind = KINDS[entry.suffix]
    return Kernel(
        name=entry.stem,
        kind=kind,
        function=function_name(entry.parent.name, entry.suffix),
        snapshot=snapshot,
        digest=digest_of(snapshot),
        devices=("cuda",) if kind is Kind.CUDA else DEVICES,
        selector=str(PurePath(snapshot.origin, entry)),
    )


def digest_of(snapshot: Snapshot, *, wherever_it_is: bool = False) -> str:
    """The hash of its files and their paths. `wherever_it_is` takes those from the entry's folder, without its name."""
    start = PurePath("/", snapshot.entry).parent

    def encoded(path: str) -> bytes:
        return os.fsencode(os.path.relpath(f"/{path}", start) if wherever_it_is else path)

    named = [(encoded(path), content) for path, content in snapshot.files]
    return hashlib.sha256(
        msgpack.encode((encoded(snapshot.entry), sorted(named) if wherever_it_is else named))
    ).hexdigest()[:32]


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "opgauge")


def write_snapshot(kernel: Kernel, scratch: Path) -> Path:
    """Gives the folder that now stands for the snapshot's origin.

    That is `scratch`, unless a C++ compiler may see the files. A build is reused only while its paths and their
    times stay the same, so such a kernel gets a lasting folder, in which only a file that differs is written.
    """
    assert kernel.snapshot is not None
    files = kernel.snapshot.files
    if not any(path.endswith(NATIVE_SUFFIXES) or b"cpp_extension" in content for path, content in files):
        write_files(files, scratch)
        return scratch
    folder = _lasting_folder(kernel)
    folder.mkdir(parents=True, exist_ok=True)
    with folder.with_suffix(".lock").open("a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        write_files(files, folder)
    return folder


def with_original_paths(message: str, kernel: Kernel, scratch: Path) -> str:
    """A message about the written snapshot, made to name the user's own files."""
    if kernel.snapshot is None:
        return message
    origin = kernel.snapshot.origin and f"{kernel.snapshot.origin.rstrip('/')}/"
    # A confined kernel has both folders inside one of its own.
    confined = rf"sandbox-\w+/(kernel|[\w/]+/{kernel.digest})/"
    message = re.sub(rf"{re.escape(str(scratch))}/({confined})?", lambda _: origin, message)
    return message.replace(f"{_lasting_folder(kernel)}/", origin)


def _lasting_folder(kernel: Kernel) -> Path:
    return cache_folder() / "snapshots" / kernel.digest


def write_files(files: tuple[tuple[str, bytes], ...], folder: Path) -> None:
    for name, content in files:
        path = folder / name
        (path if name.endswith("/") else path.parent).mkdir(parents=True, exist_ok=True)
        if not (name.endswith("/") or (path.exists() and path.read_bytes() == content)):
            path.write_bytes(content)
