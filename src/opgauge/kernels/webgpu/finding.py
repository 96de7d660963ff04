"""The packages that one value of `--kernels` names: a package, a folder of them, or one on the Hub."""

import os
from collections.abc import Collection, Iterator
from pathlib import Path

from opgauge.cases import hub
from opgauge.cases.packages import MANIFEST, operator_of, package_folders, package_root
from opgauge.kernels.snapshot import digest_of
from opgauge.kernels.webgpu.metadata import check_metadata
from opgauge.kernels.webgpu.package import package_of
from opgauge.kernels.webgpu.pins import parse_pins, pinned
from opgauge.records.errors import OpgaugeError
from opgauge.records.kernel import PIN_MARK, Kernel, Kind, Snapshot
from opgauge.records.text import valid_text

TEMPLATE_SUFFIXES = (".wgsl", ".jinja")
MAX_FILES = 1000
MAX_BYTES = 2**23


class Packages:
    """One package or several. Each is read in full only when there is a case for its operator."""

    devices = ("webgpu",)

    def __init__(self, name: str, folders: list[Path], pins: str = "") -> None:
        self.name, self._pins = name, pins
        self._operators = {folder: operator_of(folder) for folder in folders}
        self._kernels: dict[Path, Kernel] = {}

    @classmethod
    def at(cls, choice: str | os.PathLike[str]) -> "Packages | None":
        """None if it names no package."""
        place, pins = os.fspath(choice), ""
        if PIN_MARK in place and not os.path.exists(place):  # noqa: PTH110
            place, _, pins = place.rpartition(PIN_MARK)
        if place.startswith(hub.PREFIX):
            return cls(place, [hub.hub_package(place)], pins)
        try:
            folders = package_folders(Path(os.path.abspath(place)))  # noqa: PTH100
        except OSError as error:
            raise OpgaugeError(f"{error.filename}: {error.strerror}") from None
        if valid_text(text := "".join(map(str, folders))) != text:
            raise OpgaugeError(f"a package's path is not UTF-8 text; rename it: {place!r}")
        return cls(place, folders, pins) if folders else None

    def assign(self, ops: Collection[str], _: object = None) -> dict[str, list[Kernel]]:
        """The kernels for each operator that has any."""
        found: dict[str, list[Kernel]] = {}
        for folder, op in self._operators.items():
            if op in ops:
                if folder not in self._kernels:
                    self._kernels[folder] = self._kernel(folder)
                found.setdefault(op, []).append(self._kernels[folder])
        return found

    def unused_folders(self, ops: Collection[str]) -> str | None:
        if not (unused := [op for op in self._operators.values() if op not in ops]):
            return None
        more = f" and {len(unused) - 1:,} more" if len(unused) > 1 else ""
        return f"the package for {unused[0]}{more} in {self.name}"

    def _kernel(self, folder: Path) -> Kernel:
        try:
            snapshot = read_package(folder)
            check_metadata(folder, dict(snapshot.files))
        except OSError as error:
            raise OpgaugeError(f"{error.filename}: {error.strerror}") from None
        root, is_on_hub = package_root(folder), self.name.startswith(hub.PREFIX)
        kernel = Kernel(
            name=self.name.removeprefix(hub.KERNELS) if is_on_hub else root.name,
            kind=Kind.PACKAGE,
            snapshot=snapshot,
            digest=digest_of(snapshot),
            devices=self.devices,
            selector=self.name if is_on_hub else str(root),
        )
        return pinned(kernel, *parse_pins(self._pins, package_of(snapshot).manifest))


def read_package(folder: Path) -> Snapshot:
    """The snapshot of the package whose manifest is in this folder."""
    return Snapshot(origin=str(folder), entry=MANIFEST, files=tuple(sorted(_files(folder))))


def _files(folder: Path) -> Iterator[tuple[str, bytes]]:
    """The manifest and the templates. The case files are left out, so that an edit to those reruns nothing."""
    templates = (path for path in folder.rglob("*") if path.suffix in TEMPLATE_SUFFIXES and path.is_file())
    size = 0
    for count, path in enumerate([folder / MANIFEST, *templates], 1):
        if (size := size + path.stat().st_size) > MAX_BYTES or count > MAX_FILES:
            limits = f"{MAX_FILES:,} files and {MAX_BYTES:,} bytes"
            raise OpgaugeError(f"{folder}: its manifest and templates are past the limit of {limits}")
        yield valid_text(path.relative_to(folder).as_posix()), path.read_bytes()
