"""This module names files that people bring in the hope of cases, but that hold none, and says what to bring."""

import re
import shlex
from pathlib import Path

from opgauge.records.errors import CaseFileError

_PROFILE = "export a profile from torch.profiler.profile(record_shapes=True), or run `opgauge trace SCRIPT`"
_NO_SHAPES = f"has no operators with their arguments: {_PROFILE}"
_WEIGHTS = "holds a model, but not the calls that it makes: run `opgauge trace` on a script that uses it"
_BY_SUFFIX = {
    (".nsys-rep", ".qdrep", ".qdstrm", ".nvvp"): f"an Nsight Systems or nvprof report {_NO_SHAPES}",
    (".ncu-rep",): f"an Nsight Compute report {_NO_SHAPES}",
    (".pftrace", ".perfetto-trace"): "a Perfetto trace is not read: give the JSON that the profiler wrote",
    (".xplane.pb",): f"an XProf profile {_NO_SHAPES}",
    (".et",): "a Chakra trace in protobuf is not read: give the JSON execution trace that it was made from",
    (".pickle", ".pkl"): f"a pickle, such as a memory snapshot, is never loaded: {_PROFILE}",
    (".pt", ".pth", ".pt2", ".ckpt"): f"a PyTorch checkpoint {_WEIGHTS}",
    (".safetensors",): f"a safetensors file {_WEIGHTS}",
    (".gguf",): f"a GGUF file {_WEIGHTS}",
    (".zip", ".tar", ".tgz", ".tar.gz", ".zst", ".xz", ".bz2"): "this is an archive: unpack it first",
}
_BY_START = {
    rb"\x1f\x8b": "this gzip file holds no profile, and only profiles are read zipped: unpack it first",
    rb"version https://git-lfs": "this is a Git LFS pointer: fetch the file with `git lfs pull`",
    rb"\s*-{5,}[ -]*\r?\n\s*Name\s+Self CPU": f"the profiler's printed table has no dtypes: {_PROFILE}",
}


def refuse_unusable(path: Path) -> None:
    """Raises CaseFileError for a file of a known format that holds no cases."""
    name = path.name.lower()
    if name.endswith(".onnx"):
        raise CaseFileError(f"a model is no case file: record its cases with `opgauge trace {shlex.quote(str(path))}`")
    for suffixes, cause in _BY_SUFFIX.items():
        if name.endswith(suffixes):
            raise CaseFileError(cause)
    if path.is_file():
        with path.open("rb") as file:
            start = file.read(2**12)
        for pattern, cause in _BY_START.items():
            if re.match(pattern, start):
                raise CaseFileError(cause)
