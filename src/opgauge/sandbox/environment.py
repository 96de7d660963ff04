"""The environment variables that confined code may see."""

import re
from collections.abc import Mapping
from pathlib import Path

# These say where the tools are and how the numerical libraries behave.
_ALLOWED = re.compile(
    r"PATH|LD_LIBRARY_PATH|LIBRARY_PATH|CPATH|CC|CXX|MAX_JOBS|LANG|LC_\w+|TZ|PYTHON(HOME|USERBASE|UTF8|HASHSEED)"
    r"|(OMP|GOMP|KMP|MKL|OPENBLAS|ONEDNN|DNNL|ATEN|CUDA|CUBLAS|CUDNN|NVIDIA|TORCH|TORCHINDUCTOR|PYTORCH|TRITON)_\w+"
)
_SECRET = re.compile(r"KEY|TOKEN|SECRET|PASSWORD|CREDENTIAL|AUTH")
_CACHES = ("TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TORCH_EXTENSIONS_DIR", "CUDA_CACHE_PATH", "XDG_CACHE_HOME")


def allowed_variables(environment: Mapping[str, str]) -> dict[str, str]:
    return {name: value for name, value in environment.items() if _ALLOWED.fullmatch(name) and not _SECRET.search(name)}


def private_variables(home: Path) -> dict[str, str]:
    """The variables that put every temporary file and compiler cache in the child's own folder."""
    caches = {name: str(home / name.lower()) for name in _CACHES}
    # Inductor's pool of compilers needs semaphores in /dev/shm, which all processes share.
    return caches | {"HOME": str(home), "TMPDIR": str(home), "TORCHINDUCTOR_COMPILE_THREADS": "1"}
