"""Finds the kernels that `--kernels` names, and which of them stand for an operator."""

import logging
import os
from collections.abc import Collection, Iterable
from importlib import metadata
from pathlib import Path

from opgauge.records.errors import OpgaugeError
from opgauge.records.job import Kernel
from opgauge.records.kernel_files import IMPLEMENTATION, SOURCE_SUFFIXES, folder_names, read_kernel

log = logging.getLogger(__name__)

LIBRARY = Path(__file__).parents[1] / "library"
# Each built-in peer, with the operators that it stands for and the devices where it runs.
PEERS = {
    "aten": ("", ("cpu", "cuda")),
    "compile": ("", ("cpu", "cuda")),
    "flag_gems": ("aten.", ("cuda",)),
    "onnxruntime": ("ai.onnx.", ("cpu",)),
}
_LIBRARY_KINDS = {"cpu": ("_torch", "_any"), "cuda": ("_triton", "_any"), "webgpu": ("_wgsl",)}


def is_peer(choice: str | os.PathLike[str]) -> bool:
    """A kernel directory could have the name of one of the later peers before the peer did."""
    is_later = choice in ("compile", "flag_gems")
    return choice in PEERS and not (is_later and any(Path(choice).glob(f"*/*{IMPLEMENTATION}*")))


class KernelSet:
    """A built-in peer, the library, a kernel directory, one operator's folder, or one file.

    The kernels of one that `travels` carry their helpers along.
    """

    def __init__(self, choice: str | os.PathLike[str], *, travels: bool = False) -> None:
        self._travels = travels
        if choice in PEERS and not is_peer(choice):
            choice = Path(choice)
        self._choice = choice
        self._by_folder: dict[str, list[Kernel]] = {}
        if choice not in PEERS:
            try:
                self._read(LIBRARY if choice == "library" else Path(os.path.abspath(choice)))  # noqa: PTH100
            except OSError as error:
                raise OpgaugeError(f"{error.filename}: {error.strerror}") from None

    def assign(self, ops: Collection[str]) -> dict[str, list[Kernel]]:
        """The kernels for each operator that has any."""
        if isinstance(self._choice, str) and self._choice in PEERS:
            peer = Kernel(name=self._choice, digest=self._gems_version() if self._choice == "flag_gems" else "")
            return {op: [peer] for op in ops if op.startswith(PEERS[self._choice][0])}
        folders = {op: [name for name in folder_names(op) if name in self._by_folder] for op in ops}
        if self._choice != "library" and self._is_older_layout(ops):
            log.warning("no folder of %s names an overload, so each stands for all overloads", self._choice)
            folders = {op: names or [_bare_name(op)] for op, names in folders.items()}
        kernels = {
            op: [each for name in names for each in self._by_folder.get(name, [])] for op, names in folders.items()
        }
        return {op: found for op, found in kernels.items() if found}

    def assign_on(self, ops: Collection[str], device: str) -> dict[str, list[Kernel]]:
        """Only those that run there."""
        usable = {op: [each for each in found if self.runs_on(each, device)] for op, found in self.assign(ops).items()}
        return {op: found for op, found in usable.items() if found}

    def assign_any(self, ops: Iterable[str], device: str | None = None) -> dict[str, list[Kernel]]:
        """Those that run on `device`, if that is known. Having none at all is an error."""
        distinct = list(dict.fromkeys(ops))
        assigned = self.assign(distinct) if device is None else self.assign_on(distinct, device)
        if not assigned:
            named = ", ".join(distinct[:5]) + (", ..." if len(distinct) > 5 else "")
            raise OpgaugeError(
                f"nothing to judge: {self._choice} has no {device + ' ' if device else ''}kernel for {named}"
            )
        return assigned

    def device(self, asked: str | None) -> str | None:
        """The device to ask a worker for. None leaves it to take the best there is."""
        if not (isinstance(self._choice, str) and self._choice in PEERS):
            return asked
        devices = PEERS[self._choice][1]
        if asked not in (None, *devices):
            raise OpgaugeError(f"--kernels {self._choice} runs on {' or '.join(devices)}, not on {asked}")
        return devices[0] if len(devices) == 1 else asked

    def runs_on(self, kernel: Kernel, device: str) -> bool:
        """`library` means its Triton kernels on a GPU, their PyTorch twins on a CPU, and WGSL on WebGPU."""
        if (kernel.path or "").endswith(".cu"):
            return device == "cuda"
        return self._choice != "library" or kernel.name.endswith(_LIBRARY_KINDS[device])

    def argument_for(self, kernel: Kernel) -> str:
        """The `--kernels` value that chooses this one."""
        return "library" if self._choice == "library" else kernel.path or kernel.name

    def _gems_version(self) -> str:
        """So that another version is judged again. A cluster may have it where this machine does not."""
        try:
            return metadata.version("flag_gems")
        except metadata.PackageNotFoundError:
            if self._travels:
                return ""
            raise OpgaugeError("--kernels flag_gems needs FlagGems: pip install flag-gems") from None

    def _is_older_layout(self, ops: Collection[str]) -> bool:
        """No folder names an overload, and one could only be meant for an overload other than `default`."""
        if any("__" in name.strip("_") and not name.startswith("ai__") for name in self._by_folder):
            return False
        return any(
            _bare_name(op) in self._by_folder and f"aten.{_bare_name(op)}.default" not in ops
            for op in ops
            if op.startswith("aten.")
        )

    def _read(self, path: Path) -> None:
        if not path.exists():
            raise OpgaugeError(f"{self._choice}: no such kernel directory, and not one of library, {', '.join(PEERS)}")
        if path.is_file():
            files = [path]
        else:
            files = sorted(path.glob(f"*/*{IMPLEMENTATION}*")) or sorted(path.glob(f"*{IMPLEMENTATION}*"))
        suffixes = list(SOURCE_SUFFIXES.values())
        for file in files:
            if file.suffix in suffixes and not file.name.startswith("."):
                outranking = map(file.with_suffix, suffixes[: suffixes.index(file.suffix)])
                if (owner := next((each for each in outranking if each in files), None)) is None:
                    self._by_folder.setdefault(file.parent.name, []).append(read_kernel(file, travels=self._travels))
                elif owner.suffix == ".py":
                    log.warning("%s: not judged by itself, since %s has its name", file, owner.name)
        if not self._by_folder:
            raise OpgaugeError(f"{self._choice}: no kernels; expected files like relu/relu_implementation_v1.py")


def _bare_name(op: str) -> str:
    return op.removeprefix("aten.").partition(".")[0]
