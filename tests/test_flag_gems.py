"""The peer `flag_gems`, which is in no extra."""

from importlib.util import find_spec

import pytest
from support import make_case, opgauge

import opgauge as api

IS_INSTALLED = find_spec("flag_gems") is not None


@pytest.mark.skipif(IS_INSTALLED, reason="FlagGems is installed")
def test_without_it_the_message_says_what_to_install(tmp_path):
    done = opgauge("run", "--kernels", "flag_gems", "--out", tmp_path / "run")
    assert (done.returncode, "pip install flag-gems" in done.stderr) == (2, True)


@pytest.mark.gpu
@pytest.mark.skipif(not IS_INSTALLED, reason="needs FlagGems")
def test_it_is_judged_and_timed_beside_aten_on_the_operators_that_it_has(tmp_path):
    cases = [make_case(f"aten.{op}.default", "((T([64, 33], f32),), {})") for op in ("neg", "t")]
    had, lacked = api.run(cases, kernels="flag_gems", edge=False, out=tmp_path)
    assert had.timing.speedup > 0
    assert (lacked.status, lacked.message) == ("skipped", "FlagGems has no aten.t.default")
