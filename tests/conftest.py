import os
from pathlib import Path

import pytest
import torch
from hypothesis import settings
from support import runtime

from opgauge import OpgaugeError

# Test processes run side by side, and PyTorch's spinning threads would starve each other.
os.environ["OMP_NUM_THREADS"] = "1"
torch.set_num_threads(1)

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=200, database=None)
settings.load_profile("seeded")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
    if item.get_closest_marker("webgpu"):
        try:
            runtime("webgpu")
        except OpgaugeError as error:
            unavailable(str(error))


def unavailable(reason):
    """CI provides everything but a GPU, so there a skip would hide a fault."""
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


@pytest.fixture(scope="session")
def data():
    """The public corpus, which the repository does not hold."""
    folder = Path(os.environ.get("OPGAUGE_DATA", Path(__file__).parents[2] / "shared" / "data"))
    if not (folder / "traces").is_dir():
        unavailable("OPGAUGE_DATA does not name a folder with the public corpus: see docs/development.md")
    return folder


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param
