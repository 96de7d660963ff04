"""This file sets up every test run, and skips the tests whose needs this machine does not meet."""

import os
import shutil
import sysconfig
from functools import cache
from pathlib import Path

import pytest
import torch
from hypothesis import settings

from opgauge import OpgaugeError

# Test processes run side by side, and PyTorch's spinning threads would starve each other.
os.environ["OMP_NUM_THREADS"] = "1"
torch.set_num_threads(1)

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=200, database=None)
settings.load_profile("seeded")

CORPUS_BESIDE_THE_CLONE = Path(__file__).parents[2] / "shared" / "data"


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
    if item.get_closest_marker("thorough") and os.environ.get("OPGAUGE_THOROUGH") != "1":
        pytest.skip("takes long: `make test-thorough` runs it")
    if item.get_closest_marker("nvcc"):
        _require_nvcc()
    if item.get_closest_marker("cpp"):
        _require_cpp_compiler()
    if item.get_closest_marker("webgpu") and (reason := _why_no_webgpu()):
        unavailable(reason)
    if item.get_closest_marker("sandbox"):
        from opgauge.sandbox.support import missing_support

        if reason := missing_support():
            unavailable(reason)


@pytest.fixture(autouse=True)
def seeded():
    """A kernel's own random numbers would otherwise depend on which tests ran before."""
    torch.manual_seed(0)


def unavailable(reason):
    """Skips the test. `.ci/run` installs what the tests need, so there a skip would hide a fault, and it fails."""
    (pytest.fail if os.environ.get("OPGAUGE_REQUIRE_ALL") == "1" else pytest.skip)(reason)


def _require_nvcc():
    from torch.utils.cpp_extension import CUDA_HOME

    if CUDA_HOME is None or not Path(CUDA_HOME, "bin", "nvcc").exists():
        pytest.skip("needs nvcc, from the CUDA toolkit")


def _require_cpp_compiler():
    # PyTorch calls `c++` to build an extension, and `g++` for torch.compile.
    for program in ("c++", "g++"):
        if not shutil.which(compiler := os.environ.get("CXX", program)):
            unavailable(f"needs a C++ compiler, and there is no {compiler} on the PATH")
    if not Path(sysconfig.get_path("include"), "Python.h").exists():
        unavailable("needs Python's C headers, which Debian has in python3-dev")


@cache
def _why_no_webgpu():
    """wgpu can be set up only once in a process, even if that finds no adapter, so the answer is kept."""
    # `support` imports private modules, and tests/release must also run against a release that lacks them.
    from support import runtime

    try:
        runtime("webgpu")
    except OpgaugeError as error:
        return str(error)
    return None


@pytest.fixture(scope="session")
def data():
    """Gives the folder of the public corpus. The repository does not hold it, and no script can install it."""
    if named := os.environ.get("OPGAUGE_DATA"):
        if not Path(named, "traces").is_dir():
            unavailable(f"needs the public corpus, but OPGAUGE_DATA names {named}, which has no traces folder")
        return Path(named).absolute()
    if not (CORPUS_BESIDE_THE_CLONE / "traces").is_dir():
        pytest.skip("needs the public corpus: set OPGAUGE_DATA to its folder")
    return CORPUS_BESIDE_THE_CLONE


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param
