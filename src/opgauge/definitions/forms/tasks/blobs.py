"""Finds and reads the tensors that workloads keep in safetensors files."""

import hashlib
import os
from pathlib import Path, PurePath
from typing import Any

import safetensors

from opgauge.definitions.forms.tasks.schema import Blob, StoredInput
from opgauge.records.arguments import DTYPES, Dtype

_LFS_POINTER = b"version https://git-lfs"
_CODES = {"BOOL": Dtype.b8, "F8_E4M3": Dtype.f8e4m3fn, "F8_E5M2": Dtype.f8e5m2}


class MissingBlob(Exception):
    """This is raised for a file that has not been downloaded. Its message names the file."""


def find_blob(stored: StoredInput, shape: tuple[int, ...], dtype: Dtype, roots: list[Path], origin: Path) -> Blob:
    """Raises MissingBlob, or ValueError if the file has no such tensor. The blob's path starts at `origin`."""
    file = _locate(stored.path, roots)
    tensor = _tensor(file, stored.tensor_key)
    if (tuple(tensor["shape"]), _CODES.get(tensor["dtype"]) or DTYPES.get(tensor["dtype"].lower())) != (shape, dtype):
        found, wanted = f"{tensor['dtype']} {tensor['shape']}", f"{dtype.torch_name} {list(shape)}"
        raise ValueError(f"`{stored.tensor_key}` in {file} is {found}, but the definition needs {wanted}")
    digest = hashlib.sha256(tensor["data"]).hexdigest()
    return Blob(path=os.path.relpath(file, origin), key=stored.tensor_key, sha256=digest)


def read_blob(blob: Blob, origin: str) -> bytearray:
    file = Path(os.path.normpath(Path(origin, blob.path)))
    content = bytearray(_tensor(file, blob.key)["data"])
    if hashlib.sha256(content).hexdigest() != blob.sha256:
        raise ValueError(f"{file} has changed since the cases were listed")
    return content


def _tensor(file: Path, key: str) -> dict[str, Any]:
    """Its `dtype`, `shape` and `data`. This is the library's one reader that takes bfloat16 without importing torch."""
    if (content := file.read_bytes()).startswith(_LFS_POINTER):
        raise MissingBlob(f"{file} is a Git LFS pointer; run git lfs pull")
    try:
        return dict(safetensors.deserialize(content))[key]  # type: ignore[no-any-return, no-untyped-call]
    except safetensors.SafetensorError as error:
        raise ValueError(f"{file} is not a safetensors file: {error}") from None
    except KeyError:
        raise ValueError(f"{file} has no tensor `{key}`") from None


def _locate(path: str, roots: list[Path]) -> Path:
    """A path may start with folders that lead to one of the roots, so those are dropped one by one."""
    parts = PurePath(path).parts
    files = (root.joinpath(*parts[at:]) for at in range(len(parts)) for root in roots)
    if (file := next((each for each in files if os.path.isfile(each)), None)) is None:  # noqa: PTH113
        raise MissingBlob(f"{path} is missing")
    return Path(os.path.abspath(file))  # noqa: PTH100
