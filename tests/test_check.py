"""`opgauge.check` judges callables from a test, a script or a notebook."""

import os
import re
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import torch

import opgauge

NOTEBOOK = '''
import linecache
CELL = """
import torch, triton, triton.language as tl, opgauge

@triton.jit
def twice(x):
    return x * FACTOR

@triton.jit
def double(source, target, count, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(target + at, twice(tl.load(source + at, mask=at < count).to(tl.float32)), mask=at < count)

def kernel(x):
    out = torch.empty(x.shape, dtype=x.dtype, device=x.device)
    double[(triton.cdiv(x.numel(), 512),)](x, out, x.numel(), BLOCK=512)
    return out

FACTOR = tl.constexpr(2)
result = opgauge.check(kernel, lambda x: x + x, torch.randn(300, device=DEVICE))
print(result.results()[0].status, result._judge is not None, result)
"""
linecache.cache["<cell 1>"] = (len(CELL), None, CELL.splitlines(True), "<cell 1>")
exec(compile(CELL, "<cell 1>", "exec"))
'''


def softmax(x, dim=-1):
    top = x.float().amax(dim, keepdim=True) if x.numel() else 0
    return ((e := (x.float() - top).exp()) / e.sum(dim, keepdim=True)).to(x.dtype)


def test_a_right_kernel_passes_and_the_feedback_gives_its_speed():
    result = opgauge.check(softmax, torch.softmax, torch.randn(8, 100), dim=-1)
    assert result.passed(), result.feedback()
    assert "Speedup over the baseline" in repr(result)


def test_a_closure_gets_the_modules_varied_weights():
    norm = torch.nn.LayerNorm(12)
    x = torch.randn(5, 12)
    result = opgauge.check(lambda x: torch.nn.functional.layer_norm(x, [12], norm.weight), norm, x)
    assert {each.edge.partition("-")[0] for each in result.results() if each.failed} == {"parameters", "search"}
    assert "when the parameters are varied" in result.feedback()
    assert torch.equal(norm.weight, torch.ones(12))


def test_a_crash_ends_only_a_worker():
    result = opgauge.check(lambda x: x.neg() if x.is_contiguous() else os._exit(3), lambda x: -x, torch.randn(9))
    assert result.results()[0].status == "passed" and "crashed" in result.feedback()


def test_what_cannot_be_pickled_is_judged_in_this_process():
    lock, calls = threading.Lock(), []

    def kernel(x):
        with lock:
            calls.append(x.shape)
            return x.clamp(0, 50)

    state = torch.get_rng_state()
    result = opgauge.check(kernel, torch.relu, torch.linspace(-1, 1, 40))
    assert calls and not result.passed() and "large_values" in result.feedback(10_000)
    assert torch.equal(state, torch.get_rng_state())


def test_a_broken_reference_is_an_error_with_its_line():
    def reference(x):
        return x @ torch.ones(3)

    with pytest.raises(opgauge.OpgaugeError, match=rf"test_check.py, line {reference.__code__.co_firstlineno + 1}: "):
        opgauge.check(torch.neg, reference, torch.randn(4))
    with pytest.raises(opgauge.OpgaugeError, match="needs example arguments"):
        opgauge.check(torch.neg, reference)


def test_a_triton_kernel_in_a_notebook_is_sent_to_a_worker(device):
    env = os.environ | ({"TRITON_INTERPRET": "1"} if device == "cpu" else {})
    command = [sys.executable, "-c", f"DEVICE = {device!r}\n{NOTEBOOK}"]
    done = subprocess.run(command, capture_output=True, text=True, env=env)
    assert done.stdout.startswith("passed True"), done.stdout + done.stderr
    assert "wrong" in done.stdout and "sliced" in done.stdout


def test_the_guides_first_example_runs_as_it_is_written(capsys):
    guide = Path(__file__).parents[1] / "docs" / "guides" / "definitions.md"
    exec(re.search(r"```python\n(.*?)```", guide.read_text(), re.DOTALL)[1], {"__name__": "__main__"})
    assert "wrong (values), edge case large_values" in capsys.readouterr().out


def test_the_readmes_first_example_prints_what_the_readme_says(capsys):
    readme = (Path(__file__).parents[1] / "README.md").read_text()
    code, quoted = re.search(r"```python\n(.*?)```\s+```text\n\.\.\. (.*?) \.\.\.\n", readme, re.DOTALL).groups()
    exec(code, {"__name__": "__main__"})
    assert quoted in capsys.readouterr().out
