"""The library's replay of its own allocations and launches."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
from support import DATA

from opgauge import load_cases

TESTS = Path(__file__).parent
CASES = [DATA / name for name in ("layouts.txt", "gathers.txt", "convolutions.txt")]
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
WAYS = ("eager", "checkpointed", "compiled")
PRELUDE = """
import sys, torch, triton, triton.language as tl
from unittest import mock
from replay_checks import launch_in_the_interpreter
from opgauge.library._common.launch import Launch
from opgauge.library._common.replay import replayed

if (device := sys.argv[1]) == "cpu":
    launch_in_the_interpreter()

@triton.jit
def _scaled_difference(out, first, second, scale):
    at = tl.arange(0, 4)
    tl.store(out + at, (tl.load(first + at) - tl.load(second + at)) * scale)

launch, runs = Launch(_scaled_difference, 1), []

@replayed
def difference(first, second, scale=1.0, finish=lambda out: out):
    runs.append(1)
    middle, out = first.new_empty(8), first.new_empty(4)
    launch(middle[4:], first[-4:], second.contiguous(), scale)
    launch(out, middle[4:], second.contiguous(), 1.0)
    return finish(out)

def finished(out):
    if device == "cuda":
        torch.cuda.synchronize()
    return out

def ramp(start, count=4):
    return torch.arange(start, start + count, dtype=torch.float32, device=device)
"""


def run(device, *arguments):
    env = os.environ | {"PYTHONPATH": os.pathsep.join([str(TESTS), *sys.path])}
    env |= {"TRITON_INTERPRET": "1"} if device == "cpu" else {}
    command = [sys.executable, arguments[0], device, *arguments[1:]]
    done = subprocess.run(command, capture_output=True, text=True, env=env, timeout=600)
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout.splitlines()


@pytest.mark.parametrize("device", DEVICES)
def test_a_replay_follows_its_arguments_or_does_not_happen(tmp_path, device):
    script = """
        def four_calls(name, call, expected):
            runs.clear()
            results = [call(ramp(at, 8), ramp(2 * at)) for at in range(4)]
            for at, result in enumerate(results):
                assert repr(result.tolist()) == repr(expected(ramp(at + 4), ramp(2 * at)).tolist()), name
            print(name, len(runs))

        double, part, keep = (lambda out: out * 2), (lambda out: out[:2]), (lambda out: held)
        held = ramp(9)

        def elsewhere(out):
            if device == "cuda":
                side.wait_stream(torch.cuda.current_stream())
            pretended = mock.patch.object(torch._C, "_cuda_getCurrentRawStream", lambda _: 1)
            with torch.cuda.stream(side) if side else pretended:
                launch(out, out, out, 1.0)
            return out

        side = torch.cuda.Stream() if device == "cuda" else None
        four_calls("another stream", lambda a, b: finished(difference(a, b, finish=elsewhere)), lambda a, b: a * 0)
        four_calls("views", difference, lambda a, b: a - 2 * b)
        four_calls("keyword", lambda a, b: difference(a, b, scale=3.0), lambda a, b: (a - b) * 3 - b)
        four_calls("zero", lambda a, b: difference(a, b * 0, 0.0), lambda a, b: a * 0.0)
        four_calls("minus zero", lambda a, b: difference(a, b * 0, -0.0), lambda a, b: a * -0.0)
        four_calls("one tensor twice", lambda a, b: difference(b, b), lambda a, b: b - 2 * b)
        four_calls("then two", lambda a, b: difference(a[4:], b), lambda a, b: a - 2 * b)
        four_calls("a copy", lambda a, b: difference(a, b.repeat_interleave(2)[::2]), lambda a, b: a - 2 * b)
        four_calls("an operator", lambda a, b: difference(a, b, finish=double), lambda a, b: 2 * (a - 2 * b))
        four_calls("a part", lambda a, b: difference(a, b, finish=part), lambda a, b: (a - 2 * b)[:2])
        four_calls("a stranger", lambda a, b: difference(a, b, finish=keep), lambda a, b: held)
    """
    (tmp_path / "script.py").write_text(PRELUDE + textwrap.dedent(script))
    assert run(device, tmp_path / "script.py") == [
        "another stream 4",
        *("views 2", "keyword 2", "zero 2", "minus zero 2", "one tensor twice 4", "then two 1"),
        *("a copy 4", "an operator 4", "a part 4", "a stranger 4"),
    ]


@pytest.mark.parametrize("device", [pytest.param("cpu", marks=pytest.mark.thorough), DEVICES[1]])
def test_library_kernels_give_the_same_bits_when_replayed(device):
    replayed = {each.split(".")[1] for each in run(device, TESTS / "replay_checks.py", *CASES)}
    judged = {case.op.split(".")[1] for case in load_cases(*CASES)}
    # These launch nothing.
    assert judged - replayed == {"new_empty", "new_empty_strided"}


@pytest.mark.parametrize(
    ("device", "way"),
    [
        ("cpu", WAYS[0]),
        *(pytest.param("cpu", each, marks=pytest.mark.thorough) for each in WAYS[1:]),
        *(pytest.param("cuda", each, marks=pytest.mark.gpu) for each in WAYS),
    ],
)
def test_in_a_model_both_passes_of_a_library_kernel_soon_only_allocate_and_launch(tmp_path, device, way):
    names = ["add_rms_norm", "batch_norm_add", "batch_norm_add_relu", "batch_norm_relu", "swiglu"]
    wanted = {f"{name}_{each} 2" for name in names for each in ("forward", "backward")}
    assert set(run(device, TESTS / "library_in_graphs.py", tmp_path, way)) == wanted
