"""A kernel as plain data: what kind it is, and the bytes of every file that it can load."""

from enum import StrEnum
from pathlib import PurePath

from msgspec import Struct, structs

DEVICES = ("cpu", "cuda", "webgpu")

# In a package's name, this comes before the variant and the tunables that are fixed.
PIN_MARK = "#"
# The value of a package's tunable.
Tunable = bool | int | float | str


class Kind(StrEnum):
    """What a kernel is written in, which decides its loader."""

    # A built-in implementation to compare with, such as ATen itself. It has no files.
    PEER = "peer"
    PYTHON = "python"
    CUDA = "cuda"
    CPP = "cpp"
    # A function or a module that was given to `check`.
    CALLABLE = "callable"
    # A solution of flashinfer-bench or SOL-ExecBench, in any language.
    JSON = "json"
    # A WebGPU package in Hugging Face's format: a manifest and WGSL templates.
    PACKAGE = "package"


class Snapshot(Struct, frozen=True, kw_only=True):
    """A copy of a kernel's files, taken once. Workers run this copy, so a later edit cannot change a result."""

    # The folder that the files were read from, which need not exist where the kernel runs. Paths below start there.
    origin: str
    # The file that defines the kernel's function.
    entry: str
    # Each path with its bytes. A path that ends in a slash is a folder.
    files: tuple[tuple[str, bytes], ...]


class Kernel(Struct, frozen=True, kw_only=True):
    """An implementation under test."""

    name: str
    kind: Kind = Kind.PEER
    function: str = ""
    snapshot: Snapshot | None = None
    # Identifies what runs: the hash of the snapshot, or a peer's version.
    digest: str = ""
    devices: tuple[str, ...] = DEVICES
    # The value of --kernels that chooses it.
    selector: str = ""
    # Tells apart submissions of the same source, which must not share a worker.
    ticket: int = 0
    # Whether it is in another benchmark's layout, and not in a kernel directory.
    is_solution: bool = False
    # For a package: the variant to run and the tunables to change, where those are not left to its manifest.
    variant: str | None = None
    tunables: tuple[tuple[str, Tunable], ...] = ()
    # Whether the run chose those, so that a job does not count if they do not apply to its case.
    is_alternative: bool = False

    @property
    def is_peer(self) -> bool:
        return self.kind is Kind.PEER

    @property
    def unpinned(self) -> "Kernel":
        """What a package's variants and settings have in common. They run no Python, so they can share a worker."""
        if self.kind is not Kind.PACKAGE:
            return self
        return structs.replace(self, name="", selector="", variant=None, tunables=(), is_alternative=False)

    @property
    def is_compiled(self) -> bool:
        if self.kind is Kind.JSON and self.snapshot is not None:
            return not self.snapshot.entry.endswith(".py")
        return self.kind in (Kind.CUDA, Kind.CPP)

    @property
    def runs_a_compiler(self) -> bool:
        """Whether loading it may take a compiler's minutes, as a KernelBench solution's `load_inline` does."""
        files = self.snapshot.files if self.snapshot and self.kind in (Kind.PYTHON, Kind.JSON) else ()
        return self.is_compiled or any(b"load_inline" in content for _, content in files)

    @property
    def mentions_triton(self) -> bool:
        return self.snapshot is not None and any(b"triton" in content for _, content in self.snapshot.files)

    @property
    def path(self) -> str | None:
        """Its file, as the user knows it."""
        return None if self.snapshot is None else str(PurePath(self.snapshot.origin, self.snapshot.entry))
