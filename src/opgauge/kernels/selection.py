"""The kernels that one or more values of `--kernels` name."""

import os
from collections import defaultdict
from collections.abc import Collection, Iterable
from pathlib import Path, PurePath

from msgspec import structs

from opgauge.cases.packages import package_root
from opgauge.kernels.directory import KernelDirectory
from opgauge.kernels.layout import kernel_files
from opgauge.kernels.peers import Peer, find_peer
from opgauge.kernels.solutions import Solutions
from opgauge.kernels.webgpu.finding import Packages
from opgauge.records.case import Case
from opgauge.records.errors import OpgaugeError
from opgauge.records.kernel import DEVICES, Kernel, Kind

Choice = str | os.PathLike[str]


class KernelSet:
    """Built-in peers, kernel directories, solutions and WebGPU packages, side by side.

    `is_remote` says that they will run on a cluster. Solutions are matched with the definitions of `cases`.
    """

    def __init__(self, *choices: Choice, is_remote: bool = False, cases: Iterable[Case] = ()) -> None:
        if not choices:
            raise OpgaugeError("nothing to judge: no kernels are named")
        self._is_remote = is_remote
        self._definitions = {case.op: case.definition for case in cases if case.definition is not None}
        self._members = [_member(choice) for choice in dict.fromkeys(choices)]

    def __str__(self) -> str:
        return " or ".join(member.name for member in self._members)

    def assign(self, ops: Collection[str], device: str | None = None) -> dict[str, list[Kernel]]:
        """The kernels for each operator that has any; with a `device`, only those that run there."""
        found: dict[str, dict[object, Kernel]] = defaultdict(dict)
        for member in self._members:
            if isinstance(member, Peer):
                own = member.assign(ops, is_remote=self._is_remote)
            else:
                own = member.assign(ops, self._definitions)
            for op, kernels in own.items():
                found[op] |= {(each.path or each.name, each.variant, each.tunables): each for each in kernels}
        usable = {
            op: [each for each in _told_apart(found[op].values()) if device is None or self.runs_on(each, device)]
            for op in ops
        }
        return {op: kernels for op, kernels in usable.items() if kernels}

    def assign_any(self, ops: Iterable[str], device: str | None = None) -> dict[str, list[Kernel]]:
        """As `assign`, but having no kernel at all is an error."""
        distinct = dict.fromkeys(ops)
        if not (assigned := self.assign(distinct, device)):
            named = ", ".join(list(distinct)[:5]) + (", ..." if len(distinct) > 5 else "")
            unused = f"; no case is for {folders}" if (folders := self.unused_folders(distinct)) else ""
            kernel = f"{device} kernel" if device else "kernel"
            raise OpgaugeError(f"nothing to judge: {self} has no {kernel} for {named}{unused}")
        return assigned

    def unused_folders(self, ops: Collection[str]) -> str:
        """Names the kernel folders that stand for none of these operators."""
        directories = [member for member in self._members if not isinstance(member, Peer)]
        return ", or ".join(filter(None, (each.unused_folders(ops) for each in directories)))

    def device(self, asked: str | None) -> str | None:
        """The device to ask a worker for. None leaves it to take the best there is."""
        usable = [asked] if asked else list(DEVICES)
        for peer in (member for member in self._members if isinstance(member, Peer | Packages)):
            if not set(usable) & set(peer.devices):
                own, wanted = " or ".join(peer.devices), " or ".join(usable)
                raise OpgaugeError(f"--kernels {peer.name} runs on {own}, not on {wanted}")
            usable = [each for each in usable if each in peer.devices]
        return usable[0] if len(usable) == 1 else None

    @staticmethod
    def runs_on(kernel: Kernel, device: str) -> bool:
        return device in kernel.devices


def _member(choice: Choice) -> Peer | Packages | Solutions | KernelDirectory:
    if peer := find_peer(choice):
        return peer
    found = None if choice == "library" else Packages.at(choice) or Solutions.at(choice)
    # A kernel directory may have packages among its kernels.
    is_mixed = isinstance(found, Packages) and kernel_files(Path(choice))
    return KernelDirectory(choice) if found is None or is_mixed else found


def _told_apart(kernels: Collection[Kernel]) -> list[Kernel]:
    """A result names a kernel by its file's stem. Where two directories have one stem, each name gets its directory."""

    def qualified(kernel: Kernel) -> Kernel:
        own = _directory(kernel)
        others = {_directory(each) for each in kernels if each.name == kernel.name} - {own}
        depth = 1
        while any(other[-depth:] == own[-depth:] for other in others):
            depth += 1
        return structs.replace(kernel, name=str(PurePath(*own[-depth:], kernel.name))) if others else kernel

    return list(map(qualified, kernels))


def _directory(kernel: Kernel) -> tuple[str, ...]:
    """A solution has no folder that is named for its operator."""
    if kernel.kind is Kind.PACKAGE:
        return package_root(Path(kernel.path or "").parent).parts[:-1]
    return PurePath(kernel.path or "").parts[: -1 if kernel.is_solution else -2]
