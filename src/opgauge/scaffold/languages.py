"""These are the languages that a kernel may be written in. Each has a skeleton in `templates`."""

from typing import NamedTuple


class Language(NamedTuple):
    """A language for kernels: its name in a prompt, and the suffix of its files."""

    title: str
    suffix: str = ".py"
    # The only device that it runs on, if it cannot run on all.
    device: str | None = None


LANGUAGES = {
    "triton": Language("Triton"),
    "pytorch": Language("plain PyTorch"),
    "cuda": Language("CUDA C++", ".cu", "cuda"),
    "cpp": Language("C++", ".cpp"),
    "helion": Language("Helion", device="cuda"),
    "cutedsl": Language("CuTe DSL", device="cuda"),
    "wgsl": Language("WGSL, planned in Python with opgauge.wgsl", device="webgpu"),
}
