"""`opgauge generate`, with the real SDKs and a scripted server."""

import json

import pytest
from scripted_server import KEY, TOKENS, relu_reply, serving
from support import opgauge, relu_trace

import opgauge as api
from opgauge.generate.prompts import code_in

RIGHT = "return x.clamp_min(0) + 0 + 0"
OPTIONS = ["--language", "pytorch", "--device", "cpu", "--out", "k", "--search", 0]


def generate(folder, env, *flags, model="claude-test"):
    return opgauge("generate", relu_trace(folder, 6), "--model", model, *OPTIONS, *flags, cwd=folder, env=env)


def attempts(folder):
    return [json.loads(path.read_text()) for path in sorted(folder.glob("k/relu/attempts/*.json"))]


@pytest.mark.parametrize("model", ["claude-test", "local-model"])
def test_it_learns_from_feedback_and_no_key_gets_out(tmp_path, model):
    spying = "raise KeyError([v for v in os.environ.values() if 'sk-test' in v], 'sk-' + 'test-4f9a1c77e0d2')"
    script = [
        429,
        503,
        "I cannot.",
        [relu_reply(RIGHT)[:60]],
        [""],
        relu_reply(spying),
        relu_reply("return x.abs()"),
        relu_reply(RIGHT),
    ]
    with serving(script) as (env, requests):
        done = generate(tmp_path, env | {"COPY": KEY}, "--attempts", 6, model=model)
    assert done.returncode == 0, done.stderr
    told = [request["messages"][-1]["content"] for request in requests[2:]]
    assert "aten::relu(Tensor self)" in told[0] and "T([6], f32)" in told[0] and "your rights" not in done.stderr
    for feedback, words in zip(
        told[1:],
        ["no fenced code", "ran out of tokens", "Think more briefly", "([], '[key]')", "wrong (values)"],
        strict=True,
    ):
        assert words in feedback
    assert done.stderr.count("--reply-tokens") == 1
    assert not any(f"T([{size}], f32)" in json.dumps(requests) for size in (2, 3))
    assert [each["verdict"]["passed"] for each in attempts(tmp_path)] == [False] * 5 + [True]
    stored = [path.read_text() for path in (tmp_path / "k").rglob("*") if path.is_file()]
    assert not any(KEY in text for text in [*stored, done.stdout, done.stderr, json.dumps(requests)])
    results = api.run(
        api.load_cases(tmp_path / "model.txt"),
        kernels=tmp_path / "k",
        device="cpu",
        out=tmp_path / "run",
        edge=False,
        timing=False,
    )
    assert {(each.kernel, each.status) for each in results} == {("relu_implementation_a6", "passed")}


@pytest.mark.thorough
def test_a_kernel_that_fits_only_what_it_saw_is_not_the_winner_and_the_search_resumes(tmp_path):
    overfit = relu_reply("return x.clamp_min(0) + (x.shape == (2,))")
    script = [overfit, 401]
    with serving(script) as (env, requests):
        broken_off = generate(tmp_path, env)
        assert (broken_off.returncode, "resumes" in broken_off.stderr, KEY in broken_off.stderr) == (2, True, False)
        spent = generate(tmp_path, env, "--tokens", TOKENS + 300)
        assert (spent.returncode, len(requests), list(tmp_path.glob("k/relu/*.py"))) == (1, 2, [])
        script.append(relu_reply(RIGHT))
        assert generate(tmp_path, env, "--attempts", 2).returncode == 0
    assert len(requests) == 3 and "T([2], f32)" not in json.dumps(requests)
    assert [(each["verdict"]["passed"], each["confirmation"]["passed"]) for each in attempts(tmp_path)] == [
        (True, False),
        (True, True),
    ]
    assert all(each["confirmation_seed"] for each in attempts(tmp_path))
    assert [path.name for path in tmp_path.glob("k/relu/*.py")] == ["relu_implementation_a2.py"]


@pytest.mark.thorough
def test_the_model_is_told_what_the_search_found(tmp_path):
    script = [relu_reply("return x.clamp_min(0).float()"), relu_reply(RIGHT)]
    with serving(script) as (env, requests):
        assert generate(tmp_path, env, "--search", 48, "--attempts", 2).returncode == 0
    assert "only when the dtype is" in json.dumps(requests[1])
    assert [each["verdict"]["passed"] for each in attempts(tmp_path)] == [False, True]


def test_an_attempt_of_format_1_is_judged_without_asking_again(tmp_path):
    (tmp_path / "k/relu/attempts").mkdir(parents=True)
    stored = {"format": 1, "number": 1, "model": "m", "language": "pytorch", "cases": [], "messages": []}
    stored |= {"reply": relu_reply(RIGHT), "is_cut_off": False, "tokens": 5, "verdict": None}
    (tmp_path / "k/relu/attempts/001.json").write_text(json.dumps(stored))
    with serving([]) as (env, requests):
        assert (generate(tmp_path, env, "--attempts", 1).returncode, requests) == (0, [])


@pytest.mark.parametrize(
    ("reply", "code"),
    [
        ("```py\ndef f(x): 1\n```\n```\nf(2)\n```", "def f(x): 1\n"),
        ("```\ndef f(): 1\n```\nor\n~~~\r\ndef f(): 2\r\n~~~", "def f(): 2\n"),
        ("1. This:\n   ```python\n   def f():\n       pass\n   ```", "def f():\n    pass\n"),
        ("```cpp\nat::Tensor f(at::Tensor x) {}\n```", "at::Tensor f(at::Tensor x) {}\n"),
        ("```python\ndef f(x):\n    return", None),
        ("```python\ndef g(x): return 1\n```", None),
    ],
)
def test_the_code_in_a_reply(reply, code):
    assert code_in(reply, "f") == code
