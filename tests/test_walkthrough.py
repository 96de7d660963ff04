"""Runs docs/guides/walkthrough.md as it is written."""

import os
import re
import subprocess
import sys
from pathlib import Path

PAGE = Path(__file__).parents[1] / "docs" / "guides" / "walkthrough.md"


def test_the_walkthrough_goes_from_a_model_to_its_own_kernel(tmp_path):
    env = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}", "CUDA_VISIBLE_DEVICES": ""}
    printed = ""
    for language, block in re.findall(r"```(\w+)\n(.*?)```", PAGE.read_text(), re.DOTALL):
        if language == "python":
            (tmp_path / block.partition("\n")[0].removeprefix("# ")).write_text(block)
        elif language == "sh":
            done = subprocess.run(["sh", "-ec", block], cwd=tmp_path, env=env, capture_output=True, text=True)
            assert done.returncode == 0, done.stdout + done.stderr
            printed = done.stdout
        else:
            assert [line for line in block.splitlines() if line not in printed] == [], printed
    assert "silu_implementation_v1" in printed
    assert (tmp_path / "my-run" / "report.html").exists()
