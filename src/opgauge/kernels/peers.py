"""The built-in peers: stock implementations that `--kernels` names, to compare with. `loaders.peers` runs them."""

import os
from collections.abc import Collection
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

from opgauge.kernels.layout import IMPLEMENTATION
from opgauge.records.arguments import ONNX_DOMAINS
from opgauge.records.errors import OpgaugeError
from opgauge.records.kernel import Kernel


@dataclass(frozen=True)
class Peer:
    """A built-in implementation of every operator whose name starts with `prefix`."""

    name: str
    devices: tuple[str, ...]
    prefix: str | tuple[str, ...] = ""
    # The package that provides it, where that is no dependency of opgauge's.
    package: str | None = None
    # Whether a kernel directory of the same name is meant instead, since such a directory may be older than the peer.
    yields_to_directory: bool = False

    def assign(self, ops: Collection[str], *, is_remote: bool) -> dict[str, list[Kernel]]:
        kernel = Kernel(name=self.name, digest=self._version(is_remote), devices=self.devices, selector=self.name)
        return {op: [kernel] for op in ops if op.startswith(self.prefix)}

    def _version(self, is_remote: bool) -> str:
        """So that another version is judged again. A cluster may have the package where this machine does not."""
        try:
            return metadata.version(self.package) if self.package else ""
        except metadata.PackageNotFoundError:
            if is_remote:
                return ""
            raise OpgaugeError(f"--kernels {self.name} is not installed: pip install {self.package}") from None


PEERS = {
    peer.name: peer
    for peer in (
        Peer("aten", ("cpu", "cuda")),
        Peer("compile", ("cpu", "cuda"), yields_to_directory=True),
        Peer("flag_gems", ("cuda",), prefix="aten.", package="flag-gems", yields_to_directory=True),
        Peer("onnxruntime", ("cpu",), prefix=ONNX_DOMAINS),
    )
}


def find_peer(choice: str | os.PathLike[str]) -> Peer | None:
    """The peer that a value of `--kernels` names. A path object never names one."""
    peer = PEERS.get(choice) if isinstance(choice, str) else None
    return None if peer and peer.yields_to_directory and any(Path(choice).glob(f"*/*{IMPLEMENTATION}*")) else peer
